"""What the guest machine boots from: Debian packages, unpacked into the user's cache directory.

apt runs with lists and a cache of its own, so this needs no root and changes nothing of the system.
"""

import fcntl
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage/guest-1"

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")


def _run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _has_igb(qemu):
    done = subprocess.run([*qemu, "-device", "igb,help"], capture_output=True, text=True)
    return "igb options" in done.stdout


class GuestFiles:
    """Fetches on first use. Skips the test on anything but Debian on x86-64."""

    def __init__(self):
        self._release = platform.freedesktop_os_release()
        if self._release["ID"] != "debian" or platform.machine() != "x86_64":
            pytest.skip("the guest machine is made of Debian's packages for x86-64")
        self.extras = CACHE / "extras"
        """Laid over this machine's root: the kernel's modules, busybox, kmod and udev."""
        self.busybox = self.extras / "usr/bin/busybox"
        self._backport = CACHE / "qemu"
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (CACHE / "complete").exists():
                self._fetch()
                (CACHE / "complete").touch()
        self.kernel = next(self.extras.glob("boot/vmlinuz-*"))
        self.qemu = self._qemu_command()
        self.has_igb = _has_igb(self.qemu)

    def boot_modules(self):
        """The modules that mount the root, in the order in which to load them."""
        lines = self._kmod("modprobe", "-a", "-D", "-d", CACHE / "modules", "-S", self._version(),
                           *_BOOT_MODULES)  # fmt: skip
        paths = (line.split()[1] for line in lines.splitlines() if line.startswith("insmod"))
        return [Path(path) for path in dict.fromkeys(paths)]

    def _version(self):
        return next(self.extras.glob("usr/lib/modules/*")).name

    def _kmod(self, tool, *arguments):
        return _run(tool, *arguments, executable=self.extras / "usr/bin/kmod")

    def _qemu_command(self):
        program = self._backport / "usr/bin/qemu-system-x86_64"
        if not program.exists():
            return ["qemu-system-x86_64"]
        libraries = self._backport / "usr/lib/x86_64-linux-gnu"
        command = ["env", f"LD_LIBRARY_PATH={libraries}", f"QEMU_MODULE_DIR={libraries}/qemu"]
        command.append(program)
        for directory in (self._backport / "usr/share", Path("/usr/share")):
            command += ["-L", directory / "qemu", "-L", directory / "seabios"]
        return command

    def _fetch(self):
        for name in ("apt", "extras", "qemu", "modules"):
            shutil.rmtree(CACHE / name, ignore_errors=True)
        (CACHE / "apt/lists/partial").mkdir(parents=True)
        (CACHE / "apt/archives/partial").mkdir(parents=True)
        (CACHE / "apt/sources.list").touch()
        self._apt("apt-get", "update")
        needs = self._apt("apt-cache", "depends", "linux-image-amd64").split()
        kernel = needs[needs.index("Depends:") + 1]
        self._apt("apt-get", "download", kernel, "busybox-static", "kmod", "udev")
        _unpack(CACHE / "apt", self.extras)
        (CACHE / "modules").mkdir()
        (CACHE / "modules/lib").symlink_to(self.extras / "usr/lib")
        self._kmod("depmod", "-b", CACHE / "modules", self._version())
        if not _has_igb(["qemu-system-x86_64"]):
            self._fetch_backport()
        shutil.rmtree(CACHE / "apt")

    def _fetch_backport(self):
        """QEMU emulates an SR-IOV NIC from 8.0 on."""
        suite = f"{self._release['VERSION_CODENAME']}-backports"
        source = f"deb [signed-by={_KEYRING}] http://deb.debian.org/debian {suite} main\n"
        (CACHE / "apt/sources.list").write_text(source)
        try:
            self._apt("apt-get", "update")
            self._apt("apt-get", "install", "--download-only", "--no-install-recommends", "-y",
                      "-t", suite, "qemu-system-x86")  # fmt: skip
        except RuntimeError as error:
            print(f"no QEMU from {suite}, so the guest machine will have no igb NIC: {error}")
        else:
            _unpack(CACHE / "apt/archives", self._backport)

    def _apt(self, program, *arguments):
        apt = CACHE / "apt"
        options = {
            "Dir::State::Lists": apt / "lists",
            "Dir::Cache": apt,
            "Dir::Cache::Archives": apt / "archives",
            "Debug::NoLocking": "true",
        }
        if Path("/etc/apt/sources.list").exists() and not (apt / "sources.list").stat().st_size:
            shutil.copy("/etc/apt/sources.list", apt / "sources.list")
        options["Dir::Etc::SourceList"] = apt / "sources.list"
        # The system's hooks would clean the system's cache.
        hooks = ("APT::Update::Post-Invoke", "APT::Update::Post-Invoke-Success")
        (apt / "apt.conf").write_text("".join(f"#clear {hook};\n" for hook in hooks))
        flags = [f"-o{name}={value}" for name, value in options.items()]
        environment = os.environ | {"LC_ALL": "C"}
        return _run(program, "-c", apt / "apt.conf", *flags, *arguments, cwd=apt, env=environment)


def _unpack(packages, directory):
    """With everything under usr/, or a real lib/ would hide the root's link of that name."""
    for name in ("bin", "sbin", "lib"):
        (directory / "usr" / name).mkdir(parents=True)
    for package in packages.glob("*.deb"):
        _run("dpkg-deb", "-x", package, directory)
    for name in ("bin", "sbin", "lib"):
        if (directory / name).is_dir():
            _run("cp", "-al", "--remove-destination", directory / name, directory / "usr")
            shutil.rmtree(directory / name)
