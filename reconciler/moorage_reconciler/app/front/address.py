"""How a standby finds the active reconciler, and knows that it is that one.

Both come from the lease's row. Whoever can write there could write the ledger too, so reconcilers
need no CA and no names in their certificates in order to trust each other.
"""

import contextlib
import hashlib
import ipaddress
import secrets
import socket
import ssl

import msgspec
from msgspec import Struct

from moorage_common.errors import ConfigError
from moorage_reconciler.app.listening import host_and_port

_PROCESS = secrets.token_hex(8)


class Address(Struct, frozen=True):
    """The next release reads this during an upgrade, so fields may only be added."""

    host: str
    port: int
    process: str
    """New at each start."""
    certificate: str | None = None
    """Its fingerprint. None for plain HTTP."""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def decode_address(text: str) -> Address | None:
    try:
        return msgspec.json.decode(text, type=Address)
    except msgspec.DecodeError:
        return None


def own_address(
    advertise: str | None, listener: socket.socket, tls: ssl.SSLContext | None
) -> Address:
    host, port = listener.getsockname()[:2]
    if advertise is not None:
        host, port = host_and_port(advertise, "--advertise")
        if _is_wildcard(host) or not port:
            raise ConfigError(f"--advertise needs an address to connect to, not {advertise!r}")
    elif _is_wildcard(host):
        host = socket.gethostname()
    return Address(host, port, _PROCESS, _presented_by(tls) if tls else None)


def any_certificate() -> ssl.SSLContext:
    """Whoever connects with it has to compare the `fingerprint` before sending anything."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def fingerprint(connection: ssl.SSLObject) -> str:
    return hashlib.sha256(connection.getpeercert(binary_form=True) or b"").hexdigest()


def _presented_by(context: ssl.SSLContext) -> str:
    """By a handshake in memory, since the file may have been replaced after it was loaded."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = any_certificate().wrap_bio(back, there)
    server = context.wrap_bio(there, back, server_side=True)
    for side in (client, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return fingerprint(client)


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False
