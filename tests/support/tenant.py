"""Asking a real reconciler for guests, over its API."""

import json

from tests.support.waiting import until

INSTANCES = "/v1/projects/demo/compute/instances"


class Tenant:
    """With the administrator's token, so it sees hosts and details too."""

    def __init__(self, server, patience=120):
        self._server = server
        self._http = server.http
        self._patience = patience

    def post(self, path, /, **body):
        response = self._http.post(path, json=body)
        assert response.is_success, response.text
        return response

    def add(self, catalogue, /, **body):
        self.post(f"/v1/{catalogue}", **body)

    def create(self, name="web", **body):
        return self.post(INSTANCES, name=name, **body).json()["id"]

    def show(self, instance):
        response = self._http.get(f"{INSTANCES}/{instance}")
        return {"status": "DELETED"} if response.status_code == 404 else response.json()

    def events(self, instance):
        return self._http.get(f"{INSTANCES}/{instance}/events").json()["events"]

    def holds(self, instance):
        return self._http.get(f"/allocations/{instance}").json()["allocations"]

    def wait_for(self, instance, status):
        def reached():
            shown = self.show(instance)
            assert shown["status"] != "ERROR" or status in ("ERROR", "DELETED"), shown["fault"]
            return shown if shown["status"] == status else None

        return until(reached, f"the instance to be {status}", self._patience)

    def delete(self, instance):
        assert self._http.delete(f"{INSTANCES}/{instance}").is_success
        self.wait_for(instance, "DELETED")

    def wait_until_launching(self, agent_log):
        def ready():
            return "taking build orders" in agent_log.read_text()

        until(ready, "the agent to take build orders", self._patience)

    def drift(self, instance):
        """What heal finds, once the running guest has been reported."""
        until(lambda: self.show(instance)["powerState"] == "running", "a report", self._patience)
        done = self._server.moorage("heal", "--grace", "0s", "--json")
        findings = json.loads(done.stdout)["findings"]
        assert findings or done.returncode == 0, done.stdout
        return findings
