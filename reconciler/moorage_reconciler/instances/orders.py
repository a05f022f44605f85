"""The orders that hosts are given, and which guests are in the middle of one."""

from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.wire.builds import GuestSpec, ImageSpec, NetworkSpec, Order, VolumeSpec
from moorage_common.wire.domain import Domain
from moorage_common.wire.first_boot import Seed
from moorage_common.wire.migration import MigrationSupport
from moorage_reconciler.instances.config import LaunchConfig
from moorage_reconciler.instances.connected import with_connections
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.lifecycle.launch import is_forgotten
from moorage_reconciler.instances.lifecycle.wishes import why_busy
from moorage_reconciler.model.applied_plan import HOLDS_BY_CONSUMER
from moorage_reconciler.model.consumer import CONSUMERS, Rows
from moorage_reconciler.model.doubts import why_in_doubt
from moorage_reconciler.model.evidence import Evidence
from moorage_reconciler.model.first_boot import SEEDS
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.host import HOSTS, Host
from moorage_reconciler.model.instance import (
    ATTEMPTS_BY_CLAIM,
    ATTEMPTS_BY_INSTANCE,
    INSTANCES,
    ORDERS_BY_HOST,
    Instance,
)
from moorage_reconciler.model.table import Index
from moorage_reconciler.model.wishes import HandMoveWish, MoveWish, ResizeWish
from moorage_reconciler.scheduling.shape import boot_image, network_suffix, shape_of
from moorage_reconciler.usage.shut_off import when_running
from moorage_reconciler.usage.withholding import kept_from


def why_in_flight(fleet: FleetView, uuid: str) -> str | None:
    """The reason that a launch, and no one else, looks after this guest for now."""
    instance = fleet.get(INSTANCES, uuid)
    if instance and instance.status == "RESERVED":
        return "it is reserved for an external launcher"
    if instance and isinstance(instance.wish, ResizeWish):
        return "it is being resized"
    if instance and isinstance(instance.wish, MoveWish) and instance.wish.trip:
        return "it is being moved"
    if instance and instance.evacuation:
        return "it is being evacuated"
    if instance and isinstance(instance.wish, HandMoveWish):
        return "it is being moved by hand"
    if fleet.find(ATTEMPTS_BY_CLAIM, uuid):
        return "it holds room for a move"
    if hold := fleet.find_one(HOLDS_BY_CONSUMER, uuid):
        return f"it holds the room that plan {hold.plan} makes"
    ordered = any(each.order for each in fleet.find(ATTEMPTS_BY_INSTANCE, uuid))
    if instance and instance.status == "ACTIVE" and not instance.deleting:
        return None
    if ordered or (instance and instance.status == "BUILD"):
        building = instance and instance.status == "BUILD" and not instance.deleting
        return "it is being built" if building else "its host has yet to clean it up"
    return None


def may_restart(host: str, evidence: GuestEvidence) -> bool:
    """While its host was down, a guest may have been stopped, deleted, or recovered on another."""
    instance = evidence.fleet.get(INSTANCES, evidence.id)
    if instance is None or instance.stopped or why_busy(instance):
        return False
    held = evidence.claim.allocations if evidence.claim else ()
    if when_running(evidence.fleet, evidence.host(host), evidence.domain_on(host), held) != held:
        return False  # Its room may have gone to others.
    return instance.host == host and host in evidence.listing and evidence.is_alone_on(host)


def open_orders(
    fleet: FleetView, reports: Evidence, config: LaunchConfig, host_id: str, now: float
) -> tuple[Order, ...]:
    host, orders = fleet.get(HOSTS, host_id), []
    for each in sorted(fleet.find(ORDERS_BY_HOST, host_id), key=lambda each: each.ordered_at):
        id = each.instance
        instance, claim = fleet.get(INSTANCES, id), fleet.get(CONSUMERS, id)
        if host is None or (each.order in ("run", None) and is_forgotten(each, now)):
            continue
        if each.task:
            # It might start a guest that is being restarted elsewhere.
            evacuation = instance.evacuation if instance else None
            if not (host.fenced or (evacuation and evacuation.host == host_id)):
                orders.append(Order(id, each.id, "run", task=each.task))
        elif each.order == "run" and instance and claim:
            guest = guest_of(fleet, instance, claim.allocations, each.ports, host, config)
            orders.append(Order(id, each.id, "run", guest, each.may_start, instance.plugged))
        # The wrong libvirt would say that nothing uses the disks of a guest that still runs.
        elif not (each.may_start and why_in_doubt(fleet, reports, id)):
            is_deleted = each.order == "delete" and not each.adopted
            lives_on = each.evacuated and instance is not None and not instance.deleting
            cleanup = Order(
                id, each.id, "abandon", left=each.left, adopted=each.adopted, lives_on=lives_on
            )
            orders.append(Order(id, each.id, "delete") if is_deleted else cleanup)
    return tuple(filter(None, (with_connections(fleet, each, host_id) for each in orders)))


def _kind_of(host: Host, said: MigrationSupport) -> str:
    """Guests move only between hosts of one kind. None is the beginning of another."""
    return repr((host.topology.zone, said.architecture, said.virt_type, said.cpu_vendor))


def _kind_and_cpu(host: Host) -> tuple[str, ...]:
    said = host.tree.migration
    return (_kind_of(host, said) + said.cpu,) if said and said.cpu and host.tree.launches else ()


_HOSTS_BY_CPU = Index(HOSTS, _kind_and_cpu)


def _cpus_around(fleet: FleetView, host: Host) -> tuple[str, ...]:
    """Of the hosts in its zone that a guest could move to, even if they are away just now."""
    if (own := host.tree.migration) is None or own.cpu is None:
        return ()
    kind = _kind_of(host, own)
    alike = (each for each in fleet.values(_HOSTS_BY_CPU) if each.startswith(kind))
    return tuple(sorted(each.removeprefix(kind) for each in alike))


def _by_key(rows: Rows, host: Host) -> dict[str, dict[str, int]]:
    keys = {uuid: key for key, uuid in host.providers.items()}
    allocations: dict[str, dict[str, int]] = {}
    for row in rows:
        if row.provider in keys:
            allocations.setdefault(keys[row.provider], {})[row.resource_class] = row.amount
    return allocations


def adopted_hardware_of(instance: Instance, domain: Domain, rows: Rows, host: Host) -> GuestSpec:
    """All that a host needs in order to pick CPUs and pages for a guest that it did not build."""
    size = domain.vcpus, sum(each.size_mb for each in domain.memory), 0
    pinned = tuple(vcpu for vcpu, cpus in enumerate(domain.pinning) if len(cpus) == 1)
    names = instance.name, instance.project, instance.user
    return GuestSpec(*names, *size, _by_key(rows, host), dedicated_vcpus=pinned)


def hardware_of(instance: Instance, rows: Rows, ports: dict[str, str], host: Host) -> GuestSpec:
    """All that a host needs in order to pick the guest's CPUs, pages and devices."""
    request = instance.request
    assert request is not None
    keys = {uuid: key for key, uuid in host.providers.items()}
    networks = (
        NetworkSpec(
            network.name,
            network.kind,
            network.source,
            mac,
            provider=keys.get(ports.get(network_suffix(position), "")),
            vlan=network.vlan,
            mtu=network.mtu,
        )
        for position, (network, mac) in enumerate(zip(request.networks, instance.macs, strict=True))
    )
    return GuestSpec(
        instance.name,
        instance.project,
        instance.user,
        instance.size.vcpus,
        instance.size.ram_mb,
        instance.size.disk_gb,
        _by_key(rows, host),
        networks=tuple(networks),
        dedicated_vcpus=shape_of(request, built=True).dedicated_vcpus,
        withheld=kept_from(host, instance.id),
    )


def guest_of(
    fleet: FleetView,
    instance: Instance,
    rows: Rows,
    ports: dict[str, str],
    host: Host,
    config: LaunchConfig,
) -> GuestSpec:
    guest, request = hardware_of(instance, rows, ports, host), instance.request
    assert request is not None
    timeout, image, boot = parse_duration(config.plug_timeout), request.image, boot_image(request)
    networks = (
        replace(
            spec,
            plug_timeout=timeout if network.wait_for_plug else None,
            plug_fatal=config.plug_fatal,
        )
        for spec, network in zip(guest.networks, request.networks, strict=True)
    )
    return replace(
        guest,
        image=ImageSpec(image.url, image.format, image.sha256, image.sha512) if image else None,
        networks=tuple(networks),
        volumes=tuple(VolumeSpec(each.pool, each.volume) for each in request.volumes),
        firmware=boot.firmware if boot else None,
        tpm=bool(boot and boot.tpm),
        seed=stored.seed if (stored := fleet.get(SEEDS, instance.id)) else Seed(),
        cpus=_cpus_around(fleet, host) if config.cpu_model == "zone" else (),
    )
