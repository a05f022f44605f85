"""A running `moorage up --demo`, known only by what it printed."""

import contextlib
import os
import re
import subprocess
from typing import NamedTuple

import httpx

from tests.support.server import BIN
from tests.support.waiting import until


class Demo(NamedTuple):
    process: subprocess.Popen
    printed: str
    link: str
    url: str
    token: str
    http: httpx.Client
    env: dict
    """Of another terminal of the same user."""


@contextlib.contextmanager
def running_demo(directory, **variables):
    """Its temporary files go to `directory / "tmp"`."""
    (directory / "tmp").mkdir()
    output = directory / "output"
    env = {"PATH": os.defpath, "HOME": str(directory), "TMPDIR": str(directory / "tmp")}
    with output.open("w") as file:
        command = [BIN / "moorage", "up", "--demo"]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env | variables)
    try:
        until(lambda: process.poll() is not None or "Ctrl-C" in output.read_text(), "the demo", 200)
        printed = output.read_text()
        assert process.poll() is None, printed
        link = re.search(r"(http://\S+)/ui#token=(\S+)", printed)
        headers = {"X-Auth-Token": link[2], "OpenStack-API-Version": "placement 1.39"}
        with httpx.Client(base_url=link[1], headers=headers, timeout=60, trust_env=False) as http:
            yield Demo(process, printed, link[0], link[1], link[2], http, env)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
