import pytest

from moorage_reconciler.app.config import read_config
from tests.support.demo import running_demo
from tests.support.guides import Guide, terminal
from tests.support.images import ImageServer, as_qcow2, boot_image
from tests.support.ssh import key_pair

pytest.importorskip("libvirt", reason="needs moorage[libvirt]")


def test_a_team_gets_gpus_as_printed(tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/id_ed25519.pub").write_text(key_pair()[1])
    with running_demo(tmp_path) as demo, ImageServer() as images:
        url = images.add(as_qcow2(boot_image(), tmp_path))["url"]
        env = {"MOORAGE_URL": demo.url, "MOORAGE_TOKEN": demo.token}

        def held():
            usages = demo.http.get("/usages", params={"project_id": "vision"}).json()["usages"]
            return usages["INSTANCE"]["PGPU"]

        with Guide("gpus").at(terminal(env, tmp_path)) as guide:
            assert "notebook-1" in guide.follow(1)[0]
            guide.follow(2, {"https://images.example/debian.qcow2": url})
            guide.follow(3)
            guide.follow(4)
            assert not any("sim-" in printed for printed in guide.follow(5))
            assert held() == 2
            # The demo has a train-2 of its own, in another project.
            assert "vision" in guide.follow(6)[0]
            assert held() == 1
    (tmp_path / "reconciler.toml").write_text(guide.settings(3))
    assert read_config(tmp_path / "reconciler.toml").launch.quota.resources == {"PGPU": 0}
