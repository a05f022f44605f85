import base64
import ssl

import httpx
import pytest

from moorage_common.client import Client
from moorage_common.errors import ConfigError, Unreachable
from moorage_common.local import announce, find_endpoint
from moorage_common.trust import checked_url, tls_context
from tests.support.server import Server
from tests.support.waiting import free_port


def test_a_local_token_goes_only_to_its_own_reconciler_and_only_while_that_runs(tmp_path):
    (tmp_path / "token").write_text("secret\n")
    with announce("http://127.0.0.1:1", tmp_path / "token"):
        assert find_endpoint(None, None)[:2] == ("http://127.0.0.1:1", "secret")
        assert find_endpoint("http://localhost:1/", None).token == "secret"
        assert find_endpoint("http://127.0.0.1:2", None).token is None
    assert find_endpoint("http://127.0.0.1:1", None).token is None


def test_a_demo_is_named_and_never_mistaken_for_a_real_reconciler(tmp_path, capsys):
    with announce("http://127.0.0.1:1", None, demo=True):
        assert find_endpoint(None, None).url == "http://127.0.0.1:1"
        assert "the demo at http://127.0.0.1:1" in capsys.readouterr().err
        with Server(tmp_path) as server:
            real = server.url
            with pytest.raises(ConfigError, match=f"demo runs at .*:1 and a real .* at {real}"):
                find_endpoint(None, None)
            assert find_endpoint(real, None).url == real


def test_plain_http_beyond_loopback_needs_consent(monkeypatch):
    with pytest.raises(ConfigError, match="--allow-plain-http"):
        checked_url("http://control.example:8778")
    monkeypatch.setenv("MOORAGE_ALLOW_PLAIN_HTTP", "1")
    assert checked_url("http://control.example:8778/") == "http://control.example:8778"


@pytest.mark.parametrize("url", ["control:8778", "http://", "http://127.0.0.1:99999", "http://[x"])
def test_a_malformed_url_is_named(url):
    with pytest.raises(ConfigError, match="is not a URL"):
        checked_url(url)


def test_every_reconciler_that_did_not_answer_is_named():
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    with Client(",".join(urls), "token") as client, pytest.raises(Unreachable) as failure:
        client.call("POST", "/v1/tokens", dict)
    assert all(url in str(failure.value) for url in urls)


def test_a_plain_private_ca_is_not_refused_by_a_newer_python(monkeypatch):
    as_in_python_3_13 = ssl.create_default_context()
    as_in_python_3_13.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda **_: as_in_python_3_13)
    context = tls_context(None)
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)


def test_a_standby_that_has_no_token_yet_is_found_all_the_same(tmp_path):
    with announce("https://127.0.0.1:1", tmp_path / "absent", tmp_path / "server.pem"):
        assert find_endpoint(None, None)[:3] == (
            "https://127.0.0.1:1",
            None,
            f"{tmp_path}/server.pem",
        )


def test_a_proxys_password_is_sent_and_never_shown(monkeypatch):
    sent = []

    def refuse(_, request):
        sent.append(request.headers["Authorization"])
        raise httpx.ConnectError("refused")

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", refuse)
    with Client("http://me:secret@127.0.0.1:1") as client, pytest.raises(Unreachable) as failure:
        client.call("GET", "/v1/hosts", dict)
    assert sent == [f"Basic {base64.b64encode(b'me:secret').decode()}"]
    assert "http://127.0.0.1:1" in str(failure.value) and "secret" not in str(failure.value)
