import re
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from moorage_agent.config import AgentConfig
from moorage_common.config import load_config
from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.app.front.address import Address
from moorage_reconciler.app.front.front import Front
from moorage_reconciler.app.parts import working
from moorage_reconciler.openstack.heal.periodic import run_metrics
from tests.support.ledgers import reconciler
from tests.support.server import BIN, run

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "systemd/alerts.yml"


def tool(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed; scripts/test installs it")
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for role in ("reconciler", "agent"):
        assert run("moorage", "install", role, "--root", root).returncode == 0
    return root


def test_installing_again_replaces_units_and_keeps_configuration(tmp_path):
    run("moorage", "install", "agent", "--root", tmp_path)
    unit = tmp_path / "etc/systemd/system/moorage-agent.service"
    config = tmp_path / "etc/moorage/agent.toml"
    unit.write_text("old")
    config.write_text('layout = "flat"')
    run("moorage", "install", "agent", "--launch", "--root", tmp_path)
    assert f"ExecStart={BIN}/moorage-agent run" in unit.read_text()
    assert config.read_text() == 'layout = "flat"'
    verified = tool("systemd-analyze", "verify", unit)
    assert (verified.returncode, verified.stderr) == (0, "")


def test_systemd_finds_nothing_wrong_with_the_units(installed):
    verified = tool("systemd-analyze", "verify", *(installed / "etc/systemd/system").iterdir())
    assert (verified.returncode, verified.stdout, verified.stderr) == (0, "", "")


@pytest.mark.parametrize("name", ["moorage", "moorage-agent", "moorage-heal"])
def test_exposure_is_at_most_three(installed, name):
    unit = installed / f"etc/systemd/system/{name}.service"
    report = tool("systemd-analyze", "security", "--offline=true", unit).stdout
    assert float(re.search(r"exposure level for .*: (\d+\.\d)", report)[1]) <= 3.0


@pytest.mark.parametrize(("name", "kind"), [("agent", AgentConfig), ("reconciler", ServerConfig)])
def test_an_example_is_the_defaults_and_is_valid_uncommented(tmp_path, name, kind):
    example = ROOT / f"systemd/{name}.toml"
    assert load_config(example, kind) == kind()
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^#(?=\S)", "", example.read_text()))
    assert load_config(tmp_path / "all.toml", kind) != kind()


def test_promtool_accepts_the_alerts():
    checked = tool("promtool", "check", "rules", ALERTS)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    ("alert", "values", "minute", "fires"),
    [
        ("MoorageHealStalled", "_x120 0x4 7500+60x60", 123, False),  # A standby has taken over.
        ("MoorageHealStalled", "0+60x60 3600x120", 125, True),
        ("MoorageCloudHealFailing", "3x120", 90, False),
        ("MoorageCloudHealFailing", "4x30 1x90", 90, True),
    ],
)
def test_an_alert_fires_only_when_it_should(tmp_path, alert, values, minute, fires):
    metric = "heal_last_success_timestamp_seconds" if "Stalled" in alert else "cloud_heal_status"
    series = {f"moorage_{metric}": values, "process_start_time_seconds": "0x200"}
    check = {
        "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": "{}", "value": int(fires)}],
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": each} for name, each in series.items()],
        "promql_expr_test": [check],
    }
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    tested = tool("promtool", "test", "rules", tmp_path / "test.yml")
    assert tested.returncode == 0, tested.stdout + tested.stderr


@pytest.mark.anyio
async def test_every_alert_reads_real_metrics_and_has_a_runbook_entry():
    async with reconciler() as (parts, http), working(parts.workers):
        exported = re.findall(r"# TYPE (\w+)", (await http.get("/metrics")).text)
    front = Front(Mock(metrics=[]), Address("", 0, ""), trusts_the_network=False)
    others = [*run_metrics(None, 0.0), *await front.metrics()]
    exported += [f"moorage_{metric.name}" for metric in others]
    runbook = (ROOT / "docs/monitoring.md").read_text()
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        assert f"### {rule['alert']}\n" in runbook
        for name in re.findall(r"moorage_\w+", rule["expr"]):
            assert {name, name.removesuffix("_bucket").removesuffix("_total")} & set(exported)
