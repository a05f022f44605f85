"""Where guests are on the network. This is apart from `Domain`, since no allocation follows it."""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.base import Sentence, Uuid, Wire

MOST_NICS = 32
MOST_ADDRESSES = 32
"""Of one guest."""

Mac = Annotated[str, Meta(pattern=r"^[0-9a-f]{2}(:[0-9a-f]{2}){5}$", max_length=17)]
AddressSource = Literal["dhcp", "agent", "arp", "neutron"]


class GuestAddress(Wire, frozen=True, gc=False):
    ip: Annotated[str, Meta(pattern=r"^[0-9a-f:.]+$(?!\n)", max_length=45)]
    mac: Mac
    source: AddressSource
    """A guest can claim any address through `agent` and `arp`."""


class GuestAddresses(Wire, frozen=True, omit_defaults=True, gc=False):
    macs: Annotated[tuple[Mac, ...], Meta(max_length=MOST_NICS)]
    addresses: Annotated[tuple[GuestAddress, ...], Meta(max_length=MOST_ADDRESSES)] = ()
    note: Sentence = ""
    """Why there may be more. Fit for the tenant."""


AddressBook = dict[Uuid, GuestAddresses]
"""A host's domains that have a NIC."""
