"""`moorage-agent doctor`, with a real libvirtd and a real reconciler."""

import json
import os

import pytest

from moorage_agent import doctor
from moorage_agent.settings import load_settings
from tests.support.doctor import problems
from tests.support.libvirtd import Libvirtd
from tests.support.server import Server, run
from tests.support.sysfs import PCI
from tests.support.waiting import free_port

GPU = "0000:1a:00.0"


@pytest.fixture(scope="module")
def libvirtd():
    with Libvirtd() as running:
        yield running


@pytest.fixture(scope="module")
def reconciler(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("reconciler"), auth="token") as running:
        yield running


def builder_config(directory, uri, address="127.0.0.1"):
    (config := directory / "agent.toml").write_text(
        f'[storage]\npath = "{directory}"\n[launch]\nenabled = true\nvirt_type = "qemu"\n'
        f'[migration]\nuri = "{uri}"\naddress = "{address}"'
    )
    return config


def check(host, config, uri, url, state_dir):
    def load():
        return load_settings(host.root, uri, False, "hv1", config)

    return problems(doctor.check_host(load, config, url, state_dir))


def test_a_host_is_followed_from_its_join_token_to_its_revocation(
    host, libvirtd, reconciler, tmp_path, monkeypatch
):
    config, state = builder_config(tmp_path, libvirtd.uri), tmp_path / "state"
    where = ["--root", host, "--config", config, "--state-dir", state, "--name", "hv1"]
    where += ["--libvirt-uri", libvirtd.uri, "--url", reconciler.url]

    def found():
        return check(host, config, libvirtd.uri, reconciler.url, state)

    assert "no join token" in found()["credential", "failed"]
    monkeypatch.setenv(
        "MOORAGE_TOKEN", reconciler.http.post("/v1/join-tokens", json={}).json()["token"]
    )
    before = sorted(tmp_path.iterdir())
    assert list(found()) == [(each, "warning") for each in ("scan", "state", "credential")]
    assert sorted(tmp_path.iterdir()) == before
    assert reconciler.http.get("/v1/hosts").json()["hosts"] == []

    assert run("moorage-agent", "run", "--once", *where).returncode == 0
    done = run("moorage-agent", "doctor", "--json", *where)
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"]) == (3, "warning")
    # libvirt sees the real machine, and the agent a made-up one.
    assert all(e["status"] == "ok" or "sysfs disagree" in e["detail"] for e in report["checks"])
    assert {"libvirt", "IOMMU", "building", "migration"} <= {e["name"] for e in report["checks"]}

    reconciler.http.post("/v1/hosts/hv1/retire", json={"apply": True}).raise_for_status()
    assert "moorage token join --host" in found()["credential", "failed"]
    (state / "agent.json").write_text("{")
    assert "is corrupt" in found()["state", "failed"]


def test_each_fault_of_the_machine_comes_with_its_fix(host, libvirtd, tmp_path):
    host.device(GPU, "10de:20b0", "0302")
    host.remove(f"{PCI}/{GPU}/iommu_group")
    (tmp_path / "moorage").touch()
    nowhere, url = f"qemu+unix:///session?socket={tmp_path}/none", f"http://127.0.0.1:{free_port()}"
    config = builder_config(tmp_path, nowhere, address="192.0.2.1")
    found = check(host, config, libvirtd.uri, url, config)
    assert GPU in found["IOMMU", "failed"] and "intel_iommu=on" in found["IOMMU", "failed"]
    assert "set launch.directory" in found["building", "failed"]
    assert "is not a directory" in found["state", "failed"]
    assert "on the control node" in found["reconciler", "failed"]
    (tmp_path / "moorage").unlink()
    found = check(host, config, libvirtd.uri, url, config)
    assert "migration.uri" in found["migration", "warning"]
    assert "does not have" in found["migration", "failed"]
    assert "start libvirt" in check(host, config, nowhere, url, config)["libvirt", "failed"]


@pytest.mark.parametrize(
    ("shown", "name", "fix"),
    [
        ("ActiveState=failed", "service", "journalctl -u moorage-agent"),
        ("LoadState=not-found", "service", "moorage install agent"),
        ("User=nobody", "building", "moorage install agent --launch"),
        ("ReadWritePaths=-/var/lib/libvirt/images", "building", "add ReadWritePaths="),
    ],
)
def test_the_service_is_checked_as_systemd_runs_it(
    host, libvirtd, tmp_path, monkeypatch, shown, name, fix
):
    config = builder_config(tmp_path, libvirtd.uri)
    well = f"LoadState=loaded ActiveState=active UnitFileState=enabled ReadWritePaths={tmp_path}"
    (tmp_path / "systemctl").write_text(f"#!/bin/sh\nprintf '%s\\n' {well} User=root {shown}")
    (tmp_path / "systemctl").chmod(0o755)
    url = f"http://127.0.0.1:{free_port()}"
    (tmp_path / "agent.env").write_text(f'#MOORAGE_CA_FILE=x\r\n MOORAGE_URL = "{url}" \r\n')
    path = f"{tmp_path}:{os.environ['PATH']}"
    monkeypatch.setenv("PATH", path)
    monkeypatch.setenv("MOORAGE_URL", "the shell's")
    monkeypatch.setenv("MOORAGE_TOKEN", "the shell's")
    monkeypatch.setattr(doctor, "SERVICE_CONFIG", config)
    doctor.use_service_environment()
    assert {k: v for k, v in os.environ.items() if "MOORAGE_" in k} == {"MOORAGE_URL": url}
    found = check(host, config, libvirtd.uri, None, tmp_path / "state")
    assert [each for each, status in found if status == "failed"] == [name, "reconciler"]
    assert fix in found[name, "failed"]
