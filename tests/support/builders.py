"""A real agent that builds guests on a private libvirtd."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.waiting import until


class Builder:
    """Use as a context manager. `start` after `kill` reuses the state."""

    wrapper = ()
    """A command that runs the agent."""

    def __init__(
        self, libvirtd, env, name="hv1", config="", launch="", uri=None, shared=None, builds=True
    ):
        """`config` is more of agent.toml, and `launch` more of its `[launch]`.

        `shared` is guest storage that other hosts have too.
        """
        self.libvirtd = libvirtd
        self.name = name
        self.process = None
        self._env = env
        self._uri = uri or libvirtd.uri
        launch += "" if uri else '\nvirt_type = "qemu"'
        self.directory = Path(tempfile.mkdtemp(dir=libvirtd.directory))
        libvirtd.give(self.directory)
        self.state_dir = self.directory / "state"
        storage = shared or self.directory
        pool = 'shared_pool = "shared"' if shared else ""
        self.guests = storage / "moorage/guests"
        self.images = storage / "moorage/images"
        self.log = self.directory / "agent.log"
        """Of the latest start."""
        self._earlier_logs = ""
        (self.directory / "agent.toml").write_text(
            f'{config}\n[storage]\npath = "{storage}"\n{pool}\n'
            f"[launch]\nenabled = {str(builds).lower()}\n{launch}"
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        log = self._earlier_logs + self.log.read_text()
        print(log)
        assert "Traceback" not in log

    def start(self, program=("-m", "moorage_agent")):
        command = [*self.wrapper, sys.executable, *program, "run", "--name", self.name]
        command += ["--state-dir", self.state_dir, "--config", self.directory / "agent.toml"]
        command += ["--libvirt-uri", self._uri]
        if self.log.exists():
            self._earlier_logs += self.log.read_text()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, stderr=log, env=os.environ | self._env)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def leftovers(self):
        return sorted(self.guests.glob("*"))

    def wait_for_console(self, text):
        def consoles():
            return "".join(log.read_text(errors="replace") for log in self.guests.glob("*/*.log"))

        until(lambda: text in consoles(), f"{text!r} on a serial port", seconds=120)


def domains(libvirtd):
    """The state of each, by UUID."""
    import libvirt

    names = {libvirt.VIR_DOMAIN_RUNNING: "running", libvirt.VIR_DOMAIN_PAUSED: "paused"}
    with libvirtd.connect() as connection:
        stats = connection.getAllDomainStats(libvirt.VIR_DOMAIN_STATS_STATE)
        return {each.UUIDString(): names.get(of["state.state"], "off") for each, of in stats}


def remove_domains(libvirtd):
    for uuid in domains(libvirtd):
        libvirtd.remove_domain(uuid)
