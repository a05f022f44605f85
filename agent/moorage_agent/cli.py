"""The `moorage-agent` command. Each subcommand imports what it needs, to keep `--help` quick."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage_common.command import run_command

if TYPE_CHECKING:
    from moorage_agent.settings import Settings

PROGRAM = "moorage-agent"

app = typer.Typer(
    help="Discover this hypervisor's hardware and guests, and report them to the reconciler.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Root = Annotated[
    Path, typer.Option(metavar="DIR", help="Read sys/ and proc/ here, as of an unpacked capture.")
]
LibvirtUri = Annotated[
    str | None, typer.Option(metavar="URI", help="Where libvirt is.  [default: qemu:///system]")
]
NoLibvirt = Annotated[bool, typer.Option("--no-libvirt", help="Leave the guests unknown.")]
HostName = Annotated[
    str | None, typer.Option(metavar="HOST", help="The host's name.  [default: its hostname]")
]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="An agent.toml.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"{PROGRAM} {version('moorage')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def discover(
    root: Root = Path("/"),
    libvirt_uri: LibvirtUri = None,
    no_libvirt: NoLibvirt = False,
    name: HostName = None,
    config: ConfigFile = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print this host's provider tree and guests. Changes nothing."""
    from moorage_agent.scan import scan_once
    from moorage_agent.show import as_json, as_text

    settings = _settings(root, libvirt_uri, no_libvirt, name, config)
    print((as_json if json else as_text)(settings.name, scan_once(settings)), flush=True)


@app.command()
def run(
    once: Annotated[
        bool, typer.Option("--once", help="Exit when the reconciler has applied one scan.")
    ] = False,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The reconciler.  [default: MOORAGE_URL]"),
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where the host's ID is kept.  [default: ~/.local/state/moorage/agent]",
        ),
    ] = None,
    root: Root = Path("/"),
    libvirt_uri: LibvirtUri = None,
    no_libvirt: NoLibvirt = False,
    name: HostName = None,
    config: ConfigFile = None,
) -> None:
    """Keep the reconciler up to date. The token comes from MOORAGE_TOKEN."""
    from moorage_agent.footprint import stay_small

    stay_small()
    from moorage_agent.daemon import run_forever, run_once
    from moorage_common.local import default_state_dir
    from moorage_common.logs import configure_logging

    settings = _settings(root, libvirt_uri, no_libvirt, name, config)
    configure_logging()
    (run_once if once else run_forever)(settings, url, state_dir or default_state_dir() / "agent")


@app.command()
def snapshot(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The .tar.gz to write.")],
    root: Root = Path("/"),
) -> None:
    """Capture the hardware for a bug report, without serial numbers or MAC addresses."""
    from moorage_agent.settings import open_root
    from moorage_agent.snapshot import write_snapshot

    for reason in write_snapshot(open_root(root), file):
        print(f"left out: {reason}", file=sys.stderr)
    print(f"Wrote {file}. Unpack it, and read it with `{PROGRAM} discover --root DIR`.")


def _settings(
    root: Path, libvirt_uri: str | None, no_libvirt: bool, name: str | None, config: Path | None
) -> "Settings":
    from moorage_agent.settings import load_settings

    if libvirt_uri and no_libvirt:
        raise typer.BadParameter("give either --libvirt-uri or --no-libvirt, not both")
    return load_settings(root, libvirt_uri, no_libvirt, name, config)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The tree's lines, on an ASCII terminal.
    run_command(PROGRAM, lambda: app(prog_name=PROGRAM))
