"""`moorage serve`."""

from pathlib import Path
from typing import Literal

import typer

from moorage_common.extras import leave_out_extras
from moorage_common.local import DEFAULT_LISTEN, default_state_dir
from moorage_reconciler.cli.declaring import command, flag, option

LISTEN = option("--listen HOST:PORT", f"Default: {DEFAULT_LISTEN}.")
STATE_DIR = option(
    "--state-dir DIR", "Holds the database and the admin token. Default: ~/.local/state/moorage."
)
DATABASE = option(
    "--database URL",
    "postgresql://... or mysql+pymysql://... Default: SQLite in the state directory.",
)
CONFIG = option("--config FILE", "The reconciler's TOML file.")


@command(
    "moorage serve",
    "moorage serve --listen 0.0.0.0:8778 --tls-cert server.pem --tls-key server.key",
    "moorage serve --database postgresql://moorage@db/moorage",
    "moorage serve --auth keystone --config /etc/placement/placement.conf",
)
def serve(
    listen: str | None = LISTEN,
    advertise: str | None = option(
        "--advertise HOST:PORT",
        "Where other reconcilers reach this one. Default: --listen, with this machine's name "
        "for 0.0.0.0.",
    ),
    state_dir: Path | None = STATE_DIR,
    database: str | None = DATABASE,
    config: Path | None = CONFIG,
    auth: Literal["token", "noauth", "keystone"] = option(
        "--auth", "noauth believes whatever a caller says; it is for tests.", "token"
    ),
    placement_conf: list[Path] | None = option(
        "--placement-conf --keystone-config PATH",
        "Placement's configuration: a file or a directory. Repeatable. "
        "Default, with --auth keystone: /etc/placement/placement.conf.",
    ),
    tls_cert: str | None = option("FILE", "PEM, with its chain."),
    tls_key: str | None = option("FILE", "PEM."),
    allow_plain_http: bool = flag("--allow-plain-http", "Listen beyond loopback without TLS."),
    force_noauth: bool = flag("--force-noauth", "Allow noauth beyond loopback."),
) -> None:
    """Run the reconciler: the ledger, the Placement API, and periodic healing."""
    leave_out_extras("rich")
    from moorage_common.logs import configure_logging
    from moorage_reconciler.app import server
    from moorage_reconciler.app.config import ServerOptions, TlsConfig

    if bool(tls_cert) != bool(tls_key):
        raise typer.BadParameter("give both --tls-cert and --tls-key")
    if auth == "keystone" and config and config.suffix == ".conf":
        placement_conf = [config, *(placement_conf or ())]
        config = None
    configure_logging()
    options = ServerOptions(
        state_dir=state_dir or default_state_dir(),
        listen=listen,
        advertise=advertise,
        database=database,
        config=config,
        auth=auth,
        placement_conf=tuple(placement_conf or ()),
        tls=TlsConfig(tls_cert, tls_key) if tls_cert and tls_key else None,
        allow_plain_http=allow_plain_http,
        force_noauth=force_noauth,
    )
    server.serve(options)
