"""The guide to backups and upgrades, from the last release to this checkout."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.guides import Guide
from tests.systemd.deployed import deployed, reports

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(os.geteuid() != 0, reason="a container needs root"),
]

ROOT = Path(__file__).parents[2]
RELEASE = "3d61944"
# The container has no network, so its pip finds packages in a directory.
PREPARE = f"""
mkdir release clone
git -C "$1" archive {RELEASE} | tar -x -C release
git -C "$1" ls-files -z | tar -c -C "$1" --null -T - | tar -x -C clone
uv venv -q --relocatable --python /usr/bin/python3 moorage
uv pip install -q --python moorage --compile-bytecode pip './release[libvirt]'
moorage/bin/pip wheel -q --wheel-dir wheels hatchling './clone[libvirt,postgres]'
rm wheels/moorage-*
"""
IN_THE_CLONE = "cd /mnt/clone; export PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/wheels\n"


def test_a_release_is_backed_up_upgraded_and_restored_as_printed(tmp_path):
    (tmp_path / "shared").mkdir()
    subprocess.run(["sh", "-ec", PREPARE, "sh", ROOT], cwd=tmp_path / "shared", check=True)
    with (
        deployed(tmp_path) as machine,
        Guide("backup").at(lambda script: machine.run(IN_THE_CLONE + script)) as guide,
    ):

        def ask(command):
            return json.loads(machine.sh(f"moorage {command} --json"))

        def schemas():
            shown = machine.sh(
                "runuser -u moorage -- moorage db version --state-dir /var/lib/moorage"
            )
            return [each.split()[-1] for each in shown.split(",")]

        def works(secret):
            return machine.run(f"MOORAGE_TOKEN={secret} moorage instance list").returncode == 0

        (before,) = ask("hosts")["hosts"]
        early = machine.sh("moorage token create early --project shop")
        guide.follow(1)
        old = schemas()
        guide.follow(2)
        stored, newest = schemas()
        assert old[0] < stored == newest
        reports(machine)
        assert ask("hosts")["hosts"][0]["agentVersion"] == before["agentVersion"]
        guide.follow(3)
        reports(machine)
        assert ask("hosts")["hosts"][0]["agentVersion"] != before["agentVersion"]

        late = machine.sh("moorage token create late --project shop")
        (revoked,) = (e["id"] for e in ask("token list")["tokens"] if e["principal"] == "early")
        machine.sh(f"moorage token revoke {revoked}; moorage hosts disable {before['name']}")
        assert (works(early), works(late)) == (False, True)
        guide.follow(4)
        reports(machine)
        guide.follow(5)
        assert (works(early), works(late)) == (True, False)
        (after,) = ask("hosts")["hosts"]
        assert (after["id"], after["disabled"]) == (before["id"], False)
