"""`moorage db`."""

from dataclasses import dataclass
from pathlib import Path

from moorage_common.config import read_text
from moorage_common.errors import ConfigError
from moorage_common.local import SYSTEM_CONFIG_DIR, SYSTEM_STATE_DIR, default_state_dir
from moorage_reconciler.app.config import read_config
from moorage_reconciler.cli.commands.serve import CONFIG, DATABASE, STATE_DIR
from moorage_reconciler.cli.declaring import Commands, argument, flag
from moorage_reconciler.cli.output.text import print_json, say
from moorage_reconciler.instances.restoring import mark_restored
from moorage_reconciler.store import maintenance
from moorage_reconciler.store.location import Location
from moorage_reconciler.store.revisions import HEAD

SERVICE_CONFIG = SYSTEM_CONFIG_DIR / "reconciler.toml"

BACKUP = argument("FILE", "The backup, which is a SQLite file.")


app = Commands(
    "db",
    "Migrate, back up and restore the database.",
    "moorage db backup moorage-backup.db",
    "moorage db version",
)


@dataclass
class DatabaseOptions:
    database: str | None = DATABASE
    state_dir: Path | None = STATE_DIR
    config: Path | None = CONFIG

    def location(self) -> Location:
        """Naming the service's state directory or its configuration finds what its unit would."""
        database, state_dir, config = self.database, self.state_dir, self.config
        if not state_dir and config and config.resolve() == SERVICE_CONFIG.resolve():
            state_dir = SYSTEM_STATE_DIR
        state_dir = state_dir or default_state_dir()
        if not database and state_dir.resolve() == SYSTEM_STATE_DIR.resolve():
            # After a move to a server, the SQLite file that is left would pass for the ledger.
            database = _services_secret_url()
            config = config or (SERVICE_CONFIG if SERVICE_CONFIG.exists() else None)
        return Location.parse(database or read_config(config).database, state_dir)


def _services_secret_url() -> str:
    path = SERVICE_CONFIG.with_name("database.url")
    try:
        return read_text(path).strip() if path.exists() else ""
    except ConfigError as error:
        raise ConfigError(f"{error}. It names the service's database; run this as root") from None


@app.add("moorage db sync --database postgresql://moorage@db/moorage")
def sync(where: DatabaseOptions) -> None:
    """Create the schema, or migrate it to this release's. `serve` does this too."""
    location = where.location()
    maintenance.sync(location)
    say(f"{location} has schema {HEAD}")


@app.add("moorage db version --state-dir /var/lib/moorage")
def version(where: DatabaseOptions, json: bool = flag("--json", "Print JSON.")) -> None:
    """Show the database's schema beside this release's."""
    found = maintenance.version(where.location())
    if json:
        print_json({"database": found, "program": HEAD})
    else:
        say(f"database schema {found or 'none'}, program schema {HEAD}")


@app.add("moorage db backup moorage-backup.db --state-dir /var/lib/moorage")
def backup(where: DatabaseOptions, file: Path = BACKUP) -> None:
    """Write one consistent state to a file, while the reconciler runs on."""
    count = maintenance.backup(where.location(), file)
    say(f"wrote {count} records to {file}")


@app.add("moorage db restore moorage-backup.db --database postgresql://moorage@db/moorage")
def restore(
    where: DatabaseOptions,
    file: Path = BACKUP,
    force: bool = flag("--force", "Replace what it holds."),
) -> None:
    """Load a backup into SQLite, PostgreSQL or MariaDB. Stop every reconciler first."""
    location = where.location()
    count = maintenance.restore(location, file, replace=force, verify=mark_restored)
    say(f"restored {count} records to {location}")
