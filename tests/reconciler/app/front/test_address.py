import socket
from unittest.mock import Mock

import pytest

from moorage_common.errors import ConfigError
from moorage_reconciler.app.front.address import Address, decode_address, own_address
from moorage_reconciler.app.front.peer import Peer


def listening_on(host):
    return Mock(getsockname=lambda: (host, 8778))


@pytest.mark.parametrize(
    ("listen", "advertise", "expected"),
    [
        ("192.0.2.11", None, "192.0.2.11:8778"),
        ("0.0.0.0", None, "control1:8778"),
        ("::", None, "control1:8778"),
        ("0.0.0.0", " Control1.example:9000 ", "Control1.example:9000"),
        ("::", "[2001:db8::1]:8778", "[2001:db8::1]:8778"),
    ],
)
def test_the_address_that_others_are_given(monkeypatch, listen, advertise, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "control1")
    address = own_address(advertise, listening_on(listen), None)
    assert str(decode_address(address.encode())) == expected


@pytest.mark.parametrize("text", ["control1", "https://control1:8778", "0.0.0.0:8778", "a:0", ""])
def test_an_address_that_nobody_could_connect_to_is_refused(text):
    with pytest.raises(ConfigError, match="--advertise"):
        own_address(text, listening_on("127.0.0.1"), None)


@pytest.mark.parametrize(
    ("reached", "allowed", "is_used"),
    [("127.0.0.1", False, True), ("192.0.2.11", False, False), ("192.0.2.11", True, True)],
)
def test_tokens_go_unencrypted_beyond_loopback_only_if_that_is_allowed(reached, allowed, is_used):
    transport = Mock(is_closing=lambda: False, get_extra_info=lambda _: (reached, 8778))
    peer = Peer(Address("control1", 8778, "process"), lambda: allowed)
    assert (peer._why_not_use(transport) is None) == is_used
