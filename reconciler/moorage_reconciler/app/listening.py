"""The address that a reconciler listens on, and its certificate, which a reload can replace."""

import ipaddress
import re
import resource
import socket
import ssl
from pathlib import Path

from moorage_common.errors import ConfigError
from moorage_reconciler.app.config import ServerConfig, TlsConfig

BACKLOG = 4096
_DEAD_PEER_SECONDS = 120


def host_and_port(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    named = re.fullmatch(r"[\w.:%-]{1,253}", host := host.strip("[]"))
    if not (named and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise ConfigError(f"{flag} takes HOST:PORT, such as 127.0.0.1:8778, not {address!r}")
    return host, int(port)


def bind(address: str) -> socket.socket:
    """Take HOST:PORT, so that a clash shows before the ledger loads. Port 0 takes any free one."""
    host, port = host_and_port(address, "--listen")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, where = min(found)  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(where)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot listen on {address}: {cause}") from error
    return listener


def start_listening(listener: socket.socket) -> None:
    """Connections inherit these options, which drop a peer that has gone or stopped reading."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_PEER_SECONDS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER_SECONDS * 1000)
    # Every agent keeps a connection open.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener.listen(BACKLOG)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def check_encrypted(config: ServerConfig, listener: socket.socket) -> None:
    if not (is_loopback(listener) or config.tls or config.allow_plain_http):
        raise ConfigError(
            f"{config.listen} is not a loopback address, and tokens would reach it unencrypted; "
            "give --tls-cert and --tls-key, or add --allow-plain-http"
        )


def local_url(listener: socket.socket, scheme: str = "http") -> str:
    """How a program on this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def tls_context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    _load_certificate(context, tls)
    return context


def renew_certificate(context: ssl.SSLContext, tls: TlsConfig) -> None:
    tls_context(tls)  # A load that fails halfway would leave the live context unusable.
    _load_certificate(context, tls)


def _load_certificate(context: ssl.SSLContext, tls: TlsConfig) -> None:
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
