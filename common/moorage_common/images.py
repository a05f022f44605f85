"""Reading an image from its URL."""

import contextlib
import ssl
import stat
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from moorage_common.errors import MoorageError

SILENCE_SECONDS = 60.0
_CHUNK_BYTES = 1024**2

OpenedImage = tuple[int, Iterator[bytes]]
"""The size that it announces, and its bytes."""


class Unfetchable(MoorageError):
    """Another machine might fetch it."""


class NoSuchImage(Unfetchable):
    """No machine could."""


def open_image(
    url: str, silence: float = SILENCE_SECONDS
) -> contextlib.AbstractContextManager[OpenedImage]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https"):
            return _from_server(url, silence)
        if parts.scheme == "file" and parts.netloc in ("", "localhost"):
            return _from_file(Path(unquote(parts.path)))
    raise NoSuchImage("its URL is not http://, https:// or file:///")


def shown(url: str) -> str:
    """Without a password, or the signature in its query."""
    parts = urlsplit(url)
    server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" if parts.scheme else ""
    return server + parts.path


@contextlib.contextmanager
def _from_file(path: Path) -> Iterator[OpenedImage]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Unfetchable(f"{path} is not a regular file")
        file = path.open("rb")
    except OSError as error:
        raise Unfetchable(f"{path}: {error.strerror}") from error
    with file:
        yield status.st_size, iter(lambda: file.read(_CHUNK_BYTES), b"")


@contextlib.contextmanager
def _from_server(url: str, silence: float) -> Iterator[OpenedImage]:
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
                raise (NoSuchImage if gone else Unfetchable)(detail)
            yield int(response.headers.get("Content-Length", 0)), response.iter_raw()
    except httpx.InvalidURL as error:
        raise NoSuchImage(f"{shown(url)}: {error}") from error
    except httpx.HTTPError as error:
        raise Unfetchable(f"{shown(url)}: {str(error) or type(error).__name__}") from error
