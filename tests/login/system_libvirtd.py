"""A private libvirtd that runs as root, as on a real host: it has networks, and changes owners.

It lives in network and mount namespaces of its own, where all its directories are private ones.
"""

import os
import subprocess
from pathlib import Path

from tests.support.libvirtd import Libvirtd

_PRIVATE = {
    "run": "/run",
    "etc": "/etc/libvirt",
    "lib": "/var/lib",
    "var": "/var/cache",
    "log": "/var/log",
}
_QEMU_USER = {
    "passwd": "libvirt-qemu:x:64055:64055::/var/lib/libvirt:/usr/sbin/nologin\n",
    "group": "libvirt-qemu:x:64055:\n",
}
_QEMU_CONF = """
stdio_handler = "file"
security_driver = "none"
cgroup_controllers = []
namespaces = []
swtpm_user = "libvirt-qemu"
swtpm_group = "libvirt-qemu"
"""
# `open` makes no firewall rules. There is nowhere to route to.
_NETWORK = """
<network>
  <name>{name}</name><forward mode='open'/><bridge stp='off'/><dns enable='no'/>
  <ip address='10.99.{number}.1' prefix='24'>
    <dhcp><range start='10.99.{number}.10' end='10.99.{number}.99'/></dhcp>
  </ip>
</network>"""


class SystemLibvirtd(Libvirtd):
    def start(self):
        self.directory.chmod(0o711)
        (self.directory / "run").chmod(0o755)
        self.uri = self.uri.replace("///session", "///system")
        for name in _PRIVATE:
            (self.directory / name).mkdir(exist_ok=True)
        (certificates := self.directory / "lib/swtpm-localca").mkdir()
        os.chown(certificates, 64055, 64055)
        (self.directory / "etc/qemu.conf").write_text(_QEMU_CONF)
        conf = 'auth_unix_rw = "none"\n' + self._files["libvirtd.conf"]
        (self.directory / "etc/libvirtd.conf").write_text(conf)
        mounts = [f"mount --bind {self.directory / name} {to}" for name, to in _PRIVATE.items()]
        for name, line in _QEMU_USER.items():
            (self.directory / name).write_text(Path("/etc", name).read_text() + line)
            mounts.append(f"mount --bind {self.directory / name} /etc/{name}")
        if Path("/dev/kvm").exists():  # Hidden behind a file that QEMU may not open.
            (self.directory / "no-kvm").touch(0o000)
            mounts.append(f"mount --bind {self.directory / 'no-kvm'} /dev/kvm")
        # The shell stays as process 1, to collect each QEMU that ends.
        script = " && ".join([*mounts, "ip link set lo up", f"{{ {self._program} & wait; }}"])
        self._launch(
            [
                "unshare",
                "--net",
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
                "sh",
                "-c",
                script,
            ],
            env=os.environ | self._environment,
        )
        with self.connect() as connection:
            connection.getCapabilities()  # The first answer is slow, as it asks each QEMU.

    def add_network(self, name, number):
        with self.connect() as connection:
            connection.networkCreateXML(_NETWORK.format(name=name, number=number))

    @property
    def pid(self):
        return self._process.pid

    @property
    def enter(self):
        """What runs a command in its network namespace."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run(self, *command, **options):
        return subprocess.run(
            [*self.enter, *map(str, command)], capture_output=True, text=True, **options
        )
