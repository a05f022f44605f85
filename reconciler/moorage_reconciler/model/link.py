"""Links: the ports and volumes that another service keeps for an instance."""

from typing import Literal

from moorage_common.wire.builds import NetworkSpec, VolumeSpec
from moorage_reconciler.model.catalogue import Network, Volume
from moorage_reconciler.model.table import Index, Record, Table

LinkKind = Literal["network", "volume"]


class LinkOnHost(Record, frozen=True):
    """A link on one host. It is recorded before the service hears of it, and outlasts its end."""

    host: str
    host_name: str
    providers: tuple[str, ...] = ()
    """Of the network's needs, in their order."""
    function: str | None = None
    """The VF that the host has picked."""
    handle: str = ""
    """The service's own ID for it."""
    network: NetworkSpec | None = None
    volume: VolumeSpec | None = None
    """What the host is told. Without either, the host cannot use it."""
    abilities: tuple[str, ...] = ()
    """What its agent must have declared."""
    outdated: bool = False
    """The service has yet to hear of the providers or the function."""
    used_on: str | None = None
    """A host to which the guest went with no order, and where it still logs in as this one."""

    @property
    def is_usable(self) -> bool:
        return bool(self.network or self.volume)


class LinkStep(Record, frozen=True):
    name: Literal["reserve", "connect", "activate", "disconnect", "release"]
    host: str = ""


class StepFailure(Record, frozen=True):
    reason: str
    """Fit for the tenant."""
    detail: str = ""
    refused: bool = False
    """The service has said no. Otherwise it is away, and the step may have been made."""
    elsewhere: bool = False
    """Whether it might agree for another host."""


class OutsideLink(Record, frozen=True):
    instance: str
    name: str
    """The network's position in the request, or the volume's ID."""
    site: str = ""
    """Marks what the service keeps as this Moorage's. Given when it is first saved."""
    network: Network | None = None
    volume: Volume | None = None
    mac: str = ""
    handle: str = ""
    """The service's own ID for it."""
    reserved: bool = False
    connections: tuple[LinkOnHost, ...] = ()
    active_on: str | None = None
    """The host on which the service knows the guest to be."""
    announced: bool = False
    """It is said to be plugged. In a retry, that may have been said of an earlier host."""
    step: LinkStep | None = None
    """What the service is asked next, and may have been asked already."""
    failure: StepFailure | None = None
    """Of the last try at that step."""

    @property
    def key(self) -> str:
        return f"{self.instance}/{self.name}"

    @property
    def kind(self) -> LinkKind:
        return "network" if self.network else "volume"

    @property
    def label(self) -> str:
        entry = self.network or self.volume
        return f"{self.kind} {entry.name if entry else self.name}"

    @property
    def is_ending(self) -> bool:
        return self.step is not None and self.step.name == "release"

    def on(self, host: str | None) -> LinkOnHost | None:
        return next((each for each in self.connections if each.host == host), None)

    def addresses_on(self, host: str | None) -> tuple[str, ...]:
        fixed = at.network.addresses if (at := self.on(host)) and at.network else ()
        return tuple(each.address.partition("/")[0] for each in fixed)


class SiteMark(Record, frozen=True):
    """Random, so that two Moorages on one cloud never take each other's ports for their own."""

    mark: str


ONLY_SITE = "site"


def _stages(link: OutsideLink) -> tuple[str, ...]:
    if link.step is None:
        return ()
    return ("due", f"failing {link.kind}") if link.failure else ("due",)


LINKS = Table("link", OutsideLink, key=lambda link: link.key)
LINKS_BY_INSTANCE = Index(LINKS, lambda link: (link.instance,))
LINKS_BY_STAGE = Index(LINKS, _stages)
SITE_MARKS = Table("site_mark", SiteMark, key=lambda _: ONLY_SITE)
