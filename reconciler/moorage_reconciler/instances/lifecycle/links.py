"""What other services have to do for an instance's ports and volumes, one step at a time.

    reserve --> connect a host --> activate it --> disconnect the others --> release

A step is stored before it is made, and from then on counts as possibly made. So whichever step
takes its place, after a kill or a lost answer, also undoes it.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.wire.builds import Failure, ReceiveTask, StandByTask, Step, TaskProgress
from moorage_reconciler.instances.lifecycle.actions import (
    Actions,
    AddEvent,
    RemoveLink,
    SaveAttempt,
    SaveInstance,
    SaveLink,
)
from moorage_reconciler.instances.lifecycle.deletion import why_deletion_waits
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import Attempt, Instance
from moorage_reconciler.model.link import LinkOnHost, LinkStep, OutsideLink, StepFailure
from moorage_reconciler.model.wishes import MoveWish, VolumeWish
from moorage_reconciler.scheduling.shape import need_suffixes

_RESERVE, _RELEASE = LinkStep("reserve"), LinkStep("release")
_PLUGGED = "network-vif-plugged"


def follow(
    instance: Instance, attempts: list[Attempt], evidence: GuestEvidence, now: float
) -> Actions:
    """Store the step that each link needs next."""
    stored = evidence.links
    if not (stored or instance.has_links):
        return []
    if instance.deleting:
        if not instance.delete_ordered or why_deletion_waits(instance, attempts, evidence, now):
            return []
        return [SaveLink(_with_step(each, _RELEASE)) for each in stored if each.step != _RELEASE]
    old, wanted = {each.name: each for each in stored}, {e.name: e for e in _wanted(instance)}
    actions: Actions = []
    for name, link in (wanted | old).items():
        if name in wanted and link.step != _RELEASE:
            link = _next(link, instance, attempts, evidence)
        else:
            link = _with_step(link, _RELEASE)
        if link != old.get(name):
            actions.append(SaveLink(link))
    return actions


def are_reserved(instance: Instance, evidence: GuestEvidence) -> bool:
    """Only then is it known what its ports need of a host."""
    if not instance.has_links:
        return True
    reserved = {each.name for each in evidence.links if each.reserved}
    return all(each.name in reserved for each in _wanted(instance))


def are_connected(evidence: GuestEvidence, host: str | None) -> bool:
    return all((at := each.on(host)) and at.is_usable for each in evidence.links)


def refusal(evidence: GuestEvidence, host: str | None, only: str = "") -> Failure | None:
    """Why this host, which has not been told of a link yet, never will be."""
    for link in evidence.links:
        at = link.on(host)
        is_first = at and not at.is_usable and link.step == LinkStep("connect", at.host)
        is_meant = only in ("", link.name) and (link.step == _RESERVE or is_first)
        if is_meant and link.failure and link.failure.refused:
            return _told(link, link.failure)
    return None


def fail_refused_tasks(attempts: list[Attempt], evidence: GuestEvidence) -> Actions:
    """A move or an evacuation then goes on as if its destination had failed."""
    return [
        SaveAttempt(
            replace(each, task_progress=TaskProgress(task.id, "failed", no.reason, no.detail))
        )
        for each in attempts
        if isinstance(task := each.task, ReceiveTask | StandByTask) and not each.task_progress
        if (no := refusal(evidence, each.host))
    ]


def holdup(evidence: GuestEvidence) -> Failure | None:
    return next((_told(each, each.failure) for each in evidence.links if each.failure), None)


def why_not_attached(wish: VolumeWish, evidence: GuestEvidence, now: float) -> Failure | None:
    """Its service refuses, or has been away for too long. Either way its host was not told."""
    if (link := link_of(wish, evidence)) is None or link.failure is None:
        return None
    since, at = max(wish.asked_at, evidence.restart.at), link.on(wish.host)
    if now - since > parse_duration(evidence.config.build_timeout) and not (at and at.is_usable):
        return _told(link, link.failure)
    return refusal(evidence, wish.host, link.name)


def link_of(wish: VolumeWish, evidence: GuestEvidence) -> OutsideLink | None:
    return next((each for each in evidence.links if each.name == wish.volume.id), None)


def must_wait(
    link: OutsideLink, instance: Instance | None, evidence: GuestEvidence, now: float
) -> bool:
    """A step from a restored database could take a port from a guest that runs elsewhere."""
    left = link.step.host if link.step and link.step.name == "disconnect" else None
    is_unheard = left and evidence.host(left) and not evidence.reports.has_listed(left)
    if is_unheard and evidence.awaits_agents(now):
        return True
    if instance is None or link.step == _RELEASE:
        return False
    if instance.status == "ACTIVE" and _may_have_moved_on(link, evidence, now):
        return True
    return any(evidence.unheard_hosts(instance))


def _may_have_moved_on(link: OutsideLink, evidence: GuestEvidence, now: float) -> bool:
    """To a host that the link knows nothing of, and from which this step would take it."""
    if link.step is None or link.step.name not in ("connect", "activate"):
        return False
    if not (running := evidence.running_on):
        return evidence.awaits_lists(now)
    strangers = (each for each in running if evidence.host(each) and not link.on(each))
    return link.step.host not in running and any(strangers)


def awaits_plug(link: OutsideLink, instance: Instance) -> LinkOnHost | None:
    """Where its port has yet to be plugged, so that the guest may run."""
    waits = link.network and link.network.wait_for_plug and link.handle not in instance.plugged
    return link.on(instance.host) if waits and instance.status == "BUILD" else None


def heard(name: str, status: str, link: OutsideLink, instance: Instance) -> Actions:
    """Of Neutron's events, only one is acted on. Two more are worth telling."""
    if (name, status) == (_PLUGGED, "completed"):
        if instance.tried and awaits_plug(link, instance):
            return [SaveLink(replace(link, announced=True))]
        return _plugged(link, instance, AddEvent(name))
    if (name, status) == (_PLUGGED, "failed"):
        return [AddEvent(name, "warning", f"port {link.handle} could not be plugged")]
    if name == "network-vif-deleted" and not link.is_ending:
        return [AddEvent(name, "warning", f"port {link.handle} was deleted; its NIC is dead")]
    return []


def found_plugged(host: str, link: OutsideLink, instance: Instance) -> Actions:
    why = f"no event came, but port {link.handle} is plugged"
    event = AddEvent(_PLUGGED) if link.announced else AddEvent(_PLUGGED, "warning", why)
    return _plugged(link, instance, event) if instance.host == host else []


def _plugged(link: OutsideLink, instance: Instance, event: AddEvent) -> Actions:
    if not awaits_plug(link, instance):
        return []
    return [SaveInstance(replace(instance, plugged=(*instance.plugged, link.handle))), event]


def failed(link: OutsideLink, failure: StepFailure) -> Actions:
    return [] if link.failure == failure else [SaveLink(replace(link, failure=failure))]


def reserved(link: OutsideLink, answer: OutsideLink, instance: Instance) -> Actions:
    """What a port needs is known only once it exists."""
    link = replace(_done(link), reserved=True, handle=answer.handle, network=answer.network)
    actions: Actions = [SaveLink(link)]
    if request := instance.request:
        networks = list(request.networks)
        if link.network:
            networks[int(link.name)] = link.network
        request = replace(request, networks=tuple(networks))
        actions.append(SaveInstance(replace(instance, request=request)))
    return actions


def connected(link: OutsideLink, answer: LinkOnHost, host: Host) -> Actions:
    if lacking := [each for each in answer.abilities if each not in host.tree.abilities]:
        detail = f"the agent on {host.name} lacks the ability {', '.join(lacking)}"
        return failed(link, StepFailure("the host cannot plug it", detail, True, True))
    return [SaveLink(_with(_done(link), replace(answer, outdated=False)))]


def made(link: OutsideLink) -> Actions:
    """For a step whose answer says only that it is done."""
    assert link.step is not None
    host = link.step.host
    if link.step == _RELEASE:
        return [RemoveLink(link)]
    if link.step.name == "activate":
        there = (replace(e, used_on=None) if e.host == host else e for e in link.connections)
        return [SaveLink(replace(_done(link), active_on=host, connections=tuple(there)))]
    others = tuple(each for each in link.connections if each.host != host)
    return [SaveLink(replace(_done(link), connections=others))]


def _wanted(instance: Instance) -> Iterator[OutsideLink]:
    if not (instance.request and instance.holds_attachments):
        return
    networks = zip(instance.request.networks, instance.macs, strict=True)
    for position, (network, mac) in enumerate(networks):
        if network.id:
            yield OutsideLink(instance.id, str(position), network=network, mac=mac)
    yield from (OutsideLink(instance.id, e.id, volume=e) for e in instance.held_volumes if e.id)


def _next(
    link: OutsideLink, instance: Instance, attempts: list[Attempt], evidence: GuestEvidence
) -> OutsideLink:
    """Where the guest is comes first, so that trouble with another host cannot cut it off."""
    if not link.reserved:
        return _with_step(link, _RESERVE)
    if (found := evidence.host(_home(link, instance))) and not link.on(found.id):
        link = _turned_up(link, found, evidence)
    needed = {
        host.id: _as_needed(link, each, host, evidence)
        for each in attempts
        if (each.owns_claim or each.task) and (host := evidence.host(each.host))
    }
    if home := needed.get(_home(link, instance) or ""):
        if not home.is_usable or home.outdated:
            return _with_step(_with(link, home), LinkStep("connect", home.host))
        if link.active_on != home.host:
            return _with_step(replace(link, active_on=None), LinkStep("activate", home.host))
    may_run = (e.host for e in attempts if e.order and e.may_start and not e.evacuated)
    kept = {*needed, *evidence.running_on, *may_run}
    for at in link.connections:
        if at.host not in kept and at.used_on not in kept:
            link = _with(link, replace(at, network=None, volume=None))
            active_on = None if link.active_on == at.host else link.active_on
            return _with_step(replace(link, active_on=active_on), LinkStep("disconnect", at.host))
    for at in needed.values():
        if not at.is_usable or at.outdated:
            return _with_step(_with(link, at), LinkStep("connect", at.host))
    return _with_step(link, None)


def _turned_up(link: OutsideLink, host: Host, evidence: GuestEvidence) -> OutsideLink:
    """On a host that replaced its own, or by virsh. So it is still defined as it was before."""

    def now(at: LinkOnHost) -> LinkOnHost:
        if at.host_name == host.name and evidence.host(at.host) is None:
            return replace(at, host=host.id)
        if at.used_on or (at.volume and at.volume.remote and at.volume.remote.initiator):
            return replace(at, volume=None, used_on=host.id)
        return at

    return replace(link, connections=tuple(map(now, link.connections)))


def _home(link: OutsideLink, instance: Instance) -> str | None:
    """The host whose guest has it, or is about to run with it."""
    request, wish, evacuation = instance.request, instance.wish, instance.evacuation
    is_attached = link.network or (request and link.volume in request.volumes)
    if instance.status != "ACTIVE" or not is_attached:
        return None
    if evacuation and evacuation.is_taking_over:
        return evacuation.to
    if isinstance(wish, MoveWish) and wish.trip and wish.trip.stage == "keeping":
        return wish.trip.keeper
    return instance.host


def _as_needed(
    link: OutsideLink, attempt: Attempt, host: Host, evidence: GuestEvidence
) -> LinkOnHost:
    old = link.on(host.id) or LinkOnHost(host.id, host.name)
    if link.network is None:
        return old
    suffixes = need_suffixes(int(link.name), link.network)
    providers = tuple(attempt.ports[each] for each in suffixes if each in attempt.ports)
    said = evidence.progress if evidence.sender == host.id else None
    function = said.functions.get(int(link.name)) if said else None
    new = replace(old, providers=providers or old.providers, function=function or old.function)
    return old if new == old else replace(new, outdated=True)


def _with(link: OutsideLink, at: LinkOnHost) -> OutsideLink:
    if link.on(at.host) is None:
        return replace(link, connections=(*link.connections, at))
    return replace(
        link, connections=tuple(at if e.host == at.host else e for e in link.connections)
    )


def _with_step(link: OutsideLink, step: LinkStep | None) -> OutsideLink:
    return link if link.step == step else replace(link, step=step, failure=None)


def _done(link: OutsideLink) -> OutsideLink:
    return _with_step(link, None)


def _told(link: OutsideLink, failure: StepFailure) -> Failure:
    step: Step = "networking" if link.network else "block_device_mapping"
    return Failure(step, f"{link.label}: {failure.reason}", failure.detail, failure.elsewhere)
