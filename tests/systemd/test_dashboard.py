"""The Grafana dashboard, and alerts that name a host."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.server import Server

SHIPPED = Path(__file__).parents[2] / "systemd"
PANELS = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
QUERIES = {
    (panel["title"], each["refId"]): each["expr"]
    .replace("$__rate_interval", "5m")
    .replace("$job", "moorage")
    for panel in PANELS
    for each in panel.get("targets", ())
}


def promtool(directory, verb, document):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed; scripts/test installs it")
    (file := directory / "input.yml").write_text(yaml.dump(document))
    done = subprocess.run(["promtool", verb, "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_query_parses(tmp_path):
    assert len(QUERIES) > 20
    rules = [{"record": f"query{n}", "expr": each} for n, each in enumerate(QUERIES.values())]
    promtool(tmp_path, "check", {"groups": [{"name": "dashboard", "rules": rules}]})


def test_every_query_names_metrics_that_a_reconciler_has(tmp_path):
    with Server(tmp_path) as server:
        exported = set(re.findall(r"# TYPE (\w+)", server.http.get("/metrics").text))
    exported |= {"moorage_request_seconds_bucket", "moorage_request_seconds_count"}
    assert "moorage_request_seconds" in exported
    for panel, query in QUERIES.items():
        named = set(re.findall(r"(\w+){", query))
        assert named and named >= set(re.findall(r"moorage_\w+", query)), panel
        assert named <= exported, panel


def test_a_silent_host_is_named_and_those_beyond_the_bound_are_counted(tmp_path):
    job = 'job="moorage", instance="control"'
    series = {
        f'moorage_host_trouble{{{job}, host="hv7", trouble="silent"}}': "1x30",
        f'moorage_host_trouble_unnamed{{{job}, trouble="silent"}}': "20x30",
        f'moorage_host_trouble_unnamed{{{job}, trouble="blocked"}}': "0x30",
    }
    expected = {
        'sum by (alertname, host) (ALERTS{alertstate="firing", trouble=~".+"})': {
            '{alertname="MoorageHostsSilent", host="hv7"}': 1,
            '{alertname="MoorageManyHostsInTrouble"}': 1,
        },
        QUERIES["Troubles", "A"]: {'{trouble="silent"}': 21, '{trouble="blocked"}': 0},
    }
    checks = [
        {
            "expr": query,
            "eval_time": "15m",
            "exp_samples": [{"labels": labels, "value": n} for labels, n in samples.items()],
        }
        for query, samples in expected.items()
    ]
    given = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": given, "promql_expr_test": checks}
    promtool(tmp_path, "test", {"rule_files": [str(SHIPPED / "alerts.yml")], "tests": [case]})
