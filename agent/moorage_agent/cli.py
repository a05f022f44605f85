"""The `moorage-agent` command. Each subcommand imports what it needs, to keep `--help` quick.

It uses argparse because typer loads pydantic, which would be a fifth of an idle agent's memory.
"""

import io
import os
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moorage_common.command import run_command, with_urls_joined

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
    from moorage_common.logs import configure_logging

    configure_logging()
    if options.once:
        run_once(_settings(options), *_reconciler(options))
    else:
        run_forever(lambda: _settings(options), *_reconciler(options))


def rotate(options: Namespace) -> None:
    from moorage_agent.credential import Credential

    Credential(*_reconciler(options)).rotate()
    print("Rotated this host's credential.")


def doctor(options: Namespace) -> None:
    from moorage_agent import doctor
    from moorage_common.doctor.report import show_checks

    if options.config in (None, doctor.SERVICE_CONFIG) and doctor.SERVICE_CONFIG.exists():
        options.config = doctor.SERVICE_CONFIG
        options.state_dir = options.state_dir or doctor.SERVICE_STATE_DIR
        doctor.use_service_environment()
    checks = doctor.check_host(lambda: _settings(options), options.config, *_reconciler(options))
    sys.exit(show_checks(list(checks), options.json))


def _reconciler(options: Namespace) -> tuple[str | None, Path]:
    from moorage_common.local import default_state_dir
    from moorage_common.trust import ALLOW_PLAIN_HTTP, CA_FILE

    for variable, value in (
        (CA_FILE, options.ca_file),
        (ALLOW_PLAIN_HTTP, options.allow_plain_http),
    ):
        if value:
            os.environ[variable] = str(value)
    return options.url, options.state_dir or default_state_dir() / "agent"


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
        **_with_examples("discover", "run --url https://control.example:8778"),
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(
        action: Callable[[Namespace], None], summary: str, *examples: str
    ) -> ArgumentParser:
        added = commands.add_parser(
            action.__name__, help=summary, description=summary, **_with_examples(*examples)
        )
        added.set_defaults(action=action)
        return added

    added = command(
        discover,
        "print this host's provider tree and guests",
        "discover",
        "discover --root capture/ --json",
    )
    _add_scan_options(added)
    added.add_argument("--json", action="store_true", help="print JSON")

    added = command(run, "keep the reconciler up to date", "run --url https://control.example:8778")
    added.add_argument("--once", action="store_true", help="exit when one scan has been applied")
    _add_reconciler_options(added)
    _add_scan_options(added)

    added = command(
        doctor, "check this host, and say how to fix it", "doctor", "doctor --config agent.toml"
    )
    _add_reconciler_options(added)
    _add_scan_options(added)
    added.add_argument("--json", action="store_true", help="print JSON")

    added = command(
        rotate, "replace this host's credential", "rotate --url https://control.example:8778"
    )
    _add_reconciler_options(added)

    added = command(
        snapshot, "capture the hardware, without serials or MACs", "snapshot host.tar.gz"
    )
    added.add_argument("file", type=Path, metavar="FILE", help="the .tar.gz to write")
    _add_root_option(added)
    return parser


def _with_examples(*examples: str) -> dict[str, Any]:
    epilog = "examples:\n" + "\n".join(f"  {PROGRAM} {each}" for each in examples)
    return {"epilog": epilog, "formatter_class": RawDescriptionHelpFormatter, "allow_abbrev": False}


def _add_root_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--root", type=Path, default=Path("/"), metavar="DIR", help="read an unpacked capture"
    )


def _add_scan_options(parser: ArgumentParser) -> None:
    _add_root_option(parser)
    libvirt = parser.add_mutually_exclusive_group()
    libvirt.add_argument("--libvirt-uri", metavar="URI", help="default: qemu:///system")
    libvirt.add_argument("--no-libvirt", action="store_true", help="leave the guests unknown")
    parser.add_argument("--name", metavar="HOST", help="the host's name (default: its hostname)")
    parser.add_argument("--config", type=Path, metavar="FILE", help="an agent.toml")


def _add_reconciler_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", metavar="URL[,URL]", help="default: MOORAGE_URL; a join token is MOORAGE_TOKEN")
    add("--ca-file", metavar="FILE", help="verify the reconciler with this CA")
    add("--allow-plain-http", action="store_true", help="allow http:// beyond loopback")
    add(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help="holds the host's ID and credential (default: ~/.local/state/moorage/agent)",
    )


def main() -> None:
    parser = _parser()
    options = parser.parse_args(with_urls_joined(sys.argv[1:]))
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
