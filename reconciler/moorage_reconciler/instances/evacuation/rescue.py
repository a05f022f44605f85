"""Whether a dead host's guest can be restarted on another, and why not.

It goes by the books alone, since a reconciler that has restarted has no report of that host.
"""

from functools import cached_property

from moorage_common.wire.builds import MIGRATE
from moorage_common.wire.migration import GuestProfile
from moorage_reconciler.instances.lifecycle.actions import owner_of
from moorage_reconciler.instances.lifecycle.evidence import GuestEvidence
from moorage_reconciler.instances.moves.verdict import Prospect, Verdict, why_not_at_all
from moorage_reconciler.model.host import Host
from moorage_reconciler.model.instance import Instance, attempts_of
from moorage_reconciler.model.wishes import ResizeWish
from moorage_reconciler.scheduling.shape import boot_image

NOT_OURS = Verdict("blocked", "Moorage did not build it", "start it elsewhere with virsh")
_BRING_BACK = "bring its host back"
_ON_THE_HOST = {
    "snapshots": "it has libvirt snapshots, which only its host knows",
    "saved": "its memory is saved to a file on its host",
}


class Rescue(Prospect):
    """Ask `to` and `best` only about hosts that share its storage."""

    def __init__(self, instance: Instance, evidence: GuestEvidence, now: float) -> None:
        super().__init__(instance, evidence, now)
        if isinstance(instance.wish, ResizeWish):
            self._rows = instance.wish.before

    @cached_property
    def obstacle(self) -> Verdict | None:
        instance, evidence, request = self.instance, self._evidence, self.instance.request
        attempts = attempts_of(evidence.fleet, instance.id)
        owner = owner_of(attempts)
        if instance.launcher != "moorage" or request is None:
            return NOT_OURS
        if instance.status != "ACTIVE" or evidence.claim is None:
            return Verdict("blocked", "it is not active", _BRING_BACK)
        if (image := boot_image(request)) and image.tpm:
            return Verdict("blocked", "the state of its TPM is on its host", _BRING_BACK)
        if self._profile and (why := _ON_THE_HOST.get(self._profile.obstacle or "")):
            return Verdict("blocked", why, _BRING_BACK)
        if not (owner and owner.id):
            why = "Moorage did not put it on that host, so it does not know its directory"
            return Verdict("blocked", why, _BRING_BACK)
        failed = instance.evacuation.failures if instance.evacuation else ()
        known = {*failed, *(each.host for each in attempts)}
        if evidence.claimed_host() != instance.host or not known.issuperset(evidence.listing):
            why = "another host has its domain or its allocation"
            return Verdict("blocked", why, "see `moorage heal`")
        return None

    def to(self, host: Host) -> Verdict:
        if verdict := self.obstacle or self._why_not_on(host):
            return verdict
        assert self.source and self.instance.request
        here, there = self.source.tree.migration, host.tree.migration
        if not (here and there and MIGRATE in host.tree.abilities):
            return Verdict("blocked", "that host does not let guests move", "see its agent.toml")
        networks = tuple(f"{each.kind} {each.source}" for each in self.instance.request.networks)
        verdict = why_not_at_all(GuestProfile(networks=networks), here, there)
        return verdict or self._fit(host, Verdict("cold", shared=True))
