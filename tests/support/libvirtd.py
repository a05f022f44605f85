"""A private libvirtd with QEMU in software emulation. The system's own is never touched.

    with Libvirtd() as libvirtd:
        uuid = libvirtd.start_domain("web")
        run_agent("--libvirt-uri", libvirtd.uri)

It is always a session daemon, which keeps everything in its own directories. Root starts it
as `nobody`. Its URI names the socket, so a client needs no environment and spawns no daemon.
"""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from uuid import uuid4
from xml.sax.saxutils import escape

import pytest

from tests.support.waiting import suspended

_SEARCH_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/bin"
_START_SECONDS = 60
_QEMU_CONF = 'stdio_handler = "file"\nsecurity_driver = "none"\ncgroup_controllers = []\n'


def domain_xml(name, uuid, *, vcpus=1, memory_mb=32, extra="", devices=""):
    """A guest with no disk, which sits in its firmware. `extra` and `devices` are raw XML."""
    return f"""
        <domain type='qemu'>
          <name>{escape(name)}</name>
          <uuid>{uuid}</uuid>
          <memory unit='MiB'>{memory_mb}</memory>
          <vcpu>{vcpus}</vcpu>
          <os><type arch='x86_64' machine='pc'>hvm</type></os>
          {extra}
          <devices>
            <controller type='usb' model='none'/><memballoon model='none'/>{devices}
          </devices>
        </domain>"""


class Libvirtd:
    """Skips the test where libvirtd, QEMU or the binding is missing."""

    def __init__(self, libvirtd_conf="", qemu_conf="", environment=None):
        self._files = {"libvirtd.conf": libvirtd_conf, "qemu.conf": _QEMU_CONF + qemu_conf}
        self._environment = environment or {}

    def __enter__(self):
        self._libvirt = pytest.importorskip("libvirt", reason="needs moorage[libvirt]")
        self._libvirt.registerErrorHandler(lambda *_: None, None)
        self._program = shutil.which("libvirtd", path=_SEARCH_PATH)
        if not (self._program and shutil.which("qemu-system-x86_64", path=_SEARCH_PATH)):
            pytest.skip("needs libvirt-daemon, libvirt-daemon-driver-qemu and qemu-system-x86")
        # Not pytest's directory: a socket's path must be short, and `nobody` must reach it.
        self.directory = Path(tempfile.mkdtemp(prefix="virt", dir="/tmp"))
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._socket = self.directory / "run/libvirt/libvirt-sock"
        self.uri = f"qemu+unix:///session?socket={self._socket}"
        self._process = None
        (self.directory / "run").mkdir(mode=0o700)
        (self.directory / "config/libvirt").mkdir(parents=True)
        for name, text in self._files.items():
            (self.directory / "config/libvirt" / name).write_text(text)
        for path in (self.directory, *self.directory.rglob("*")):
            self.give(path)
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        for pid_file in (self.directory / "run/libvirt/qemu/run").glob("*.pid"):
            with contextlib.suppress(OSError, ValueError):
                pid = int(pid_file.read_text())
                if str(self.directory) in Path(f"/proc/{pid}/cmdline").read_text():
                    os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.directory, ignore_errors=True)

    def give(self, path):
        """Let the daemon and its guests use a file, such as a disk made in `directory`."""
        if self._user:
            os.chown(path, self._user.pw_uid, self._user.pw_gid)

    def start(self):
        """Return once it answers. Guests that were running are still there."""
        environment = self._environment | {
            "PATH": _SEARCH_PATH,
            "HOME": str(self.directory),
            "XDG_RUNTIME_DIR": str(self.directory / "run"),
            "XDG_CONFIG_HOME": str(self.directory / "config"),
            "XDG_CACHE_HOME": str(self.directory / "cache"),
            "DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={self.directory}/no-bus",
            "DBUS_SESSION_BUS_ADDRESS": f"unix:path={self.directory}/no-bus",
        }
        user = self._user
        drop = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}
        self._launch([self._program], env=environment, **drop)

    def _launch(self, command, **options):
        log_file = self.directory / "libvirtd.log"
        with log_file.open("ab") as log:
            self._process = subprocess.Popen(command, cwd="/", stdout=log, stderr=log, **options)
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(self._libvirt.libvirtError), self.connect():
                return
            time.sleep(0.05)
        raise RuntimeError(f"libvirtd did not start:\n{log_file.read_text()}")

    def stop(self):
        """End the daemon. Its guests keep running."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def frozen(self):
        """Meanwhile every call to it hangs."""
        return suspended(self._process)

    def connect(self):
        """A read-write connection, for a `with` block."""
        return contextlib.closing(self._libvirt.open(self.uri))

    def define_domain(self, name, uuid=None, **shape):
        """Return the UUID of a new shut-off domain. `shape` is as for `domain_xml`."""
        uuid = str(uuid or uuid4())
        with self.connect() as connection:
            connection.defineXML(domain_xml(name, uuid, **shape))
        return uuid

    def start_domain(self, name, uuid=None, **shape):
        uuid = self.define_domain(name, uuid, **shape)
        with self.connect() as connection:
            connection.lookupByUUIDString(uuid).create()
        return uuid

    def destroy_domain(self, uuid):
        """Power it off. It stays defined."""
        with self.connect() as connection:
            domain = connection.lookupByUUIDString(uuid)
            if domain.isActive():
                domain.destroy()

    def remove_domain(self, uuid):
        """Destroy and undefine it."""
        self.destroy_domain(uuid)
        with self.connect() as connection:
            connection.lookupByUUIDString(uuid).undefineFlags(
                self._libvirt.VIR_DOMAIN_UNDEFINE_NVRAM
            )
