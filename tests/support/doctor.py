"""Reading the results of `doctor`, and something for it to shake hands with."""

import contextlib
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def problems(checks):
    """What was said of each check that is not ok, by its name and status."""
    return {(e.name, e.status): f"{e.detail}; {e.fix}" for e in checks if e.status != "ok"}


class _Active(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"active\n")


@contextlib.contextmanager
def serving_tls(certificate):
    """Gives the URL of a server that says that it is the active reconciler."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Active) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
