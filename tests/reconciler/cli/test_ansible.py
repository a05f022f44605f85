"""The inventory, as the real Ansible reads it."""

import json
import os
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from moorage_common.printing import json_text
from moorage_common.wire.addresses import GuestAddress
from moorage_common.wire.instances import InstanceView
from moorage_reconciler.cli.output.ansible import inventory
from tests.support.ledgers import uuid_of
from tests.support.server import BIN, Server, run

ROOT = Path(__file__).parents[3]
TEMPLATE = "{{ 6 * 7 }}"


def view(name, project="shop", *addresses, **more):
    found = tuple(GuestAddress(ip, "52:54:00:00:00:01", source) for ip, source in addresses)
    fields = dict.fromkeys(["task_state", "fault", "flavor", "image", "placement_group"]) | more
    fields |= {"networks": (), "macs": (), "volumes": (), "expires_at": None, "addresses": found}
    fields |= {"vcpus": 1, "ram_mb": 1, "disk_gb": 1, "created_at": datetime.fromtimestamp(0, UTC)}
    states = {"status": "ACTIVE", "power_state": "running", "launcher": "moorage"}
    return InstanceView(uuid_of(name + project), name, project, **states, **fields)


def ansible(program, directory, script, *arguments, env=None):
    (path := directory / "moorage.sh").write_text(script)
    path.chmod(0o755)
    env = {"HOME": str(directory), "PATH": f"{BIN}:{os.defpath}", "LC_ALL": "C.UTF-8"} | (env or {})
    done = run(program, "-i", path, *arguments, env=env, cwd=directory, stdin=subprocess.DEVNULL)
    assert done.returncode == 0 and "[WARNING]" not in done.stderr, done.stderr
    return done.stdout


def test_a_guest_is_reached_at_its_lease_and_never_by_its_name():
    given = [("10.9.9.9", "agent"), ("fd00::5", "dhcp"), ("10.0.0.5", "dhcp")]
    found = inventory([view("web", "shop", *given), view("db.example")])
    reached = {name: each["ansible_host"] for name, each in found["_meta"]["hostvars"].items()}
    assert reached == {"web": "10.0.0.5", "db.example": "no-address.invalid"}
    assert found["no_address"] == {"hosts": ["db.example"]}


@pytest.mark.parametrize(
    "names", [("a b", "a_b"), ("localhost", "all"), ("project_shop", "ungrouped"), ("я", "ю")]
)
def test_names_that_could_be_taken_for_another_get_the_id(names):
    views = [view(name) for name in names]
    hosts = inventory(views)["project_shop"]["hosts"]
    assert [each.partition("__")[2] for each in hosts] == [each.id for each in views]


def test_no_guest_passes_for_a_group_that_is_empty():
    other = view("db", "bank", flavor="f", host="h", availability_zone="z", placement_group="g")
    for group in inventory([other]).keys() - {"_meta"}:
        impostor = view(group, "shop", ("10.0.0.5", "dhcp"))
        assert group not in inventory([impostor])["_meta"]["hostvars"]


def test_two_projects_never_share_a_group():
    views = [view("1", "a-b"), view("2", "a_b", placement_group="c")]
    found = inventory([*views, view("3", "a", placement_group="b_c")])
    assert [found[each]["hosts"] for each in ("project_a_b", "group_a_b__c")] == [["2"], ["2"]]
    assert sum(each.startswith(("project_", "group_")) for each in found) == 5


def test_ansible_takes_no_name_for_a_template(tmp_path):
    texts = dict.fromkeys(["flavor", "image", "placement_group", "host"], TEMPLATE)
    (tmp_path / "printed").write_text(json_text(inventory([view(f"-o {TEMPLATE}", **texts)])))
    message = "msg='{{ inventory_hostname }}|{{ moorage_name }}|{{ moorage_flavor }}|{{ 5 * 5 }}'"
    script = "#!/bin/sh\ncat printed\n".replace("printed", str(tmp_path / "printed"))
    shown = ansible(
        "ansible", tmp_path, script, "host_6_7", "-c", "local", "-m", "debug", "-a", message
    )
    assert f'"o_6_7|-o {TEMPLATE}|{TEMPLATE}|25"' in shown


def test_the_manual_s_script_gives_ansible_the_instances(tmp_path):
    script = (ROOT / "docs/reaching.md").read_text().split("<<'END'\n")[1].split("END\n")[0]
    with Server(tmp_path) as server:
        server.http.post("/v1/flavors", json={"name": "m1.small", "vcpus": 1, "ramMb": 1})
        for project in ("shop", "other"):
            body = {"name": f"{project} web", "flavor": "m1.small"}
            path = f"/v1/projects/{project}/compute/instances"
            server.http.post(path, json=body).raise_for_status()
        found = json.loads(ansible("ansible-inventory", tmp_path, script, "--list", env=server.env))
    assert found["project_shop"] == found["flavor_m1_small"] == {"hosts": ["shop_web"]}
    assert found["_meta"]["hostvars"]["shop_web"]["moorage_name"] == {
        "__ansible_unsafe": "shop web"
    }
