"""A container with systemd as PID 1, on a throwaway overlay of this machine's root.

It has a network of its own, and nothing that it writes reaches the real filesystem.
"""

import contextlib
import signal
import subprocess
from pathlib import Path

from tests.support.waiting import until

_BOOT = """
set -e
mount -t tmpfs scratch "$1"
cd "$1"
mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
rm -rf root/etc/systemd/system root/etc/machine-id root/.dockerenv
mkdir root/etc/systemd/system
systemd-machine-id-setup --root=root
mount -t tmpfs run /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
export SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1
exec systemd-nspawn --quiet --directory=root --boot --private-network --register=no --keep-unit \
    --link-journal=no --console=pipe --bind="$2":/mnt -- --unit=basic.target
"""


class Container:
    def __init__(self, init):
        self._init = init

    def run(self, script):
        path = "PATH=/opt/moorage/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        command = ["nsenter", "--all", "--root", "--wd", "-t", self._init, "env", "-i", path]
        return subprocess.run([*command, "sh", "-ec", script], capture_output=True, text=True)

    def sh(self, script, check=True):
        done = self.run(script)
        assert not (check and done.returncode), done.stdout + done.stderr + self.journal()
        return done.stdout.strip()

    def journal(self):
        return self.sh("journalctl --no-pager -n 60 -u 'moorage*'", check=False)


@contextlib.contextmanager
def booted(directory):
    """`directory/shared` is /mnt inside."""
    (directory / "scratch").mkdir()
    command = ["unshare", "--mount", "sh", "-c", _BOOT, "sh"]
    command += [directory / "scratch", directory / "shared"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as nspawn:

        def init():
            assert nspawn.poll() is None, "systemd-nspawn did not start"
            children = Path(f"/proc/{nspawn.pid}/task/{nspawn.pid}/children").read_text().split()
            with contextlib.suppress(OSError):
                return [p for p in children if Path(f"/proc/{p}/comm").read_text() == "systemd\n"]

        try:
            container = Container(until(init, "systemd to start")[0])
            state = "systemctl is-system-running"
            until(lambda: container.sh(state, check=False) in ("running", "degraded"), "the boot")
            yield container
        finally:
            nspawn.send_signal(signal.SIGTERM)
            nspawn.wait(120)
