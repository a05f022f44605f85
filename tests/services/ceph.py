"""A real Ceph on loopback: one monitor, and one OSD that keeps its data in memory."""

import contextlib
import subprocess
from uuid import uuid4

from tests.support.unpacked import unpacked, unpacked_environment
from tests.support.waiting import free_port

POOL, USER = "volumes", "cinder"


class Ceph:
    def __init__(self, directory):
        self.directory, self.port, self.fsid = directory, free_port(), str(uuid4())
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        here, keyring = self.directory, self.directory / "keyring"
        (here / "ceph.conf").write_text(f"""\
[global]
fsid = {self.fsid}
mon_host = v1:127.0.0.1:{self.port}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
keyring = {keyring}
run_dir = {here}
crash_dir = {here}
admin_socket =
log_file = {here}/$name.log
mon_cluster_log_file = {here}/cluster.log
mon_data = {here}/mon
mon_data_avail_crit = 0
osd_data = {here}/osd
osd_objectstore = memstore
osd_pool_default_size = 1
osd_crush_chooseleaf_type = 0
""")
        keyring.touch()
        everything = ["--cap", "mon", "allow *", "--cap", "osd", "allow *"]
        for name in ("mon.", "client.admin", "osd.0", f"client.{USER}"):
            self._run("ceph-authtool", keyring, "--gen-key", "-n", name, *everything)
        self.key = self._run("ceph-authtool", keyring, "-p", "-n", f"client.{USER}").strip()
        monitor = ["--addv", "a", f"[v1:127.0.0.1:{self.port}]", "--fsid", self.fsid]
        self._run("monmaptool", "--create", *monitor, here / "monmap")
        self._run("ceph-mon", "--mkfs", "-i", "a", "--monmap", here / "monmap")
        self._serve("ceph-mon", "-i", "a", "--public-addr", f"v1:127.0.0.1:{self.port}")
        self._run("ceph", "osd", "create", osd := uuid4())
        (here / "osd").mkdir()
        self._run("ceph-osd", "--mkfs", "-i", 0, "--osd-uuid", osd)
        self._serve("ceph-osd", "-i", 0)
        self._run("ceph", "osd", "pool", "create", POOL, 1)

    def rbd(self, *arguments):
        self._run("rbd", "--no-progress", "--pool", POOL, *arguments)

    def _command(self, program, *arguments):
        conf = {"CEPH_CONF": str(self.directory / "ceph.conf")}
        command = [unpacked(f"usr/bin/{program}"), *map(str, arguments)]
        return {"args": command, "env": unpacked_environment() | conf}

    def _run(self, *command):
        done = subprocess.run(
            **self._command(*command), capture_output=True, text=True, timeout=240
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _serve(self, *command):
        process = self._stack.enter_context(subprocess.Popen(**self._command(*command, "-f")))
        self._stack.callback(process.kill)
