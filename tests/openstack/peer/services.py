"""Starting and stopping real OpenStack services on loopback."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx

from tests.openstack.peer import configs
from tests.support.unpacked import unpacked, unpacked_environment
from tests.support.waiting import until

HERE = Path(__file__).parent
HOSTS = ("h1", "h2", "h3")
START_SECONDS = 900
SHARE = "127.0.0.1:/volumes"
"""What Cinder calls the share whose files lie in `Services.share`."""
_URLS = ("keystone", "nova", "neutron", "glance", "cinder", "placement", "spare", "stub", "iscsi")


def install():
    """The virtualenv of the pinned services, made once under the user's cache directory."""
    requirements = HERE / "requirements.txt"
    digest = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moorage")
    cache.mkdir(parents=True, exist_ok=True)
    venv = cache / f"openstack-{digest}"
    with (cache / "openstack.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "complete").exists():
            uv = shutil.which("uv")
            assert uv, "this suite installs OpenStack with uv; run it with scripts/test openstack"
            subprocess.run([uv, "venv", "-q", "--clear", "-p", sys.executable, venv], check=True)
            pip = [uv, "pip", "install", "-q", "-p", venv / "bin/python", "-r", requirements]
            subprocess.run([*pip, "--compile-bytecode"], check=True)
            (venv / "complete").touch()
    return venv


class Services:
    """Use as a context manager. The catalog names `placement_url` and `nova_url`, whoever listens.

    A second one on the same directory finds the services of the first.
    """

    def __init__(self, directory):
        self.directory = Path(directory)
        self.venv = install()
        self._held = contextlib.ExitStack()
        urls = self.directory / "urls.json"
        if not urls.exists():
            urls.write_text(json.dumps({f"{name}_url": self._held_url() for name in _URLS}))
        vars(self).update(json.loads(urls.read_text()))
        self.share = self.directory / "share"
        self.placement_conf = self.directory / "placement.conf"
        self._processes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self._processes):
            self.stop(name)
        self._held.close()

    def _held_url(self):
        """Its service may start minutes later. Until then nothing else is given the port."""
        held = self._held.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{held.getsockname()[1]}"

    def start_keystone(self):
        conf = self.directory / "keystone.conf"
        conf.write_text(configs.keystone_conf(self.directory))
        manage = ["keystone-manage", "--config-file", conf]
        owner = ["--keystone-user", os.getuid(), "--keystone-group", os.getgid()]
        self._check(*manage, "db_sync")
        self._check(*manage, "fernet_setup", *owner)
        self._check(
            *manage,
            "bootstrap",
            f"--bootstrap-password={configs.PASSWORD}",
            "--bootstrap-region-id=RegionOne",
            f"--bootstrap-public-url={self.keystone_url}/v3",
            f"--bootstrap-internal-url={self.keystone_url}/v3",
        )
        self.placement_conf.write_text(configs.placement_conf(self.directory, self.keystone_url))
        env = {"OS_KEYSTONE_CONFIG_DIR": str(self.directory)}
        self._gunicorn("keystone", "keystone.wsgi.api:application", self.keystone_url, env)

    def start_placement(self, url=None):
        env = {"OS_PLACEMENT_CONFIG_DIR": str(self.directory)}
        self._gunicorn(
            "placement", "placement.wsgi.api:application", url or self.placement_url, env
        )

    def start_nova(self):
        conf = configs.nova_conf(self.directory, self.keystone_url, self.stub_url)
        (self.directory / "nova.conf").write_text(conf)
        shutil.copy(self.venv / "etc/nova/api-paste.ini", self.directory)
        cell0 = f"--database_connection=sqlite:///{self.directory}/cell0.db?timeout=60"
        for step in ("api_db sync", f"cell_v2 map_cell0 {cell0}", "cell_v2 create_cell", "db sync"):
            done = self.nova_manage(*step.split())
            assert done.returncode == 0, done.stdout + done.stderr
        ports = [httpx.URL(url).port for url in (self.nova_url, self.stub_url)]
        command = ["python", HERE / "nova_process.py", *ports, *HOSTS]
        self._serve("nova", command, self.nova_url, {"OS_NOVA_CONFIG_DIR": str(self.directory)})

    def start_neutron(self, hosts=HOSTS, events=False):
        """The hosts must be in Placement by now, since the agents' providers go below theirs."""
        conf = self.directory / "neutron.conf"
        conf.write_text(configs.neutron_conf(self.directory, self.keystone_url, events))
        shutil.copy(self.venv / "etc/neutron/api-paste.ini", self.directory / "neutron-paste.ini")
        command = ["python", HERE / "neutron_process.py", httpx.URL(self.neutron_url).port, *hosts]
        env = {"OS_NEUTRON_CONFIG_FILES": str(conf), "TMPDIR": str(self.directory)}
        self._serve("neutron", command, self.neutron_url, env)

    def start_glance(self):
        conf = self.directory / "glance-api.conf"
        if not conf.exists():
            conf.write_text(configs.glance_conf(self.directory, self.keystone_url))
            shutil.copy(self.venv / "etc/glance/glance-api-paste.ini", self.directory)
            self._check("glance-manage", "--config-file", conf, "db_sync")
        env = {"OS_GLANCE_CONFIG_DIR": str(self.directory)}
        self._gunicorn("glance", "glance.wsgi.api:application", self.glance_url, env)

    def start_cinder(self):
        """With the back ends `nfs`, `iscsi` and `fc`."""
        conf, port = self.directory / "cinder.conf", httpx.URL(self.iscsi_url).port
        conf.write_text(configs.cinder_conf(self.directory, self.keystone_url, self.share, port))
        shutil.copy(self.venv / "etc/cinder/api-paste.ini", self.directory / "cinder-paste.ini")
        shutil.copy(self.venv / "etc/cinder/resource_filters.json", self.directory)
        for directory in (self.share, self.directory / "luns"):
            directory.mkdir(exist_ok=True)
        self._check("cinder-manage", "--config-file", conf, "db", "sync")
        target = unpacked("usr/sbin/tgtd")
        env = unpacked_environment() | {"TGT_IPC_SOCKET": str(self.directory / "tgtd")}
        env["PATH"] = f"{target.parent}:{env['PATH']}"
        if "tgtd" not in self._processes:
            self._spawn("tgtd", [target, "-f", "--iscsi", f"portal=127.0.0.1:{port}"], env)
        command = ["python", HERE / "cinder_process.py", httpx.URL(self.cinder_url).port, conf]
        self._serve("cinder", command, self.cinder_url, env)

    def nova_manage(self, *arguments):
        return self._run("nova-manage", "--config-file", self.directory / "nova.conf", *arguments)

    def in_cell(self, statement, *values):
        """Change Nova's records behind its back."""
        database = sqlite3.connect(self.directory / "cell1.db", timeout=60)
        with contextlib.closing(database), database:
            assert database.execute(statement, values).rowcount == 1

    @contextlib.contextmanager
    def cell_down(self):
        database, away = self.directory / "cell1.db", self.directory / "cell1.away"
        database.rename(away)
        try:
            yield
        finally:
            away.replace(database)

    def stop(self, name):
        process = self._processes.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _command(self, program, *arguments):
        return [*map(str, (self.venv / "bin" / program, *arguments))]

    def _run(self, *command):
        return subprocess.run(
            self._command(*command), capture_output=True, text=True, timeout=START_SECONDS
        )

    def _check(self, *command):
        done = self._run(*command)
        assert done.returncode == 0, done.stdout + done.stderr

    def _gunicorn(self, name, application, url, env):
        # OpenStack's applications read the command line, so the options go around it.
        options = f"--bind {url.removeprefix('http://')} --timeout 600 --no-control-socket"
        script = (
            "import sys; from gunicorn.app.wsgiapp import WSGIApplication; "
            f"sys.argv[1:] = [{application!r}]; server = WSGIApplication(); "
            "del sys.argv[1:]; server.run()"
        )
        self._serve(name, ["python", "-c", script], url, env | {"GUNICORN_CMD_ARGS": options})

    def _spawn(self, name, command, env):
        with (self.directory / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
            )

    def _serve(self, name, command, url, env):
        self._spawn(name, self._command(*command), env)
        process, log = self._processes[name], self.directory / f"{name}.log"

        def answers():
            assert process.poll() is None, log.read_text()[-5000:]
            try:
                return httpx.get(url, timeout=60, trust_env=False, verify=False).status_code < 500
            except httpx.TransportError:
                return False

        until(answers, f"{name} to start", START_SECONDS)
