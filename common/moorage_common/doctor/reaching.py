"""Whether each reconciler answers, and for how long its certificate lasts."""

import contextlib
import os
import socket
import ssl
from collections.abc import Generator, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509

from moorage_common.client import CONNECT_SECONDS, Client
from moorage_common.doctor.report import failed, ok, warning
from moorage_common.errors import ApiError, ConfigError, MoorageError
from moorage_common.local import find_endpoint
from moorage_common.trust import CA_FILE, checked_urls, tls_context, without_login
from moorage_common.wire.doctor import DoctorCheck

RENEW_WITHIN = timedelta(days=30)

_SERVING = ("active", "standby")
_WAIT_SECONDS = 10.0
_RENEW = "renew it on the control node, then run `systemctl reload moorage`"
_FIXES = {
    "certificate has expired": _RENEW,
    "is not yet valid": "set this machine's clock",
    "mismatch": "use a name that the certificate is made out to, or issue one for this name",
    "CERTIFICATE_VERIFY_FAILED": f"copy the CA's certificate here, and name it in {CA_FILE}",
    "SSL": "if that reconciler has no certificate, give it one or use http://",
    "disconnected": "if that reconciler has a certificate, use https://",
}


def check_reconcilers(url: str | None) -> Generator[DoctorCheck, None, str | None]:
    """It sends no token. Returns the URL of one that serves."""
    endpoint = find_endpoint(url, None)
    try:
        urls = checked_urls(endpoint.url)
    except ConfigError as error:  # One bad URL keeps an agent from using the others.
        yield failed("reconciler", error, "correct --url or MOORAGE_URL")
        return None
    roles = {each: _role_of(each) for each in urls}
    serving = next((each for each in urls if isinstance(roles[each], str)), None)
    for each, role in zip(map(without_login, roles), roles.values(), strict=True):
        if isinstance(role, str):
            yield ok("reconciler", f"{each} {'is active' if role == 'active' else 'stands by'}")
        else:
            detail = role if each in str(role) else f"{each}: {role}"
            yield (warning if serving else failed)("reconciler", detail, _fix_for(role))
        if urlsplit(each).scheme == "https" and isinstance(role, str | ApiError):
            yield _served_certificate(each, endpoint.certificate)
    if ca_file := os.environ.get(CA_FILE):
        with contextlib.suppress(OSError, ValueError):  # The client has said so, if it matters.
            last = max(expiries(Path(ca_file)))
            yield expiry_check("CA", ca_file, last, "make a new CA and give it to every machine")
    return serving


def _role_of(url: str) -> str | MoorageError:
    def ask(path: str) -> str:
        with Client(url, lambda: None) as client, client.download(path, {}, _WAIT_SECONDS) as got:
            return next(got.iter_text(), "").strip()

    try:
        try:
            role = ask("/servingz")
        except ApiError as error:
            if error.status not in (401, 404):
                raise
            role = "active" if ask("/readyz") == "ok" else ""  # An older release.
    except MoorageError as error:
        return error
    strange = MoorageError(f"{without_login(url)} does not answer like Moorage")
    return role if role in _SERVING else strange


def _fix_for(problem: MoorageError) -> str:
    usual = "check the URL and the firewall, and run `moorage doctor` on the control node"
    return next((fix for words, fix in _FIXES.items() if words in str(problem)), usual)


def _served_certificate(url: str, local_certificate: str | None) -> DoctorCheck:
    parts = urlsplit(url)
    try:
        with (
            socket.create_connection((parts.hostname, parts.port or 443), CONNECT_SECONDS) as plain,
            tls_context(local_certificate).wrap_socket(
                plain, server_hostname=parts.hostname
            ) as tls,
        ):
            seconds = ssl.cert_time_to_seconds(str((tls.getpeercert() or {})["notAfter"]))
    except OSError as error:
        return warning("certificate", f"that of {url} could not be read: {error}", "try again")
    return expiry_check("certificate", f"that of {url}", datetime.fromtimestamp(seconds, UTC))


def expiries(file: Path) -> Iterator[datetime]:
    """Of each certificate in a PEM file."""
    return (each.not_valid_after_utc for each in x509.load_pem_x509_certificates(file.read_bytes()))


def expiry_check(name: str, what: str, until: datetime, fix: str = _RENEW) -> DoctorCheck:
    left = until - datetime.now(UTC)
    if left < timedelta():
        return failed(name, f"{what} expired on {until:%Y-%m-%d}", fix)
    detail = f"{what} lasts until {until:%Y-%m-%d}, which is {left.days} more days"
    return warning(name, detail, fix) if left < RENEW_WITHIN else ok(name, detail)
