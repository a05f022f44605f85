"""This machine's reconciler: its service, configuration, certificate and database."""

import errno
from collections.abc import Iterator
from pathlib import Path

from moorage_common.doctor.reaching import expiries, expiry_check
from moorage_common.doctor.report import failed, ok
from moorage_common.doctor.service import check_unit, unit_properties
from moorage_common.errors import ConfigError, MoorageError
from moorage_common.wire.doctor import DoctorCheck
from moorage_reconciler.app import listening
from moorage_reconciler.app.config import ServerConfig, TlsConfig, read_config
from moorage_reconciler.cli.commands.db import SERVICE_CONFIG, DatabaseOptions
from moorage_reconciler.store.checkup import check_database


def check_control_node(where: DatabaseOptions) -> Iterator[DoctorCheck]:
    if where.config == SERVICE_CONFIG:
        yield check_unit("moorage", "reconciler", unit_properties("moorage"))
    try:
        config = read_config(where.config)
        location = where.location()
    except MoorageError as error:
        yield failed("configuration", error, "correct that; the database is unchecked")
        return
    if where.config:
        yield _listening(config, where.config)
    if config.tls:
        yield _certificate(config.tls)
    yield from check_database(location)


def _listening(config: ServerConfig, file: Path) -> DoctorCheck:
    try:
        with listening.bind(config.listen) as listener:
            listening.check_encrypted(config, listener)
    except ConfigError as error:
        if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:  # As when it is running.
            return failed("configuration", f"{file}: {error}")
    return ok("configuration", str(file))


def _certificate(tls: TlsConfig) -> DoctorCheck:
    try:
        listening.tls_context(tls)
        return expiry_check("TLS", tls.cert, min(expiries(Path(tls.cert))))
    except (ConfigError, ValueError) as error:
        return failed("TLS", error, "correct tls.cert and tls.key")
