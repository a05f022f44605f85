"""What keeps a guest off a host whatever room it has."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage_common.wire.builds import PORTS, RELAYED_IMAGES
from moorage_common.wire.first_boot import SEED, TPM, VLAN_AND_MTU
from moorage_common.wire.volumes import volume_ability
from moorage_reconciler.model.census import Place
from moorage_reconciler.model.evidence import HostEvidence
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.group import GROUPS
from moorage_reconciler.model.host import DISABLED_TRAIT, Host
from moorage_reconciler.model.instance import Instance
from moorage_reconciler.model.provider import Provider
from moorage_reconciler.model.spread import SpreadRule
from moorage_reconciler.scheduling.reasons import Refusal, Stage
from moorage_reconciler.scheduling.shape import Shape

NO_AGENT = ""
"""The ID of a host that stands in for a tree that no agent manages."""

NOT_IN_ZONE = "no host is available in the requested availability zone"
DISABLED = Refusal(
    "disabled", "the host is disabled", 0.3, stage=Stage.ENABLED, for_tenant="no host is enabled"
)
CANNOT_BUILD = Refusal(
    "no_launches",
    "its agent cannot build this guest",
    gap=0.5,
    stage=Stage.LAUNCHES,
    for_tenant="no host that allows launches can build it at present",
)
UNHEARD = Refusal(
    "stale",
    "stale: its agent is not reporting",
    gap=0.1,
    detail="stale: its agent has not reported since the reconciler started",
    stage=Stage.FRESH,
    for_tenant="no host with room for it has reported yet",
)
_NO_LAUNCHES = Refusal(
    "no_launches",
    "its agent does not allow launches",
    stage=Stage.LAUNCHES,
    for_tenant="no enabled host allows launches",
)
_NO_VOLUMES = Refusal(
    "volume",
    "it does not have all the instance's volumes",
    gap=3.0,
    stage=Stage.VOLUMES,
    for_tenant="no available host has all its volumes",
)
_TRIED = Refusal(
    "build_failed",
    "it has failed to build this instance already",
    gap=0.3,
    stage=Stage.UNTRIED,
    for_tenant="every host with room for it has failed to build it",
)
_NEWER_AGENT = "upgrade its agent"
_LACKS = {
    "bios": ("BIOS firmware", "that takes an x86 host with a current agent"),
    "uefi": ("UEFI firmware", "install OVMF there"),
    "secure-boot": ("Secure Boot", "install OVMF with Secure Boot there"),
    RELAYED_IMAGES: ("an image from Glance", _NEWER_AGENT),
    volume_ability("rbd"): ("a Ceph volume", "add rbd to its launch.volume_protocols"),
    volume_ability("iscsi"): ("an iSCSI volume", "add iscsi to its launch.volume_protocols"),
    volume_ability("share"): ("a volume on a share", "set its launch.shares"),
    PORTS: ("a port of Neutron", _NEWER_AGENT),
    TPM: ("a TPM", "install swtpm there"),
    SEED: ("SSH keys and user data", _NEWER_AGENT),
    VLAN_AND_MTU: ("a VLAN or an MTU", _NEWER_AGENT),
}


class Circumstances(NamedTuple):
    """What counts for one guest at one moment, and can change while the host does not."""

    evidence: Mapping[str, HostEvidence]
    now: float
    tried: Collection[str] = ()
    """The hosts that have failed to build it."""
    rule: SpreadRule | None = None


def rule_for(fleet: FleetView, instance: Instance | None) -> SpreadRule | None:
    group = fleet.get(GROUPS, instance.group) if instance and instance.group else None
    return SpreadRule(fleet, group, instance.id) if instance and group else None


def lasting_refusals(host: Host, root: Provider, shape: Shape) -> list[Refusal]:
    """They hold until the host changes."""
    found = [DISABLED] if is_disabled(host, root) else []
    if no_build := why_no_build(host, shape):
        found.append(no_build)
    if shape.zone is not None and host.topology.zone != shape.zone:
        found.append(
            Refusal("zone", f"not in zone {shape.zone}", stage=Stage.ZONE, for_tenant=NOT_IN_ZONE)
        )
    if shape.volume_hosts is not None and host.id not in shape.volume_hosts:
        found.append(_NO_VOLUMES)
    return found


def passing_refusals(host: Host, given: Circumstances) -> list[Refusal]:
    found = [_TRIED] if host.id in given.tried else []
    if stale := why_stale(host, given.evidence, given.now):
        found.append(stale)
    if given.rule and (limit := given.rule.why_not(Place.of(host))):
        unknown = given.rule.level == "rack" and host.topology.rack is None
        cause = "declares no rack" if unknown else f"its {given.rule.level} has a member already"
        found.append(Refusal("group_rule", limit, 0.3, f"{cause}, and {limit}", Stage.GROUP, limit))
    return found


def is_disabled(host: Host | None, root: Provider) -> bool:
    return DISABLED_TRAIT in root.traits or bool(host and host.disabled)


def enabled(host: Host, provider: Provider) -> Provider:
    """The provider as it would be if its host were enabled."""
    opened = provider if provider.uuid in host.vanished else host.opened(provider)
    return replace(opened, traits=opened.traits - {DISABLED_TRAIT})


def why_no_build(host: Host, shape: Shape) -> Refusal | None:
    if not shape.built:
        return None
    if not host.tree.launches:
        return _NO_LAUNCHES
    for ability in shape.abilities:
        if ability not in host.tree.abilities and not host.tree.cannot_build:
            what, remedy = _LACKS[ability]
            lack = f"it cannot give a guest {what}"
            told = f"no available host can give a guest {what}"
            return replace(CANNOT_BUILD, summary=lack, detail=f"{lack}; {remedy}", for_tenant=told)
    cause = host.tree.cannot_build or (shape.extra_totals and _trouble_with_devices(host, shape))
    return replace(CANNOT_BUILD, detail=f"{CANNOT_BUILD.summary}: {cause}") if cause else None


def _trouble_with_devices(host: Host, shape: Shape) -> str | None:
    """In its agent's words, if it can give none of the devices of a class."""
    for name in shape.extra_totals if unusable_devices(host, shape) else ():
        devices = [each for each in host.tree.providers if name in each.inventories]
        if devices and all(each.cannot_build for each in devices):
            return f"{devices[0].key}: {devices[0].cannot_build}"
    return None


def unusable_devices(host: Host, shape: Shape) -> Collection[str]:
    """The providers that are listed, but that the agent could not give to the guest."""
    if not (shape.built and shape.extra_totals):
        return ()
    return [host.providers[each.key] for each in host.tree.providers if each.cannot_build]


def why_stale(host: Host, evidence: Mapping[str, HostEvidence], now: float) -> Refusal | None:
    if (seen := evidence.get(host.id)) is None:
        return None if host.id == NO_AGENT else UNHEARD
    if not seen.is_silent(now):
        return None
    detail = f"stale: its agent has not reported for {now - seen.heard_at:,.0f} s"
    return replace(UNHEARD, detail=detail, for_tenant="no host with room for it is reporting")
