"""The real OpenStack Placement on loopback, to compare answers with."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.waiting import free_port, until

CHECKOUT = Path(__file__).parents[2]
CONFORMANCE = CHECKOUT / "conformance"


def uv_script(path):
    """The command that runs a script with its inline dependencies. Skips the test without uv."""
    search_path = os.pathsep.join([os.environ.get("PATH", ""), str(CHECKOUT / ".tools/bin")])
    uv = shutil.which("uv", path=search_path)
    if uv is None:
        pytest.skip("uv is needed to install OpenStack Placement")
    return [uv, "run", "--quiet", "--script", str(path)]


class Upstream:
    """Use as a context manager. `http` is an admin's client at 1.39, as on `Server`."""

    def __init__(self, directory, *arguments):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.log = self.directory / "upstream.log"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.arguments = [*map(str, arguments)]
        self.process = None
        headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def __enter__(self):
        command = [*uv_script(CONFORMANCE / "upstream"), "--port", str(self.port), "--quick"]
        command += ["--dir", self.directory, *self.arguments]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            until(self._answers, "OpenStack Placement to start", 240)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/", timeout=5).status_code == 200
        except httpx.TransportError:
            return False
