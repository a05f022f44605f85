"""How a command finds a reconciler on this machine, and its admin token.

A running reconciler leaves a note with its URL and the path of its token. The token is only
ever sent to the URL in the note, and only while the process that wrote the note holds its lock.
"""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moorage_common.errors import ConfigError
from moorage_common.files import secret_in
from moorage_common.systemd import credential

DEFAULT_LISTEN = "127.0.0.1:8778"
SYSTEM_STATE_DIR = Path("/var/lib/moorage")
SYSTEM_CONFIG_DIR = Path("/etc/moorage")
ADMIN_TOKEN_FILE = "admin.token"


class ReconcilerAddress(NamedTuple):
    url: str
    token: str | None
    certificate: str | None = None
    """The file of a local reconciler's own certificate, which is not made out to loopback."""
    demo: bool = False
    is_local: bool = False
    """It was found running on this machine. A standby that has never been active has no token."""


def default_state_dir() -> Path:
    """Where this user's reconciler keeps its state unless told otherwise."""
    if chosen := os.environ.get("MOORAGE_STATE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "moorage")


@contextlib.contextmanager
def announce(
    url: str, token_file: Path | None, certificate: Path | None = None, *, demo: bool = False
) -> Iterator[None]:
    """Be findable meanwhile, where this user has a writable home to say it in."""
    note = default_state_dir() / "running" / f"{os.getpid()}.json"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            file = stack.enter_context(note.open("w"))
            stack.callback(note.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            paths = {"token": token_file, "certificate": certificate}
            files = {name: path and str(path.absolute()) for name, path in paths.items()}
            json.dump({"url": url, "demo": demo, **files}, file)
            file.flush()
        yield


def given_token() -> str | None:
    """From MOORAGE_TOKEN, or the systemd credential `moorage.token`."""
    return secret_in(os.environb.get(b"MOORAGE_TOKEN", b"")) or credential("moorage.token")


def find_endpoint(url: str | None, token: str | None) -> ReconcilerAddress:
    """Complete what the user gave, from the environment and then from a local reconciler."""
    url = url or os.environ.get("MOORAGE_URL")
    token = token or given_token()
    running = list(_running())
    if not url:
        _tell_demo_from_real(running)
    for found in running:
        if not url or found.url == _on_loopback(url):
            # A certificate is checked against the name that was given. Without one, nothing would
            # tell this reconciler from whatever listens on localhost's other address.
            reached = url if url and found.certificate else found.url
            return found._replace(url=reached, token=token or found.token)
    return ReconcilerAddress(url or f"http://{DEFAULT_LISTEN}", token)


def _on_loopback(url: str) -> str:
    return url.strip().rstrip("/").lower().replace("//localhost:", "//127.0.0.1:")


def _tell_demo_from_real(running: list[ReconcilerAddress]) -> None:
    """A repair that is meant for the one must never reach the other unnoticed."""
    demos = [each.url for each in running if each.demo]
    real = [each.url for each in running if not each.demo]
    if demos and real:
        raise ConfigError(
            f"a demo runs at {demos[0]} and a real reconciler at {real[0]}; "
            "choose with --url or MOORAGE_URL"
        )
    if demos:
        print(f"Using the demo at {demos[0]}.", file=sys.stderr)


def _running() -> Iterator[ReconcilerAddress]:
    """Live reconcilers, the most recently started first, and those without a token last."""
    notes: list[tuple[float, ReconcilerAddress]] = []
    for directory in (default_state_dir(), SYSTEM_STATE_DIR):
        with contextlib.suppress(OSError):
            for path in (directory / "running").glob("*.json"):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    if endpoint := _read_note(path):
                        notes.append((path.stat().st_mtime, endpoint))
    for _, endpoint in sorted(notes, key=lambda note: (note[1].token is None, -note[0])):
        yield endpoint


def _read_note(path: Path) -> ReconcilerAddress | None:
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            note = json.load(file)
            # Without a token file the reconciler runs under noauth.
            token = _read_token(Path(note["token"])) if note["token"] else "admin"
            return ReconcilerAddress(note["url"], token, note["certificate"], note["demo"], True)
    return None


def _read_token(path: Path) -> str | None:
    try:
        return secret_in(path.read_bytes())
    except FileNotFoundError:  # A standby that has never been active has none yet.
        return None
