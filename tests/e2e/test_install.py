"""The package works where a user puts it: in a clean virtualenv, far from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
UV = shutil.which("uv") or shutil.which("uv", path=PROJECT / ".tools/bin")

pytestmark = pytest.mark.skipif(
    not (UV and (PROJECT / ".git").exists()), reason="needs uv and a git checkout"
)


def call(*command, cwd):
    ours = ("PYTHONPATH", "VIRTUAL_ENV", "GIT_DIR", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    env.setdefault("UV_SYSTEM_CERTS", "true")
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-zco", "--exclude-standard", cwd=PROJECT).split("\0"):
        if (PROJECT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, copy / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    call("git", "init", cwd=copy)
    call("git", "add", "--all", cwd=copy)
    call("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "All", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    directory = tmp_path_factory.mktemp("dist")
    call(UV, "build", "--python", sys.executable, "--out-dir", directory, cwd=repository)
    return directory


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_up_once_shows_this_machine(source, repository, dist, tmp_path):
    package = next(dist.glob("*.whl")) if source == "wheel" else f"git+{repository.as_uri()}"
    # The locked versions, so that another project's release cannot fail this test.
    locked = call(UV, "export", "--frozen", "--no-emit-project", "--no-hashes", cwd=repository)
    (tmp_path / "locked.txt").write_text(locked)
    call(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    call(UV, "pip", "install", "--python", "env", "-c", "locked.txt", package, cwd=tmp_path)

    shown = call(tmp_path / "env/bin/moorage", "up", "--once", "--state-dir", "state", cwd=tmp_path)
    assert "VCPU" in shown and "MEMORY_MB" in shown and "Preview:" in shown
    assert "guests are unknown on this host" in shown, "the libvirt binding is an extra"


def test_the_sdist_holds_no_outside_data(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = [Path(*Path(name).parts[1:]) for name in sdist.getnames()]
    assert Path("LICENSE") in names
    captures = (".gz", ".bz2", ".tgz", ".xz", ".umockdev")
    assert [n for n in names if n.parts[0] == "shared" or n.suffix in captures] == []
