"""For the services that run all their parts as threads of one process."""

import socketserver
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer


class Threaded(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 128


class Quiet(WSGIRequestHandler):
    def log_message(self, *_):
        pass


def take_write_locks_early():
    """SQLite cannot upgrade a read lock while another thread reads, and does not wait for it."""
    from sqlalchemy import Engine, event

    @event.listens_for(Engine, "before_cursor_execute", retval=True)
    def immediately(_connection, _cursor, statement, parameters, _context, _many):
        return "BEGIN IMMEDIATE" if statement == "BEGIN" else statement, parameters
