"""Copying an image from its URL or from the reconciler, within a size and a time."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import structlog

from moorage_agent.launch.failures import NotAnywhere, NotHere
from moorage_agent.launch.waiting import CHECK_SECONDS
from moorage_agent.sync import Backoff, asked_delay, may_pass
from moorage_common.client import Client
from moorage_common.errors import ApiError, MoorageError
from moorage_common.images import (
    SILENCE_SECONDS,
    NoSuchImage,
    OpenedImage,
    Unfetchable,
    open_image,
    shown,
)
from moorage_common.wire.builds import IMAGES_PATH, NO_SUCH_IMAGE, ImageSpec

log = structlog.get_logger()

_UNFETCHED = "the image could not be fetched"
_RETRY_SECONDS = 1.0, 30.0


class _Away(Unfetchable):
    """Every host depends on the reconciler and its source alike, so another would do no better."""

    delay = 0.0


class RelayClient(NamedTuple):
    """The reconciler, which gives a host the images that it has orders for."""

    make_client: Callable[[], Client]
    host_id: str

    @contextlib.contextmanager
    def open(self, path: str, silence: float) -> Iterator[OpenedImage]:
        try:
            with (
                self.make_client() as client,
                client.download(path, {"hostId": self.host_id}, silence) as response,
            ):
                yield int(response.headers.get("Content-Length", 0)), response.iter_raw()
        except MoorageError as error:
            if isinstance(error, ApiError) and error.body.code == NO_SUCH_IMAGE:
                raise NoSuchImage(str(error)) from error
            if not may_pass(error):
                raise Unfetchable(str(error)) from error
            away = _Away(str(error))
            away.delay = asked_delay(error)
            raise away from error


def algorithm_of(digest: str) -> str:
    return f"sha{4 * len(digest)}"


def download(
    image: ImageSpec,
    target: Path,
    most_bytes: int,
    seconds: float,
    check: Callable[[], None],
    relay: RelayClient | None,
) -> str:
    """Write it to `target`, durably, and return its digest. `check` may raise to stop it."""
    url, deadline, backoff = image.url, time.monotonic() + seconds, Backoff(*_RETRY_SECONDS)
    opened = relay.open if relay and url.startswith(IMAGES_PATH) else open_image

    def copy() -> str:
        digest, silence = hashlib.new(algorithm_of(image.digest)), min(seconds, SILENCE_SECONDS)
        check()
        with target.open("wb") as file, opened(url, silence) as (size, chunks):
            _limit(url, size, most_bytes)
            for chunk in chunks:
                check()
                _limit(url, file.tell() + len(chunk), most_bytes)
                if time.monotonic() > deadline:
                    raise Unfetchable(f"{shown(url)} took longer than launch.download_timeout")
                digest.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        return digest.hexdigest()

    while True:
        try:
            return copy()
        except _Away as error:
            if (again := time.monotonic() + max(backoff.delay(), error.delay)) > deadline:
                raise NotHere(_UNFETCHED, str(error)) from error
            log.warning("an image has to wait", image=url, error=str(error))
        except Unfetchable as error:
            failure = NotAnywhere if isinstance(error, NoSuchImage) else NotHere
            raise failure(_UNFETCHED, str(error)) from error
        while time.monotonic() < again:
            check()
            time.sleep(CHECK_SECONDS)


def _limit(url: str, size: int, most_bytes: int) -> None:
    if size > most_bytes:
        detail = f"{shown(url)} is larger than launch.max_image_gb"
        raise NotHere("the image is larger than the host accepts", detail)
