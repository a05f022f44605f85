"""A real `moorage serve` on loopback, and the commands run against it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.waiting import free_port, until

BIN = Path(sys.executable).parent


def run(program, *arguments, env=None, timeout=120, **options):
    """Run a command of this environment as a user would. None may print a traceback."""
    done = subprocess.run(
        [BIN / program, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


class Server:
    """Use as a context manager. `start` after `stop` or `kill` reuses the port and the state."""

    start_seconds = 60

    def __init__(self, directory, *arguments, auth="noauth", config=None, program=None):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.state_dir = self.directory / "state"
        self.log = self.directory / "server.log"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.auth = auth
        self.program = program or [BIN / "moorage"]
        self.arguments = [*map(str, arguments)]
        self.process = None
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        if config is not None:
            (self.directory / "reconciler.toml").write_text(config)
            self.arguments += ["--config", str(self.directory / "reconciler.toml")]

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.stop()
        self.http.close()

    def start(self):
        command = [*self.program, "serve", "--listen", f"127.0.0.1:{self.port}"]
        command += ["--state-dir", self.state_dir, "--auth", self.auth, *self.arguments]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        until(self._answers, "the reconciler to start", self.start_seconds)
        self.http.headers["X-Auth-Token"] = self.token
        self.http.headers["OpenStack-API-Version"] = "placement 1.39"
        return self

    @property
    def token(self):
        path = self.state_dir / "admin.token"
        return path.read_text().strip() if path.exists() else "admin"

    @property
    def env(self):
        return {"MOORAGE_URL": self.url, "MOORAGE_TOKEN": self.token}

    def moorage(self, *arguments, **options):
        return run("moorage", *arguments, env=self.env, **options)

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            try:
                self.process.wait(30)
            finally:
                self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/healthz").is_success
        except httpx.TransportError:
            return False
