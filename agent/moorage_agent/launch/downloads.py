"""Copying an image from its URL, within a size and a time."""

import contextlib
import hashlib
import os
import ssl
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from moorage_agent.launch.failures import NotAnywhere, NotHere

_CHUNK_BYTES = 1024**2
_SILENCE_SECONDS = 60.0
_UNFETCHED = "the image could not be fetched"


def download(
    url: str, target: Path, most_bytes: int, seconds: float, check: Callable[[], None]
) -> str:
    """Write it to `target`, durably, and return its SHA-256. `check` may raise to stop it."""
    digest, deadline = hashlib.sha256(), time.monotonic() + seconds
    with target.open("wb") as file, _source(url, min(seconds, _SILENCE_SECONDS)) as (size, chunks):
        _limit(url, size, most_bytes)
        for chunk in chunks:
            check()
            _limit(url, file.tell() + len(chunk), most_bytes)
            if time.monotonic() > deadline:
                raise NotHere(_UNFETCHED, f"{shown(url)} took longer than launch.download_timeout")
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def shown(url: str) -> str:
    """Without a password, or the signature in its query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _limit(url: str, size: int, most_bytes: int) -> None:
    if size > most_bytes:
        detail = f"{shown(url)} is larger than launch.max_image_gb"
        raise NotHere("the image is larger than the host accepts", detail)


_Source = tuple[int, Iterator[bytes]]
"""The size that it announces, and its content."""


def _source(url: str, silence: float) -> contextlib.AbstractContextManager[_Source]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https"):
            return _from_server(url, silence)
        if parts.scheme == "file" and parts.netloc in ("", "localhost"):
            return _from_file(Path(unquote(parts.path)))
    raise NotAnywhere(_UNFETCHED, "its URL is not http://, https:// or file:///")


@contextlib.contextmanager
def _from_file(path: Path) -> Iterator[_Source]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise NotHere(_UNFETCHED, f"{path} is not a regular file")
        file = path.open("rb")
    except OSError as error:
        raise NotHere(_UNFETCHED, f"{path}: {error.strerror}") from error
    with file:
        yield status.st_size, iter(lambda: file.read(_CHUNK_BYTES), b"")


@contextlib.contextmanager
def _from_server(url: str, silence: float) -> Iterator[_Source]:
    try:
        with httpx.stream(
            "GET",
            url,
            headers={"Accept-Encoding": "identity"},
            follow_redirects=True,
            timeout=silence,
            verify=ssl.create_default_context(),  # The system's authorities, a private one too.
        ) as response:
            if response.status_code != httpx.codes.OK:
                gone = response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.GONE)
                detail = f"{shown(url)} answered {response.status_code} {response.reason_phrase}"
                raise (NotAnywhere if gone else NotHere)(_UNFETCHED, detail)
            yield int(response.headers.get("Content-Length", 0)), response.iter_raw()
    except httpx.InvalidURL as error:
        raise NotAnywhere(_UNFETCHED, f"{shown(url)}: {error}") from error
    except httpx.HTTPError as error:
        raise NotHere(_UNFETCHED, f"{shown(url)}: {str(error) or type(error).__name__}") from error
