"""The settings for sources, as people type them."""

import msgspec
import pytest

from moorage_agent.config import AgentLaunchConfig
from moorage_reconciler.openstack.config import SourcesConfig


def test_a_service_is_named_in_any_letter_case():
    typed = {"cloud": "prod", "images": "Glance", "networks": " NEUTRON ", "volumes": "Catalog"}
    assert msgspec.convert(typed, SourcesConfig) == SourcesConfig("prod", "glance", "neutron")


def test_the_wrong_service_is_refused():
    with pytest.raises(msgspec.ValidationError, match="images: expected catalogue or glance"):
        msgspec.convert({"cloud": "prod", "images": "cinder"}, SourcesConfig)


def test_a_host_says_what_it_reaches_as_cinder_or_a_paste_would():
    typed = {"volume_protocols": ["Ceph", " iSCSI", "rbd"], "storage_ip": " 192.0.2.7 "}
    config = msgspec.convert(typed | {"shares": {"nas:/v": " /mnt/v "}}, AgentLaunchConfig)
    assert config.protocols == ["rbd", "iscsi", "share"]
    assert (config.storage_ip, config.shares) == ("192.0.2.7", {"nas:/v": "/mnt/v"})
