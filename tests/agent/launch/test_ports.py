"""Another service's ports, in a guest's domain and in its seed."""

from xml.etree.ElementTree import fromstring, tostring

import libvirt
import yaml
from msgspec.structs import replace

from moorage_agent.launch.interfaces import replug
from moorage_agent.launch.records import FORMAT, AttemptRecord, Claim, Hostdev
from moorage_agent.launch.seed import write_seed
from moorage_common.wire.builds import NetworkSpec
from moorage_common.wire.first_boot import FixedAddress, FixedRoute
from tests.agent.launch.orders import guest
from tests.agent.launch.test_first_boot import CPUS, MEMORY, files_of, xml_of
from tests.support.ledgers import uuid_of

BRIDGED = NetworkSpec("a", "bridge", "br0", "52:00:00:00:00:01", port=uuid_of("a"))
SWITCHED = NetworkSpec("b", "bridge", "br-int", "52:00:00:00:00:02", port=uuid_of("b"))
SWITCHED = replace(SWITCHED, open_vswitch=True)
VF = NetworkSpec("c", "sriov", "data", "52:00:00:00:00:03", vlan=7, port=uuid_of("c"))
CLAIM = Claim(CPUS, MEMORY, (Hostdev("0000:08:00.1", network=2), Hostdev("0000:08:00.2")))


def plugs(libvirtd, xml):
    """As libvirt has understood them."""
    parts = {"source": "bridge", "target": "dev", "virtualport/parameters": "interfaceid"}
    parts |= {"vlan/tag": "id", "source/address": "function"}
    with libvirtd.connect() as connection:
        defined = connection.defineXMLFlags(xml, libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
        interfaces = fromstring(defined.XMLDesc()).findall("devices/interface")
        defined.undefine()
    return [
        [e.get(name) for path, name in parts.items() for e in each.iterfind(f"{path}[@{name}]")]
        for each in interfaces
    ]


def test_each_is_plugged_as_its_binding_says_and_again_after_a_move(libvirtd):
    xml, (a, b) = xml_of(guest(networks=[BRIDGED, SWITCHED, VF]), CLAIM), map(uuid_of, "ab")
    assert plugs(libvirtd, xml) == [
        *(["br0", f"tap{a[:11]}"], ["br-int", f"tap{b[:11]}", b], ["7", "0x1"])
    ]
    there = [replace(BRIDGED, source="br-int", open_vswitch=True), replace(VF, vlan=8)]
    replug(domain := fromstring(xml), [*there, replace(SWITCHED, source="br1", open_vswitch=False)])
    assert plugs(libvirtd, tostring(domain, encoding="unicode")) == [
        *(["br-int", f"tap{a[:11]}", a], ["br1", f"tap{b[:11]}"], ["8", "0x1"])
    ]


def test_the_reconciler_hears_which_vf_a_port_has():
    record = AttemptRecord(FORMAT, uuid_of("vm"), uuid_of("attempt"), "/guests", claim=CLAIM)
    assert record.progress().functions == {2: "0000:08:00.1"}


def test_the_seed_has_each_address_and_one_default_route_of_each_family(tmp_path):
    route = FixedRoute("198.51.100.0/24", "192.0.2.9")
    first = FixedAddress("192.0.2.5/24", "192.0.2.1", (route,), ("192.0.2.53",))
    more = FixedAddress("203.0.113.5/24", "203.0.113.1"), FixedAddress("2001:db8::5/64", "fe80::1")
    networks = [replace(BRIDGED, addresses=(first,)), replace(SWITCHED, addresses=more), VF]
    write_seed(tmp_path / "seed", "the-id", guest(networks=networks))
    config = yaml.safe_load(files_of(tmp_path / "seed")["network-config"])["config"]
    routed = {"routes": [{"network": route.to, "gateway": route.via}]}
    routed |= {"gateway": "192.0.2.1", "dns_nameservers": ["192.0.2.53"]}
    assert [each["subnets"] for each in config] == [
        [{"type": "static", "address": "192.0.2.5/24"} | routed],
        [
            {"type": "static", "address": "203.0.113.5/24"},
            {"type": "static6", "address": "2001:db8::5/64", "gateway": "fe80::1"},
        ],
        [],
    ]
