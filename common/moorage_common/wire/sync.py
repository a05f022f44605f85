"""The exchange on `POST /v1/sync`.

It is level-triggered: each report stands for a whole scan, so a lost one costs nothing. A report
carries a digest for each section, and the section itself only when the reconciler may lack it.

Clocks are never compared. Each answer carries a ticket, and a report returns the newest ticket
that the agent held before its scan began. That proves the scan is younger than the ticket,
however long the report was under way.
"""

import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from moorage_common.wire.addresses import AddressBook
from moorage_common.wire.base import Name, Sentence, Uuid, Wire
from moorage_common.wire.domain import DomainList
from moorage_common.wire.tree import HostTree, Source

SYNC_PATH = "/v1/sync"

ReportSection = Literal["tree", "domains", "addresses"]

WITHOUT_LIBVIRT = (
    "guests are unknown on this host: libvirt is turned off",
    "guests are unknown on this host: a capture has no libvirt",
)
"""How the reason for `domains` begins if an agent is set not to look. Releases say no more."""


class Report(Wire, frozen=True, omit_defaults=True):
    scan: Annotated[int, Meta(ge=1, le=2**53)]
    """Counts up within one run of the agent. Sending a scan again does not make it two."""
    tree_digest: Name
    domains_digest: Name
    incomplete: dict[Source, tuple[Sentence, ...]]
    """The sources that were not read completely, each with its reasons."""
    ticket: Name | None = None
    warnings: tuple[Sentence, ...] = ()
    tree: HostTree | None = None
    domains: DomainList | None = None
    addresses_digest: Name | None = None
    """None from an agent that looks for none, and so is never asked for them."""
    addresses: AddressBook | None = None


class SyncRequest(Wire, frozen=True, omit_defaults=True):
    host_id: Uuid
    name: Name
    boot_id: Name
    run_id: Name
    """New each time the agent starts."""
    agent_version: Name
    interval: Annotated[float, Meta(gt=0, le=86400)]
    """Seconds between timed scans, from which the reconciler tells that a host is silent."""
    machine: Name | None = None
    """A hash of what cloning a disk does not copy, to tell two machines with one ID apart."""
    report: Report | None = None
    """None only asks for a ticket."""
    witness: bool = False
    """The host belongs to nova-compute: its domains are evidence, its tree is not published."""


class SyncResponse(Wire, frozen=True, omit_defaults=True):
    ticket: Name
    need: tuple[ReportSection, ...] = ()
    """Sections to send with the same report. Until then the scan has not been applied."""
    applied: bool = False
    problems: tuple[Sentence, ...] = ()
    """Parts of an applied scan that had to be left, such as a blocked reshape."""


def digest(section: HostTree | DomainList | AddressBook) -> str:
    return hashlib.blake2b(msgspec.json.encode(section, order="sorted"), digest_size=16).hexdigest()
