"""Running the agent: in this process for one scan, or as a command against a recording server."""

import contextlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec

from moorage_agent.scan import scan_once
from moorage_agent.settings import load_settings
from moorage_common.wire.domain import DomainList
from moorage_common.wire.sync import SYNC_PATH, SyncRequest, SyncResponse, digest
from moorage_common.wire.tree import HostTree

COMMAND = [sys.executable, "-m", "moorage_agent"]
TOKEN = "agent-test-token"


def write_config(host, text):
    file = Path(host) / "agent.toml"
    file.write_text(text)
    return file


def scan(host, config="", **options):
    """Every scan in every test must also pass the wire's constraints."""
    found = scan_once(load_settings(Path(host), config_file=write_config(host, config), **options))
    assert msgspec.json.decode(msgspec.json.encode(found.tree), type=HostTree) == found.tree
    assert msgspec.json.decode(msgspec.json.encode(found.domains), type=DomainList) == found.domains
    return found


def totals(found):
    return {
        provider.key: {name: each.total for name, each in provider.inventories.items()}
        for provider in found.tree.providers
    }


def provider(found, key):
    return next(each for each in found.tree.providers if each.key == key)


def hardware_gaps(found):
    return set(found.incomplete) - {"domains"}


def _environment():
    return {**os.environ, "MOORAGE_TOKEN": TOKEN}


def agent(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=_environment(), timeout=120)
    assert "Traceback" not in done.stderr
    assert "internal error" not in done.stderr
    return done


@contextlib.contextmanager
def daemon(log, *arguments):
    with log.open("w") as output:
        command = [*COMMAND, "run", *map(str, arguments)]
        process = subprocess.Popen(command, stderr=output, env=_environment())
    try:
        yield process
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in log.read_text()


class SyncServer:
    """The reconciler's side of sync, reduced to remembering. It forgets when restarted."""

    def __init__(self):
        self.requests = []
        self.applied = []
        """Reports, with their sections filled in."""
        self.refusals = []
        """(status, headers, message) to answer the next requests with."""
        self.problems = ()
        self._port = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    def start(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status, headers, document = answer(self.path, self.headers, body)
                content = msgspec.json.encode(document)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(content)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, *_):
                pass

        self._sections = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), Handler)
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, headers, body):
        assert (path, headers["Authorization"]) == (SYNC_PATH, f"Bearer {TOKEN}")
        request = msgspec.json.decode(body, type=SyncRequest)
        self.requests.append(request)
        if self.refusals:
            status, headers, message = self.refusals.pop(0)
            return status, headers, {"code": "REFUSED", "message": message}
        ticket = f"ticket-{len(self.requests)}"
        if (report := request.report) is None:
            return 200, {}, SyncResponse(ticket)
        self._sections |= {digest(each): each for each in (report.tree, report.domains) if each}
        sections = {
            "tree": self._sections.get(report.tree_digest),
            "domains": self._sections.get(report.domains_digest),
        }
        if need := tuple(name for name, section in sections.items() if section is None):
            return 200, {}, SyncResponse(ticket, need=need)
        self.applied.append(msgspec.structs.replace(report, **sections))
        return 200, {}, SyncResponse(ticket, applied=True, problems=self.problems)
