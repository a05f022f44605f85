"""A host whose libvirtd, bridges and taps are in a network namespace of their own."""

import contextlib
import os
import subprocess
from pathlib import Path
from uuid import uuid4

from tests.login.system_libvirtd import SystemLibvirtd
from tests.support.builders import Builder
from tests.support.waiting import until

OPEN_VSWITCH = (Path(__file__).parents[2] / ".tools/openvswitch").resolve()


class Hypervisor:
    """It has the Linux bridge br0. Its agent is not started yet."""

    def __init__(self, stack, name, number, env, share, nfs):
        self.name, self.address, self._stack = name, f"10.98.0.{number}", stack
        path = nfs | {"PATH": f"{OPEN_VSWITCH}/usr/bin:{os.environ['PATH']}:/usr/sbin"}
        self.libvirtd = stack.enter_context(SystemLibvirtd(f'host_uuid = "{uuid4()}"\n', "", path))
        self.ip("link add br0 up type bridge")
        config = f'layout = "flat"\n[migration]\nuri = "{self.libvirtd.uri}"\n'
        config += f'address = "{self.address}"\ntls = false\n'
        self.agent = stack.enter_context(Builder(self.libvirtd, env, name, config, share))
        self.agent.directory.chmod(0o711)
        # The agent sees the host's interfaces, and still reaches the reconciler on our loopback.
        back = f'mount -t sysfs sysfs /sys && exec nsenter --net=/proc/{os.getpid()}/ns/net "$@"'
        self.agent.wrapper = [*self.libvirtd.enter, "unshare", "--mount", "sh", "-c", back, "sh"]

    def run(self, *command):
        done = self.libvirtd.run(*command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ip(self, arguments):
        return self.run("ip", *arguments.split())

    def wire_to(self, other):
        """For moves."""
        self.ip(f"link add moves type veth peer moves netns {other.libvirtd.pid}")
        for each in (self, other):
            each.ip(f"address add {each.address}/24 dev moves")
            each.ip("link set moves up")

    def taps(self, bridge=""):
        links = self.ip(f"-brief link {bridge and f'show master {bridge}'}").splitlines()
        return [name for each in links if (name := each.split()[0]).startswith("tap")]

    def start_open_vswitch(self):
        """With its switch in user space, so that no kernel module is needed."""
        (state := self.libvirtd.directory / "run/openvswitch").mkdir()
        env = os.environ | {f"OVS_{each}DIR": str(state) for each in ("RUN", "DB", "LOG")}
        schema = OPEN_VSWITCH / "usr/share/openvswitch/vswitch.ovsschema"
        tool = OPEN_VSWITCH / "usr/bin/ovsdb-tool"
        subprocess.run([tool, "create", state / "conf.db", schema], check=True)
        self._socket = state / "db.sock"
        for program, *arguments in (
            ("usr/sbin/ovsdb-server", f"--remote=punix:{self._socket}"),
            ("usr/lib/openvswitch-switch/ovs-vswitchd",),
        ):
            command = [*self.libvirtd.enter, OPEN_VSWITCH / program, "-vconsole:err", *arguments]
            self._stack.enter_context(_running(command, env))
            until(self._socket.exists, "the database of Open vSwitch")
        self.vsctl("--no-wait init")
        self.vsctl("add-br br-int -- set bridge br-int datapath_type=netdev")

    def vsctl(self, arguments):
        program = OPEN_VSWITCH / "usr/bin/ovs-vsctl"
        return self.run(program, f"--db=unix:{self._socket}", "--timeout=60", *arguments.split())


@contextlib.contextmanager
def _running(command, env):
    with subprocess.Popen(command, env=env) as process:
        try:
            yield
        finally:
            process.kill()
