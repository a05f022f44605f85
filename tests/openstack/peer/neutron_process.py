"""Neutron's API with ML2, and no switch. Runs in the peer's own virtualenv.

Arguments: the API's port, and the hosts for which an Open vSwitch agent reports bandwidth.

No agent runs. A POST to /agent/NAME makes the call that one would make over the message bus.
"""

import json
import sqlite3
import sys
from wsgiref.simple_server import make_server

BRIDGES = {"physnet0": "br0", "physnet1": "br1"}
KILOBITS = 1_000_000


def create_tables():
    """Neutron's migrations do not run on SQLite. It also reads while it writes, which needs WAL."""
    from neutron.db.migration.models import head
    from neutron_lib.db import api

    engine = api.CONTEXT_WRITER.get_engine()
    sqlite3.connect(engine.url.database).execute("PRAGMA journal_mode=WAL").connection.close()
    head.get_metadata().create_all(engine)


def report_agent(host, agent_type, configurations):
    from neutron_lib import context
    from neutron_lib.plugins import directory

    report = {"agent_type": agent_type, "binary": "agent", "host": host, "topic": "N/A"}
    report |= {"start_flag": True, "configurations": configurations}
    directory.get_plugin().create_or_update_agent(context.get_admin_context(), report)


def report_bandwidth(host):
    bandwidth = {"egress": KILOBITS, "ingress": KILOBITS}
    configurations = {
        "bridge_mappings": BRIDGES,
        "resource_provider_bandwidths": dict.fromkeys(BRIDGES.values(), bandwidth),
        "resource_provider_hypervisors": dict.fromkeys(BRIDGES.values(), host),
        "resource_provider_inventory_defaults": {},
    }
    report_agent(host, "Open vSwitch agent", configurations)


def report_device(host, device, up):
    from neutron.plugins.ml2.rpc import RpcCallbacks
    from neutron_lib import context
    from neutron_lib.plugins import directory

    plugin, admin = directory.get_plugin(), context.get_admin_context()
    calls = RpcCallbacks(plugin.notifier, plugin.type_manager)
    about = {"agent_id": host, "host": host, "device": device}
    if up:
        calls.get_device_details(admin, **about)
    (calls.update_device_up if up else calls.update_device_down)(admin, **about)


def bind_to_linux_bridges():
    """Neutron has no driver for them any more, so its fake one names the physnet's bridge."""
    from neutron.tests.unit.plugins.ml2.drivers.mech_fake_agent import FakeAgentMechanismDriver

    def details(self, _context, agent, segment):
        bridge = self.get_mappings(agent).get(segment["physical_network"])
        return {"connectivity": "l2"} | ({"bridge_name": bridge} if bridge else {})

    FakeAgentMechanismDriver.get_vif_type = lambda *_: "bridge"
    FakeAgentMechanismDriver.get_vif_details = details


def with_agents(application):
    calls = {"/agent/state": report_agent, "/agent/device": report_device}

    def serve(environ, start_response):
        if (call := calls.get(environ["PATH_INFO"])) is None:
            return application(environ, start_response)
        call(**json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))))
        start_response("204 No Content", [])
        return []

    return serve


def main():
    port, *hosts = sys.argv[1:]
    del sys.argv[1:]  # Neutron reads the rest as its own options.
    from neutron import server
    from neutron.notifiers.batch_notifier import BatchNotifier
    from neutron.server import api

    # Publish at once. SQLite would refuse a second thread that writes. Nova's only reads.
    queue = BatchNotifier.queue_event
    BatchNotifier.queue_event = lambda self, event: (
        queue(self, event) if self.callback.__name__ == "send_events" else self.callback([event])
    )

    def start():
        create_tables()
        bind_to_linux_bridges()
        return api.api_server()

    application = server.boot_server(start)
    for host in hosts:
        report_bandwidth(host)
    make_server("127.0.0.1", int(port), with_agents(application)).serve_forever()


if __name__ == "__main__":
    main()
