"""All of Nova in one process, with a fake hypervisor. Runs in the peer's own virtualenv.

Arguments: the API's port, the port for the Glance stub, and the compute hosts.
"""

import json
import os
import sys
import threading
from wsgiref.simple_server import make_server

IMAGE = {
    "id": "0a6f6d2e-6a53-4d0c-9d54-3f0e2c1b7a90",
    "name": "tiny",
    "status": "active",
    "visibility": "public",
    "container_format": "bare",
    "disk_format": "raw",
    "size": 1024,
    "min_ram": 0,
    "min_disk": 0,
    "hw_disk_bus": "virtio",
    "created_at": "2026-01-01T00:00:00Z",
    "updated_at": "2026-01-01T00:00:00Z",
}
IMAGE_SCHEMA = {
    "name": "image",
    "properties": {key: {} for key in IMAGE},
    "additionalProperties": {"type": "string"},
}


def one_image(environ, start_response):
    body = IMAGE_SCHEMA if "/schemas/" in environ["PATH_INFO"] else IMAGE
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(body).encode()]


def start_services(hosts):
    from nova import context, objects, service
    from nova.image import glance
    from nova.virt import node

    glance.API.create = lambda *_, **__: IMAGE  # The snapshot that shelving takes.
    node.read_local_node_uuid = lambda: "the fake driver names its own nodes"
    service.Service.create(binary="nova-conductor", topic="conductor").start()
    service.Service.create(binary="nova-scheduler", topic="scheduler").start()
    for host in hosts:
        service.Service.create(host, "nova-compute", "compute", topic_alt="compute-alt").start()
    objects.host_mapping.discover_hosts(context.get_admin_context())


def main():
    api_port, stub_port, *hosts = sys.argv[1:]
    del sys.argv[1:]  # Nova reads the rest as its own options.
    os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = "true"
    from nova import monkey_patch

    monkey_patch.patch()
    from nova.api.openstack import wsgi_app
    from threads import Quiet, Threaded, take_write_locks_early

    take_write_locks_early()
    stub = make_server("127.0.0.1", int(stub_port), one_image, Threaded, Quiet)
    threading.Thread(target=stub.serve_forever, daemon=True).start()
    api = wsgi_app.init_application("osapi_compute", "nova-api-os-compute")
    start_services(hosts)
    make_server("127.0.0.1", int(api_port), api, Threaded, Quiet).serve_forever()


if __name__ == "__main__":
    main()
