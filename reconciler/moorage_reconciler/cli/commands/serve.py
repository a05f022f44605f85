"""`moorage serve`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from moorage_common.local import DEFAULT_LISTEN, default_state_dir
from moorage_reconciler.cli.options import Listen, StateDir, examples, new_app

app = new_app()


@app.command(epilog=examples("moorage serve --listen 127.0.0.1:8778 --state-dir /var/lib/moorage"))
def serve(
    listen: Listen = DEFAULT_LISTEN,
    state_dir: StateDir = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file.")] = None,
    auth: Annotated[
        Literal["token", "noauth"],
        typer.Option(help="noauth believes whatever a caller says; it is for tests."),
    ] = "token",
    force_noauth: Annotated[
        bool, typer.Option("--force-noauth", help="Allow noauth beyond loopback.")
    ] = False,
) -> None:
    """Run the reconciler: the ledger, the Placement API, and periodic healing."""
    from moorage_common.logs import configure_logging
    from moorage_reconciler.app import server

    configure_logging()
    server.serve(
        server.ServerOptions(listen, state_dir or default_state_dir(), config, auth, force_noauth)
    )
