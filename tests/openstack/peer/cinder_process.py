"""All of Cinder in one process. Runs in the peer's own virtualenv.

Arguments: the API's port and the configuration file.
"""

import os
import sys


def main():
    port, conf = sys.argv[1:]
    sys.argv[1:] = ["--config-file", conf]
    os.environ["OS_CINDER_DISABLE_EVENTLET_PATCHING"] = "true"
    from cinder import monkey_patch

    monkey_patch.patch()
    from wsgiref.simple_server import make_server

    from cinder import service
    from cinder.wsgi import wsgi
    from threads import Quiet, Threaded, take_write_locks_early

    api = wsgi.initialize_application()
    take_write_locks_early()
    from cinder.scheduler.host_manager import ReadOnlyDict

    ReadOnlyDict.copy = lambda self: dict(self)  # A real message bus would have made it a dict.
    service.Service.create(binary="cinder-scheduler").start()
    for name in wsgi.CONF.enabled_backends:
        service.Service.create(f"cinder@{name}", "cinder-volume", service_name=name).start()
    make_server("127.0.0.1", int(port), api, Threaded, Quiet).serve_forever()


if __name__ == "__main__":
    main()
