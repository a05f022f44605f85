"""A stretch of network on loopback that a test can cut."""

import contextlib
import select
import socket
import socketserver
import threading
import time

import psutil


class Link(socketserver.ThreadingTCPServer):
    """Passes connections from `port` on to a server's. Use as a context manager."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, to):
        super().__init__(("127.0.0.1", 0), _Passage)
        self.to = to
        self.port = self.server_address[1]
        self.fault = None
        self.only = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextlib.contextmanager
    def cut(self, fault="silent", only=None):
        """For all callers, or `only` for one process.

        silent: nothing passes, and what was sent arrives afterwards, as TCP would have it.
        reset: both ends are hung up on.
        one-sided: the server is hung up on, and the caller hears nothing.
        """
        self.only, self.fault = only, fault
        try:
            yield
        finally:
            self.fault = None


class _Passage(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.to)) as server,
        ):
            other = {self.request: server, server: self.request}
            for each in other:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                ready = select.select(list(other), [], [], 0.1)[0]
                if self.server.fault and self._is_affected() and not self._survives(server):
                    return
                for source in ready:
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)

    def _is_affected(self):
        if (only := self.server.only) is None:
            return True
        own = psutil.Process(only.pid).net_connections("tcp4")
        return self.client_address in (tuple(each.laddr) for each in own)

    def _survives(self, server):
        fault = self.server.fault
        if fault == "one-sided":
            server.close()
        while self.server.fault in ("silent", "one-sided"):
            time.sleep(0.02)
        return fault in ("silent", None)
