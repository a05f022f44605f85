"""Each release's own agent and command line work with this reconciler."""

import json
import subprocess
import uuid

import pytest

from tests.support.released import RELEASES, python_of
from tests.support.server import Server, run
from tests.support.sysfs import PCI, FakeHost

GPU = "0000:08:00.0"
NODE = """<node><domain type='test'>
    <name>by-hand</name><memory unit='MiB'>64</memory><os><type>hvm</type></os>
    <uuid>6695eb01-f6a4-8304-79aa-97f2502e193f</uuid>
    <devices><hostdev mode='subsystem' type='pci'>
        <source><address domain='0' bus='8' slot='0' function='0'/></source>
    </hostdev></devices>
</domain></node>"""


@pytest.fixture(params=RELEASES.values())
def released(request, tmp_path):
    """Runs one of the release's modules."""
    python = python_of(request.param, tmp_path / "release")

    def module(name, *arguments, env):
        done = subprocess.run(
            [*python, "-m", name, *map(str, arguments)],
            env=env | {"XDG_STATE_HOME": str(tmp_path / "home")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return module


def test_a_fleet_is_upgraded_one_program_at_a_time(released, tmp_path):
    host = FakeHost(tmp_path / "host").node(0, range(8), threads=2)
    host.gpu(GPU, node=0)
    host.nic("0000:41:00.0", vfs=2, node=0)
    host.remove(f"{PCI}/{GPU}/iommu_group")
    (tmp_path / "node.xml").write_text(NODE)
    (tmp_path / "agent.toml").write_text('[cpu]\ndedicated = "4-7"\n[launch]\nenabled = true')
    report = ["run", "--once", "--name", "h", "--root", host, "--state-dir", tmp_path / "agent"]
    report += ["--libvirt-uri", f"test://{tmp_path}/node.xml", "--config", tmp_path / "agent.toml"]
    with Server(tmp_path / "server") as server:
        env = server.env

        def moorage(*arguments):
            printed = released("moorage_reconciler", *arguments, "--json", env=env)
            return json.loads(printed)

        released("moorage_agent", *report, env=env)
        size = ["--vcpus", 1, "--ram-mb", 64, "--spec", "resources:PGPU=1"]
        moorage("flavor", "create", "gpu", *size)
        assert moorage("capacity", "--flavor", "gpu")["fits"] == 0
        assert [each["action"] for each in moorage("heal", "--apply")["findings"]] == ["adopt"]
        providers = server.http.get("/resource_providers").json()["resource_providers"]

        assert run("moorage-agent", *report, env=env).returncode == 0
        assert server.http.get("/resource_providers").json()["resource_providers"] == providers
        assert moorage("heal")["findings"] == []
        assert "IOMMU" in json.dumps(moorage("explain", "--flavor", "gpu"))
        quota = "/v1/projects/p/compute/quota"
        server.http.put(quota, json={"resources": {"PGPU": 2}})
        assert moorage("quota", "set", "--project", "p", "--vcpus", 4)["limits"]["vcpus"] == 4
        assert server.http.get(quota).json()["resources"]["PGPU"]["limit"] == 2
        for command in (["hosts"], ["tree"], ["history"], ["instance", "list"]):
            assert moorage(*command)


def test_a_host_without_libvirt_frees_what_is_released(released, tmp_path):
    host = FakeHost(tmp_path / "host").node(0, range(2))
    host.gpu(GPU, node=0)
    report = ["run", "--once", "--name", "h", "--root", host, "--state-dir", tmp_path / "agent"]

    def claim_and_release():
        (found,) = server.http.get("/allocation_candidates?resources=PGPU:1").json()[
            "allocation_requests"
        ]
        path, owner = f"/allocations/{uuid.uuid4()}", {"project_id": "p", "user_id": "u"}
        body = found | owner | {"consumer_generation": None, "consumer_type": "INSTANCE"}
        server.http.put(path, json=body).raise_for_status()
        server.http.delete(path).raise_for_status()

    with Server(tmp_path / "server") as server:
        released("moorage_agent", *report, "--no-libvirt", env=server.env)
        claim_and_release()
        claim_and_release()
        server.stop()
        server.start()
        claim_and_release()  # That stays taken until the host reports.
        assert run("moorage-agent", *report, env=server.env).returncode == 0
        claim_and_release()
        claim_and_release()
