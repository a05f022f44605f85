"""The `moorage-agent` command. Each subcommand imports what it needs, to keep `--help` quick.

It uses argparse because typer loads pydantic, which would be a fifth of an idle agent's memory.
"""

import io
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from moorage_common.command import run_command

if TYPE_CHECKING:
    from moorage_agent.settings import Settings

PROGRAM = "moorage-agent"


def discover(options: Namespace) -> None:
    from moorage_agent.scan import scan_once
    from moorage_agent.show import as_json, as_text

    settings = _settings(options)
    print((as_json if options.json else as_text)(settings.name, scan_once(settings)), flush=True)


def run(options: Namespace) -> None:
    from moorage_agent.footprint import stay_small

    stay_small(with_libvirt=not options.no_libvirt)
    from moorage_agent.daemon import run_forever, run_once
    from moorage_common.local import default_state_dir
    from moorage_common.logs import configure_logging

    settings = _settings(options)
    state_dir = options.state_dir or default_state_dir() / "agent"
    configure_logging()
    (run_once if options.once else run_forever)(settings, options.url, state_dir)


def snapshot(options: Namespace) -> None:
    from moorage_agent.settings import open_root
    from moorage_agent.snapshot import write_snapshot

    for reason in write_snapshot(open_root(options.root), options.file):
        print(f"left out: {reason}", file=sys.stderr)
    print(f"Wrote {options.file}. Unpack it, and read it with `{PROGRAM} discover --root DIR`.")


def _settings(options: Namespace) -> "Settings":
    from moorage_agent.settings import load_settings

    return load_settings(
        options.root, options.libvirt_uri, options.no_libvirt, options.name, options.config
    )


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        PROGRAM,
        description="Discover this hypervisor's hardware and guests, and report them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(action: Callable[[Namespace], None], summary: str) -> ArgumentParser:
        added = commands.add_parser(
            action.__name__, help=summary, description=summary, allow_abbrev=False
        )
        added.set_defaults(action=action)
        added.add_argument(
            "--root", type=Path, default=Path("/"), metavar="DIR", help="read an unpacked capture"
        )
        return added

    add = _with_scan_options(command(discover, "print this host's provider tree and guests"))
    add("--json", action="store_true", help="print JSON")

    add = _with_scan_options(command(run, "keep the reconciler up to date"))
    add("--once", action="store_true", help="exit when the reconciler has applied one scan")
    add("--url", help="the reconciler (default: MOORAGE_URL); the token is MOORAGE_TOKEN")
    add(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help="where the host's ID is kept (default: ~/.local/state/moorage/agent)",
    )

    add = command(snapshot, "capture the hardware, without serials or MACs").add_argument
    add("file", type=Path, metavar="FILE", help="the .tar.gz to write")
    return parser


def _with_scan_options(parser: ArgumentParser) -> Callable[..., object]:
    """Returns the way to add more."""
    libvirt = parser.add_mutually_exclusive_group()
    libvirt.add_argument("--libvirt-uri", metavar="URI", help="default: qemu:///system")
    libvirt.add_argument("--no-libvirt", action="store_true", help="leave the guests unknown")
    parser.add_argument("--name", metavar="HOST", help="the host's name (default: its hostname)")
    parser.add_argument("--config", type=Path, metavar="FILE", help="an agent.toml")
    return parser.add_argument


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.version:
        from importlib.metadata import version

        print(f"{PROGRAM} {version('moorage')}")
        return
    if "action" not in options:
        parser.print_help(sys.stderr)
        sys.exit(2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The tree's lines, on an ASCII terminal.
    run_command(PROGRAM, lambda: options.action(options))
