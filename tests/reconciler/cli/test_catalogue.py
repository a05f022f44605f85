import json

from tests.support.server import Server


def test_one_entry_is_shown(tmp_path):
    with Server(tmp_path) as server:
        flavor = {"name": "small", "vcpus": 2, "ramMb": 2048}
        server.http.post("/v1/flavors", json=flavor).raise_for_status()
        assert "2048" in server.moorage("flavor", "show", "small").stdout
        assert json.loads(server.moorage("flavor", "show", "small", "--json").stdout)["vcpus"] == 2
        assert server.moorage("image", "show", "small").returncode == 1
