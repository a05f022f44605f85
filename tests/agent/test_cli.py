import gzip
import json
import time

import pytest

from moorage_agent.identity import hold_host_id
from moorage_common.errors import MoorageError
from tests.agent.harness import agent, scan
from tests.support.captures import unpack
from tests.support.sysfs import PCI


def once(host, server, tmp_path):
    state = tmp_path / "state"
    return agent("run", "--once", "--url", server.url, "--state-dir", state, "--root", host)


def test_discover_prints_providers(host):
    host.nic("0000:41:00.0", vfs=2, node=1)
    found = json.loads(agent("discover", "--root", host, "--name", "hv1", "--json").stdout)
    units = {"min_unit": 1, "max_unit": 2**31 - 1, "step_size": 1, "allocation_ratio": 1.0}
    assert (found["providers"][0]["name"], found["providers"][0]["parent"]) == ("hv1", None)
    assert found["providers"][-1] == {
        "name": "hv1-pf-0000:41:00.0",
        "parent": "hv1-numa1",
        "inventories": {"SRIOV_NET_VF": {"total": 2, "reserved": 0, **units}},
        "traits": ["HW_NIC_SRIOV"],
    }
    assert found["tree"]["layout"] == "numa"
    assert "└── hv1-pf-0000:41:00.0" in agent("discover", "--root", host, "--name", "hv1").stdout


def test_bad_options_get_a_plain_error(host, tmp_path):
    for options, status, said in (
        (["--root", tmp_path / "absent"], 1, "is not a directory"),
        (["--root", tmp_path], 1, "neither sys/ nor proc/"),
        (["--root", host, "--name", ""], 1, "--name: expected"),
        (["--no-libvirt", "--libvirt-uri", "test:///default"], 2, "not allowed with"),
    ):
        done = agent("discover", *options)
        assert (done.returncode, said in done.stderr) == (status, True), done.stderr


def test_a_snapshot_gives_the_same_tree_without_serials_or_macs(host, tmp_path):
    host.nic("0000:41:00.0", vfs=2, node=1, group=3)
    host.write(f"{PCI}/0000:41:00.0/net/enx3cecef0a1b2c/address", "3c:ec:ef:0a:1b:2c")
    host.write("moorage/ethtool/0000:41:00.0", "rx-gro")
    host.disk("sda", serial="SECRET1")
    host.write("proc/cpuinfo", "processor\t: 0\nflags\t: fpu lm serialize avx\nSerial\t: SECRET2")
    file = tmp_path / "report.tar.gz"
    assert agent("snapshot", file, "--root", host).returncode == 0
    content = gzip.decompress(file.read_bytes())
    assert not [secret for secret in (b"SECRET", b"3cecef", b"3c:ec") if secret in content]
    assert scan(unpack(file, tmp_path / "unpacked")).tree == scan(host).tree


def test_a_snapshot_of_this_machine_gives_its_cpus_and_memory(tmp_path):
    assert agent("snapshot", tmp_path / "here.tar.gz").returncode == 0
    root = unpack(tmp_path / "here.tar.gz", tmp_path / "here")
    live, captured = (
        json.loads(agent("discover", "--no-libvirt", "--json", "--root", where).stdout)["hardware"]
        for where in ("/", root)
    )
    assert live == captured


def test_run_once_asks_for_a_ticket_then_sends_digests_then_what_is_needed(host, server, tmp_path):
    server.problems = ("the reshape is blocked",)
    done = once(host, server, tmp_path)
    assert (done.returncode, done.stdout, "the reshape is blocked" in done.stderr) == (0, "", True)
    ticket, digests, full = server.requests
    assert (ticket.report, digests.report.tree, digests.report.domains) == (None, None, None)
    assert (full.report.ticket, full.report.scan) == ("ticket-1", digests.report.scan)
    assert full.report.tree == scan(host).tree

    assert once(host, server, tmp_path).returncode == 0
    assert len(server.requests) == 5
    assert server.requests[-1].host_id == ticket.host_id
    assert server.requests[-1].run_id != ticket.run_id


def test_run_once_shows_a_refusal_and_does_not_insist(host, server, tmp_path):
    server.refusals = [(409, {}, "the name hv1 belongs to another host")]
    done = once(host, server, tmp_path)
    assert (done.returncode, len(server.requests)) == (1, 1)
    assert "the name hv1 belongs to another host" in done.stderr


def test_run_once_waits_as_long_as_it_is_told(host, server, tmp_path):
    server.refusals = [(503, {"Retry-After": 2}, "busy")]
    started = time.monotonic()
    assert once(host, server, tmp_path).returncode == 0
    assert time.monotonic() - started >= 2


def test_run_once_gives_up_on_a_reconciler_that_is_away(host, server, tmp_path):
    server.stop()
    done = once(host, server, tmp_path)
    assert done.returncode == 1
    assert f"no answer from the reconciler at {server.url}" in done.stderr


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"", "corrupt"), (b'{"format":1,"hostId":"\xff"}', "corrupt"), (b'{"format":2}', "newer")],
)
def test_a_bad_state_file_is_never_replaced(tmp_path, content, said):
    (tmp_path / "agent.json").write_bytes(content)
    with pytest.raises(MoorageError, match=said), hold_host_id(tmp_path):
        pass
    assert (tmp_path / "agent.json").read_bytes() == content


def test_two_agents_cannot_share_a_state_directory(host, server, tmp_path):
    with hold_host_id(tmp_path / "state"):
        assert "another agent is already running" in once(host, server, tmp_path).stderr
