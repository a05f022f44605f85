"""Which reconcilers a client will send its token to."""

import ipaddress
import os
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from moorage_common.errors import ConfigError

CA_FILE = "MOORAGE_CA_FILE"
ALLOW_PLAIN_HTTP = "MOORAGE_ALLOW_PLAIN_HTTP"

_END_OF_CERTIFICATE = "-----END CERTIFICATE-----"


def checked_urls(listed: str) -> list[str]:
    return [checked_url(each.strip()) for each in listed.strip(", ").split(",")]


def without_login(url: str) -> str:
    """For messages. A user and password are for a proxy that adds the token."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)


def checked_url(url: str) -> str:
    shown = without_login(url)
    try:
        parts = urlsplit(url)
        good = parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable()
    except ValueError as error:
        raise ConfigError(f"{shown!r} is not a URL: its host or port cannot be read") from error
    if not (good and parts.hostname) or parts.query or parts.fragment or " " in url:
        raise ConfigError(f"{shown!r} is not a URL: expected one like http://127.0.0.1:8778")
    allowed = os.environ.get(ALLOW_PLAIN_HTTP, "").lower() in ("1", "true", "yes")
    if parts.scheme == "http" and not (allowed or _is_loopback(parts.hostname)):
        raise ConfigError(
            f"{shown} would carry the token unencrypted; use https, or add --allow-plain-http"
        )
    return parts.geturl().rstrip("/")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def verifying_context(ca_file: str | Path | None) -> ssl.SSLContext:
    """Trusts this CA, or else the system's."""
    context = ssl.create_default_context(cafile=ca_file)
    # From Python 3.13 this is on, and refuses the CA that a plain `openssl req -x509` makes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def tls_context(local_certificate: str | None) -> ssl.SSLContext:
    """Trusts the CA that the user named, else a local reconciler's certificate, else the system."""
    ca_file = os.environ.get(CA_FILE) or None
    try:
        if ca_file or not local_certificate:
            return verifying_context(ca_file)
        leaf = Path(local_certificate).read_text().partition(_END_OF_CERTIFICATE)
        context = ssl.create_default_context(cadata=f"{leaf[0]}{leaf[1]}\n")
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"{ca_file or local_certificate}: cannot be used: {cause}") from error
    context.check_hostname = False
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
