import json
import re

from tests.support.guides import Guide, terminal
from tests.support.nova import NEEDS


def test_a_cloud_is_healed_as_printed(cloud, tmp_path):
    cloud.boot("web-1")
    cloud.nova.add_server("db-1")
    cloud.hold("deleted", {"h2": NEEDS})
    clouds = {"clouds": {"production": {"auth": cloud.auth()}}}
    (tmp_path / "clouds.yaml").write_text(json.dumps(clouds))

    def books():
        return cloud.held("db-1"), cloud.held("deleted")

    with Guide("heal-openstack").at(terminal({}, tmp_path)) as guide:
        guide.follow(1)
        assert books() == ({}, {"h2": NEEDS})
        adopting = re.search(r"moorage undo (\w+)", guide.follow(2)[0])[1]
        assert books() == ({"h1": NEEDS}, {"h2": NEEDS})
        run = re.search(r"moorage undo (\w+)", guide.follow(3)[0])[1]
        assert books() == ({"h1": NEEDS}, {})
        assert run in guide.follow(4)[0]
        guide.follow(5, {"RUN": run})
        assert books() == ({"h1": NEEDS}, {"h2": NEEDS})
        assert "fits nowhere" in guide.follow(6)[0]

    script = f"""
        moorage undo {adopting} --os-cloud production > /dev/null
        moorage holds --os-cloud production
        moorage holds lift DB-1 --os-cloud production > /dev/null
        echo AFTERWARDS; moorage holds --os-cloud production
    """
    before, _, after = terminal({}, tmp_path)(script).stdout.partition("AFTERWARDS\n")
    assert "db-1" in before and after and "db-1" not in after
