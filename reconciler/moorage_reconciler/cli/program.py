"""The list of commands. A command's module is imported only when it runs, so `--help` is quick."""

import importlib
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from moorage_reconciler.cli.trust import add_trust_options

COMMANDS = {
    "up": "Run a reconciler and an agent for this machine.",
    "serve": "Run the reconciler.",
    "tree": "Show provider trees, with usage and traits.",
    "hosts": "List hosts; disable, enable, replace or retire one.",
    "reshape": "Preview what a new agent configuration would do to a host's tree.",
    "heal": "Find drift between allocations and guests, and repair it.",
    "history": "Show the journal of reshapes and repairs.",
    "undo": "Reverse a heal run.",
    "holds": "List or lift the holds that keep consumers from being healed.",
    "explain": "Say why a request fits nowhere, and what would make it fit.",
    "capacity": "Say how many more of a request fit.",
    "instance": "Create, list, show and delete guests.",
    "group": "Create, list, change and delete placement groups.",
    "flavor": "Create, list and delete flavors.",
    "image": "Create, list and delete images.",
    "network": "Create, list and delete networks.",
    "volume": "Create, list and delete volumes.",
    "quota": "Show and set a project's quota.",
    "import": "Copy an OpenStack Placement into the ledger.",
    "export": "Copy the ledger into an empty OpenStack Placement.",
    "token": "Create, list and revoke tokens.",
    "install": "Install systemd units and example configuration.",
    "db": "Migrate, back up and restore the database.",
}
"""Each is the module of the same name in `cli.commands`, which has a Typer called `app`."""

_EXAMPLES = """\b
Examples:
  moorage up --once    see this machine's tree and its guests
  moorage heal         preview repairs; add --apply to make them"""


class _LazyCommands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"moorage_reconciler.cli.commands.{cmd_name}")
        command = typer.main.get_command(module.app)
        command.name = cmd_name
        add_trust_options(command)
        return command

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            from moorage_common.validation import did_you_mean

            ctx.fail(f"No such command {args[0]!r}{did_you_mean(args[0], COMMANDS) or '.'}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


app = typer.Typer(
    cls=_LazyCommands,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"moorage {version('moorage')}")
        raise typer.Exit


@app.callback(epilog=_EXAMPLES)
def moorage(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Keep the books of a libvirt fleet true."""
