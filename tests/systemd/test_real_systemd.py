"""The deployment page, followed under a real systemd with all of the hardening on."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.images import GREETING, boot_image
from tests.support.waiting import until
from tests.systemd.deployed import deployed, reports

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(os.geteuid() != 0, reason="a container needs root"),
]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("container")
    shared = directory / "shared"
    shared.mkdir()
    venv = ["uv", "venv", "-q", "--relocatable", "--python", "/usr/bin/python3", shared / "moorage"]
    subprocess.run(venv, check=True)
    install = ["uv", "pip", "install", "-q", "--python", shared / "moorage", f"{ROOT}[libvirt]"]
    subprocess.run([*install, "--reinstall-package=moorage", "--compile-bytecode"], check=True)
    (shared / "hello.raw").write_bytes(boot_image())
    with deployed(directory) as container:
        yield container


def show(machine, unit, name):
    return machine.sh(f"systemctl show --value -p {name} {unit}")


@pytest.mark.parametrize("unit", ["moorage", "moorage-agent"])
def test_a_service_is_confined_logs_json_reloads_and_is_restarted(machine, unit):
    pid = show(machine, unit, "MainPID")
    status = machine.sh(f"cat /proc/{pid}/status")
    assert "Seccomp:\t2" in status and "NoNewPrivs:\t1" in status and "Uid:\t0\t" not in status
    assert " / / ro" in machine.sh(f"cat /proc/{pid}/mountinfo")

    machine.sh(f"systemctl reload {unit}")
    log = f"journalctl -o cat _PID={pid}"
    until(lambda: "reloaded the configuration" in machine.sh(log), "the reload")
    assert all("event" in json.loads(line) for line in machine.sh(log).splitlines())
    assert "mrg_" not in machine.sh("journalctl -o cat")

    machine.sh(f"rm -f /etc/moorage/join.token; kill -KILL {pid}")
    until(lambda: show(machine, unit, "MainPID") not in ("0", pid), "a new process")
    until(lambda: show(machine, unit, "ActiveState") == "active", "it to be ready")
    reports(machine)


def test_the_watchdog_restarts_a_stuck_reconciler_and_spares_a_quiet_one(machine):
    machine.sh("""
        mkdir -p /etc/systemd/system/moorage.service.d
        printf '[Service]\\nWatchdogSec=6\\n' > /etc/systemd/system/moorage.service.d/test.conf
        systemctl daemon-reload; systemctl restart moorage
    """)
    pid = show(machine, "moorage", "MainPID")
    machine.sh("sleep 13")
    assert show(machine, "moorage", "MainPID") == pid
    machine.sh(f"kill -STOP {pid}")
    until(lambda: show(machine, "moorage", "MainPID") not in ("0", pid), "the watchdog", 200)
    until(lambda: show(machine, "moorage", "ActiveState") == "active", "it to be ready")


def test_the_heal_service_fails_only_while_evidence_is_incomplete(machine):
    def heal():
        machine.sh("systemctl reset-failed; systemctl restart moorage-agent; sleep 2")
        machine.sh("systemctl start moorage-heal", check=False)
        return show(machine, "moorage-heal", "Result"), show(
            machine, "moorage-heal", "ExecMainStatus"
        )

    until(lambda: heal() == ("success", "0"), "a clean run", 120)
    machine.sh("systemctl stop libvirtd")
    try:
        until(lambda: heal() == ("exit-code", "4"), "an incomplete run", 120)
    finally:
        machine.sh("systemctl start libvirtd")
    until(lambda: heal() == ("success", "0"), "a clean run", 120)


@pytest.mark.parametrize("user", ["", "runuser -u moorage-agent --"], ids=["root", "agent"])
def test_the_running_agent_follows_a_rotation(machine, user):
    pid, secret = show(machine, "moorage-agent", "MainPID"), "/var/lib/moorage-agent/credential"
    before = machine.sh(f"cat {secret}")
    machine.sh(f"""
        {user} moorage-agent rotate --state-dir /var/lib/moorage-agent \
            --url https://127.0.0.1:8778 --ca-file /etc/moorage/ca.pem
        systemctl restart moorage
        systemctl reload moorage-agent
    """)
    reports(machine)
    assert show(machine, "moorage-agent", "MainPID") == pid
    assert "not valid" in machine.sh(f"MOORAGE_TOKEN={before} moorage hosts 2>&1", check=False)


def test_the_doctor_checks_both_services_as_they_are_installed(machine):
    def found():
        checks = json.loads(machine.sh("moorage doctor --json", check=False))["checks"]
        return {(each["role"], each["name"]): each for each in checks}

    reports(machine)
    checks = found()
    assert [each for each in checks.values() if each["status"] == "failed"] == []
    well = [("reconciler", each) for each in ("service", "TLS", "database", "certificate", "hosts")]
    well += [("host", each) for each in ("service", "libvirt", "state", "credential")]
    assert [checks[each] for each in well if checks[each]["status"] != "ok"] == []
    assert "as admin" not in checks["host", "credential"]["detail"]

    machine.sh("""
        cp /etc/moorage/agent.toml /root/agent.toml
        printf '[launch]\\nenabled = true\\n' >> /etc/moorage/agent.toml
        systemctl stop moorage
    """)
    try:
        checks = found()
    finally:
        machine.sh("cp /root/agent.toml /etc/moorage/agent.toml; systemctl start moorage")
    assert "install agent --launch" in checks["host", "building"]["fix"]
    assert "enable --now moorage;" in checks["reconciler", "service"]["fix"]
    assert checks["host", "reconciler"]["status"] == "failed"
    assert machine.sh("find /var/lib/moorage/ /var/lib/moorage-agent/ -user root") == ""
    reports(machine)


def test_the_drop_in_lets_the_agent_build_and_delete_a_guest(machine):
    checksum = hashlib.sha256(boot_image()).hexdigest()
    machine.sh(f"""
        install -m 644 /mnt/hello.raw /srv/hello.raw
        moorage install agent --launch
        printf '[launch]\\nenabled = true\\nvirt_type = "qemu"\\n' >> /etc/moorage/agent.toml
        systemctl restart moorage-agent
        moorage flavor create tiny --vcpus 1 --ram 32 --disk 1
        moorage image create hello file:///srv/hello.raw --format raw --sha256 {checksum}
    """)
    log = "journalctl -o cat -u moorage-agent"
    until(lambda: "taking build orders" in machine.sh(log), "the agent to take build orders", 120)
    assert "it can build" in machine.sh("moorage doctor host", check=False)
    machine.sh("moorage instance create web --project shop --flavor tiny --image hello --wait")
    guests = "/var/lib/libvirt/images/moorage/guests"
    until(lambda: GREETING in machine.sh(f"cat {guests}/*/console.log"), "the guest to boot", 120)
    assert "Seccomp:\t2" in machine.sh(
        f"cat /proc/{show(machine, 'moorage-agent', 'MainPID')}/status"
    )
    machine.sh("moorage instance delete web --project shop --wait")
    assert machine.sh(f"ls -A {guests}") == ""
