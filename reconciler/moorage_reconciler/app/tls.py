"""The server's certificate, which a reload can replace."""

import ssl
from pathlib import Path

from moorage_common.errors import ConfigError
from moorage_reconciler.app.config import TlsConfig


def server_context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    _load(context, tls)
    return context


def renew(context: ssl.SSLContext, tls: TlsConfig) -> None:
    server_context(tls)  # A load that fails halfway would leave the live context unusable.
    _load(context, tls)


def _load(context: ssl.SSLContext, tls: TlsConfig) -> None:
    try:
        for file in (tls.cert, tls.key):
            Path(file).open("rb").close()
        context.load_cert_chain(tls.cert, tls.key, password=b"")
    except ssl.SSLError as error:
        raise ConfigError(
            f"{tls.cert} and {tls.key} are not a PEM certificate and its unencrypted key"
            + (f" ({error.reason})" if error.reason else "")
        ) from error
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot be read: {error.strerror}") from error
