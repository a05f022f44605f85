"""The launch directory: a cache of images by checksum, and a directory for each attempt."""

import contextlib
import hashlib
import os
import re
import subprocess
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import structlog

from moorage_agent.config import AgentLaunchConfig
from moorage_agent.discovery.storage import DEFAULT_PATH
from moorage_agent.launch.downloads import RelayClient, algorithm_of, download
from moorage_agent.launch.failures import NotAnywhere, NotHere
from moorage_agent.launch.files import is_locked, is_plain_file
from moorage_agent.launch.formats import BadImage, virtual_size
from moorage_agent.launch.waiting import InterruptCheck, holding, in_background, result_of
from moorage_agent.settings import Settings
from moorage_common.durations import parse_duration
from moorage_common.files import sync_directory
from moorage_common.images import shown
from moorage_common.wire.builds import ImageSpec

log = structlog.get_logger()

GB = 1024**3
DISK, CONSOLE, STARTED, PARTIAL = "disk.qcow2", "console.log", "started", "image.partial"
IMAGES = "images"
SEED_ISO = "seed.iso"
NVRAM = "nvram.fd"
"""A guest's UEFI variables. libvirt makes the file."""
HALTING = "halting.rom"
"""The firmware of a cold move's carrier."""
VOLUME_IDS = "volume-ids"
"""Which disk each volume's path has stood for on this host."""
HAS_SECRETS = "has-secrets"
"""libvirt may have passwords of its volumes."""
EVACUATED = "evacuated"
"""Left by the host that has taken the guest over."""

_QEMU_IMG_SECONDS = 120
_UNUSED_KEPT_SECONDS = 7 * 86400
_UNUSED = ".unused"
_DIGEST = re.compile("[0-9a-f]{64}|[0-9a-f]{128}")


class BaseImage(NamedTuple):
    path: Path
    format: str
    size: int


def launch_directory(settings: Settings, state_dir: Path) -> Path:
    config = settings.config
    if config.launch.directory:
        return Path(config.launch.directory)
    if config.storage.path:
        return Path(config.storage.path) / "moorage"
    is_system = urlsplit(settings.libvirt_uri or "").path == "/system"
    return DEFAULT_PATH / "moorage" if is_system else state_dir.resolve() / "launch"


def make_directory(path: Path) -> None:
    """QEMU runs as another user, who must be able to pass through it."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _hand_over(path, 0o711)
        sync_directory(path.parent)


def make_file(path: Path) -> None:
    path.touch()
    _hand_over(path, 0o600)
    sync_directory(path.parent)


def write_file(path: Path, content: bytes) -> None:
    make_file(path)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _hand_over(path: Path, mode: int) -> None:
    """What root makes belongs to the directory's owner, for a libvirt that changes no owners."""
    path.chmod(mode)
    if os.geteuid() == 0 and (parent := path.parent.stat()).st_uid != 0:
        os.chown(path, parent.st_uid, parent.st_gid)


def make_disk(path: Path, size: int, base: BaseImage | None) -> None:
    """With -u, qemu-img does not open the image."""
    backing = ["-u", "-F", base.format, "-b", str(base.path)] if base else []
    path.unlink(missing_ok=True)
    make_file(path)
    _qemu_img("create", backing, path, size, "the disk could not be made")


def grow_disk(path: Path, size: int) -> None:
    """qemu-img refuses to shrink one, or to touch one that a QEMU has open."""
    _qemu_img("resize", [], path, size, "the disk could not be grown")


def _qemu_img(verb: str, options: list[str], path: Path, size: int, failed: str) -> None:
    command = ["qemu-img", verb, "-q", "-f", "qcow2", *options, str(path), str(size)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_QEMU_IMG_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotHere(failed, f"qemu-img cannot be run: {error}") from error
    if done.returncode:
        raise NotHere(failed, done.stderr.decode(errors="replace"))
    with path.open("rb") as file:
        os.fsync(file.fileno())


def files_below(directory: Path) -> Iterator[Path]:
    """Unlike a glob, it raises for a directory that cannot be read."""
    for each in directory.iterdir():
        if each.is_dir() and not each.is_symlink():
            yield from files_below(each)
        else:
            yield each


def files_around(guests: Path) -> Iterator[Path]:
    """In the launch directory and the one above, where an overlay with no domain may lie too."""
    for folder in guests.parents[:2]:
        with contextlib.suppress(OSError):
            yield from folder.iterdir()


class ImageCache:
    """A file gets its checksum as its name only once it is whole, checked and on disk."""

    def __init__(
        self, directory: Path, config: AgentLaunchConfig, relay: RelayClient | None = None
    ) -> None:
        self._relay = relay
        self.directory = directory
        self._config = config
        self._locks: dict[str, threading.Semaphore] = {}
        self._verified: dict[str, tuple[int, int]] = {}

    def get(self, image: ImageSpec, scratch: Path, check: InterruptCheck) -> BaseImage:
        """A partial download lies in `scratch`, and so goes with its attempt."""
        path = self.directory / image.digest
        with holding(self._locks.setdefault(image.digest, threading.Semaphore()), check):
            path.with_suffix(_UNUSED).unlink(missing_ok=True)
            if result_of(in_background("checksum", lambda: self._is_intact(path)), check):
                return BaseImage(path, image.format, _checked_size(path, image))
            if path.exists():
                log.warning("a cached image is damaged; fetching it again", path=str(path))
            partial = scratch / PARTIAL
            self._fetch(image, partial, check)
            size = _checked_size(partial, image)
            make_directory(self.directory)
            _hand_over(partial, 0o644)
            partial.replace(path)
            sync_directory(self.directory)
            self._verified[path.name] = _stamp(path)
            return BaseImage(path, image.format, size)

    def files(self) -> list[Path]:
        named = (each for each in self.directory.glob("*") if _DIGEST.fullmatch(each.name))
        return [each for each in named if is_plain_file(each)]

    def evict(self, in_use: Collection[str]) -> None:
        """Mark each of the others, and remove those that have borne the mark for a week.

        A build takes the mark off, which covers it until its disk names the image.
        """
        for image in self.files():
            lock = self._locks.setdefault(image.name, threading.Semaphore())
            mark = image.with_suffix(_UNUSED)
            if not lock.acquire(blocking=False):
                continue
            try:
                if image.name in in_use or is_locked(image):
                    mark.unlink(missing_ok=True)
                elif not mark.exists():
                    mark.touch()
                elif time.time() - mark.stat().st_mtime > _UNUSED_KEPT_SECONDS:
                    self._remove(image, mark)
            finally:
                lock.release()

    def _remove(self, image: Path, mark: Path) -> None:
        if self._is_intact(image):
            image.unlink()
            mark.unlink()
            log.info("removed an image that no guest has used for a week", path=str(image))
        else:
            log.warning("an unused image stays, as it is not what was fetched", path=str(image))

    def _is_intact(self, path: Path) -> bool:
        """Read once for each run of the agent, and again if it has changed."""
        if not path.exists():
            return False
        if (stamp := _stamp(path)) != self._verified.get(path.name):
            with path.open("rb") as file:
                if hashlib.file_digest(file, algorithm_of(path.name)).hexdigest() != path.name:
                    return False
            self._verified[path.name] = stamp
        return True

    def _fetch(self, image: ImageSpec, partial: Path, check: InterruptCheck) -> None:
        most = int(self._config.max_image_gb * GB)
        seconds = parse_duration(self._config.download_timeout)
        partial.unlink(missing_ok=True)  # An abandoned download may still be writing to it.
        fetching = in_background(
            "image", lambda: download(image, partial, most, seconds, check, self._relay)
        )
        if (found := result_of(fetching, check)) != image.digest:
            detail = f"{shown(image.url)} has the SHA-{4 * len(found)} {found}, not {image.digest}"
            raise NotAnywhere("the image does not match its checksum", detail)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _checked_size(path: Path, image: ImageSpec) -> int:
    try:
        return virtual_size(path, image.format)
    except BadImage as error:
        raise NotAnywhere(f"the image {error}", f"{shown(image.url)} {error}") from error
