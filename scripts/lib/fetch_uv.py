"""Unpack the uv that uv.lock names into a directory. A fresh machine has neither pip nor curl."""

import hashlib
import io
import platform
import re
import sys
import urllib.request
import zipfile
from pathlib import Path


def locked_wheel(lock: str) -> tuple[str, str]:
    pattern = r'url = "([^"]+/uv-[^"/]+\.whl)", hash = "sha256:(\w+)"'
    for url, checksum in re.findall(pattern, lock):
        if re.search(rf"manylinux[\d_]+{platform.machine()}\.", url):
            return url, checksum
    sys.exit(f"uv has no build for {platform.machine()}; install uv yourself and run this again")


def main(lock: Path, directory: Path) -> None:
    url, checksum = locked_wheel(lock.read_text())
    try:
        with urllib.request.urlopen(url, timeout=180) as response:
            content = response.read()
    except OSError as error:
        sys.exit(
            f"cannot download uv: {error}\nIt needs the network and the package ca-certificates."
        )
    if hashlib.sha256(content).hexdigest() != checksum:
        sys.exit("the downloaded uv does not match the checksum in uv.lock")
    with zipfile.ZipFile(io.BytesIO(content)) as wheel:
        program = wheel.read(next(name for name in wheel.namelist() if name.endswith("scripts/uv")))
    directory.mkdir(parents=True, exist_ok=True)
    partial = directory / "uv.partial"
    partial.write_bytes(program)
    partial.chmod(0o755)
    partial.replace(directory / "uv")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
