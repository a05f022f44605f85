"""The entry point. Even the imports run under `run_command`, since Ctrl-C may land in them."""

from moorage_common.command import run_command


def _run() -> None:
    from moorage_reconciler.cli.program import app

    app(prog_name="moorage")


def main() -> None:
    run_command("moorage", _run)
