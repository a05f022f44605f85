"""Every page is opened as a site would serve it: over TLS, behind HAProxy, under a path prefix.

A module has one `server` fixture of its own, and one browser.
"""

import pytest
import trustme
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, PATIENCE_MS, Tab, chromium
from tests.support.haproxy import haproxy
from tests.support.waiting import free_port

PROXY = """\
global
    maxconn 200
defaults
    mode http
    timeout connect 10s
    timeout client 120s
    timeout server 120s
frontend ops
    bind 127.0.0.1:{port} ssl crt {certificate}
    use_backend moorage if {{ path_beg /ops/moorage/ }}
backend moorage
    http-request replace-path ^/ops/moorage(/.*) \\1
    server one {address}
"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def base(server, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("proxy"), free_port()
    certificate = directory / "proxy.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    address = server.url.removeprefix("http://")
    with haproxy(
        directory, PROXY.format(port=port, certificate=certificate, address=address), port
    ):
        yield f"https://127.0.0.1:{port}/ops/moorage"


@pytest.fixture(scope="module")
def browser(server):
    """After the server, whose set-up may need an event loop of its own."""
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with chromium() as running:
        yield running


@pytest.fixture
def tab(browser, base, server):
    """Whatever a test does, the page must raise nothing, and keep the token out of addresses."""
    with browser.new_context(
        ignore_https_errors=True, viewport={"width": 1300, "height": 800}
    ) as c:
        yield (opened := Tab(c.new_page(), base, server.token))
    assert opened.faults == []
    for _, url in opened.requests:
        assert url.startswith(f"{opened.base}/") and opened.token not in url
