"""The guest of `tick.s`, which counts in its memory, on its serial port and on its disk."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

from tests.support.images import qemu_img

_SLOTS = 1024


def counting_image(*, busy=False):
    """A raw image. A `busy` guest rewrites 16 MB of its memory at every count."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("tick.s")
        subprocess.run(["as", "--32", "-o", "tick.o", source], check=True, cwd=folder)
        link = ["ld", "-m", "elf_i386", "-Ttext=0x7c00", "-e", "0x7c00", "--oformat=binary"]
        subprocess.run([*link, "-o", "tick", "tick.o"], check=True, cwd=folder)
        sector = bytearray(Path(folder, "tick").read_bytes()[:512])
    sector[509] = busy
    return bytes(sector).ljust(1024**2, b"\0")


def printed(console):
    """The counts in a serial log. A move can cut the first and the last in two."""
    text = console.read_text(errors="replace") if console.exists() else ""
    return [int(each, 16) for each in re.findall(r"^([0-9a-f]{4})\n", text, re.MULTILINE)]


def written(disk, kind="qcow2"):
    """The latest counts on a disk that nothing is writing to, in order."""
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "raw")
        qemu_img("dd", "-U", "-f", kind, f"if={disk}", f"of={raw}", "bs=1M", "count=1")
        content = raw.read_bytes()
    counts = (struct.unpack_from("<I", content, 512 * (1 + slot))[0] for slot in range(_SLOTS))
    return sorted(filter(None, counts))


def assert_no_write_is_lost(disk, at_least, kind="qcow2"):
    counts = written(disk, kind)
    assert counts[-1] >= at_least
    assert counts == list(range(max(1, counts[-1] - _SLOTS + 1), counts[-1] + 1))
