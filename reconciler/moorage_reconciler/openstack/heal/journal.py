"""Writing to a cloud's Placement, with a local journal that is written first.

The two cannot share a transaction. So an intent is made durable, the write is sent, and the intent
becomes journal entries. After a crash or a lost answer, what Placement holds says which it was.
Ports are rebound before the claim is written, and are put back if it is not.
"""

import contextlib
from collections.abc import Iterable, Sequence
from http import HTTPStatus

from msgspec.structs import replace

from moorage_reconciler.heal.findings import Finding, ProviderLookup, same_claim
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.consumer import Consumer
from moorage_reconciler.model.errors import Stale
from moorage_reconciler.model.healing import HOLDS, Hold
from moorage_reconciler.model.journal import JOURNAL
from moorage_reconciler.model.plan import ConsumerEdit, Plan, PortEdit, usage_shifts
from moorage_reconciler.model.provider import PROVIDERS, PROVIDERS_BY_NAME, Provider
from moorage_reconciler.openstack.clients.neutron import Neutron
from moorage_reconciler.openstack.clients.placement import CONCURRENT_UPDATE, Placement
from moorage_reconciler.openstack.clients.session import CloudError, CloudRefused
from moorage_reconciler.openstack.heal.reservations import Reservations
from moorage_reconciler.openstack.judge.reserved import reserved_for_tenant
from moorage_reconciler.openstack.records import INTENTS, SIGHTINGS, Intent

_LATEST_ARRIVAL_SECONDS = 900.0
"""For this long, a write whose answer was lost may still be on its way."""


class NotWritten(CloudError):
    """The write failed, and the cloud holds what it held before."""

    def __init__(self, cause: CloudError) -> None:
        super().__init__(str(cause))
        self.may_pass = (
            not isinstance(cause, CloudRefused)
            or cause.code == CONCURRENT_UPDATE
            or cause.status == HTTPStatus.PRECONDITION_FAILED
        )


class CloudWriter:
    def __init__(self, state: Ledger, placement: Placement) -> None:
        self._state = state
        self._placement = placement
        self._neutron = Neutron(placement.api.session)
        self.reservations = Reservations(state, placement)

    async def write(
        self,
        group: Sequence[Finding],
        run: str,
        who: str,
        provider: ProviderLookup,
        undoes: str | None = None,
    ) -> None:
        """Make these repairs in one write. Raises Stale or NotWritten if it was not made.

        Any other CloudError leaves the outcome open, for `settle` to find out.
        """
        now = self._state.clock()
        intent = Intent(tuple(each.journalled(now, run, who, each.plan) for each in group), undoes)
        # Contents too: a consumer's generation restarts after a release.
        for edit in _edits(intent):
            if await self._placement.consumer(edit.uuid) != edit.before:
                raise Stale("its claim changed during the run")
        earlier = self._state.fleet.get(INTENTS, INTENTS.key(intent))
        await self._state.write(lambda draft: _intend(draft, intent, provider))
        try:
            await self._carry_out(intent, earlier, provider)
        finally:
            await self.reservations.put_back()

    async def _carry_out(
        self, intent: Intent, earlier: Intent | None, provider: ProviderLookup
    ) -> None:
        ports: list[PortEdit] = []
        edits = [edit for edit in _edits(intent) if not same_claim(edit.before, edit.after)]
        sent = False
        try:
            for port in (port for entry in intent.entries for port in entry.plan.ports):
                ports.append(port)
                await self._neutron.rebind(port)
            if sent := bool(edits):
                await self._write_claims(edits, provider)
        except Stale:
            await self._give_up(intent, earlier, ports[:-1])
            raise
        except CloudError as error:
            if not sent or isinstance(error, CloudRefused):
                await self._give_up(intent, earlier, ports)
            elif await self._settle(intent):
                return
            else:
                await self._unbind(ports)
            raise NotWritten(error) from error
        await self._state.write(lambda draft: _journal(draft, intent))

    async def _write_claims(self, edits: Sequence[ConsumerEdit], provider: ProviderLookup) -> None:
        claims = [_claim(edit) for edit in edits]
        reserved = {
            uuid: found
            for (uuid, name), more in usage_shifts(edits).items()
            if more > 0 and (found := provider(uuid)) and name in reserved_for_tenant(found)
        }
        if reserved:
            await self.reservations.lift_and_write(reserved.values(), claims)
        else:
            await self._placement.write(claims)

    async def _give_up(
        self, intent: Intent, earlier: Intent | None, ports: Sequence[PortEdit]
    ) -> None:
        await self._unbind(ports)
        # An earlier try that is still on its way may be the very reason.
        await self._state.write(lambda draft: _withdraw(draft, intent, earlier))

    async def _unbind(self, ports: Sequence[PortEdit]) -> None:
        for port in ports:
            with contextlib.suppress(Stale):  # It was never rebound, or is no longer ours.
                await self._neutron.rebind(port.inverse())

    async def settle(self) -> list[str]:
        """Find out what became of interrupted writes. Returns the runs of those that were made."""
        intents = list(self._state.fleet.all(INTENTS))
        return [each.entries[0].run for each in intents if await self._settle(each, ports_too=True)]

    async def _settle(self, intent: Intent, ports_too: bool = False) -> bool:
        edits = _edits(intent)
        held = [await self._placement.consumer(edit.uuid) for edit in edits]
        if held == [edit.before for edit in edits]:
            rebound = ports_too and await self._journal_ports(intent)
            if self._state.clock() - intent.entries[0].at > _LATEST_ARRIVAL_SECONDS:
                await self._state.write(lambda draft: _withdraw(draft, intent, None))
            return rebound
        made = all(map(same_claim, held, (edit.after for edit in edits)))
        if not made:  # Keep the old body all the same. An undo compares before it restores.
            doubt = "; the write was interrupted, and the claim has changed since"
            entries = tuple(replace(each, why=each.why + doubt) for each in intent.entries)
            intent = replace(intent, entries=entries)
        await self._state.write(lambda draft: _journal(draft, intent))
        return made

    async def _journal_ports(self, intent: Intent) -> bool:
        """The claims are as they were, but ports may have been rebound before the crash."""
        made, rest = [], []
        for entry in intent.entries:
            plan = entry.plan
            if ports := [
                each for each in plan.ports if await self._neutron.has(each.uuid, each.after)
            ]:
                same = tuple(replace(edit, after=edit.before) for edit in plan.consumers)
                why = f"{entry.why}; the run was interrupted, and only its ports were changed"
                made.append(replace(entry, why=why, plan=Plan((), same, tuple(ports))))
            rest.append(replace(entry, plan=replace(plan, ports=())))

        def note(draft: Draft) -> None:
            _journal(draft, replace(intent, entries=tuple(made)))
            draft.put(INTENTS, replace(intent, entries=tuple(rest)))

        if made:
            await self._state.write(note)
        return bool(made)


def _edits(intent: Intent) -> list[ConsumerEdit]:
    return [edit for entry in intent.entries for edit in entry.plan.consumers]


def _claim(edit: ConsumerEdit) -> tuple[Consumer, int | None]:
    if edit.before is None:
        assert edit.after is not None
        return edit.after, None
    return edit.after or replace(edit.before, allocations=()), edit.before.generation


def _intend(draft: Draft, intent: Intent, provider: ProviderLookup) -> None:
    draft.put(INTENTS, intent)
    sides = (side for edit in _edits(intent) for side in (edit.before, edit.after) if side)
    uuids = {row.provider for side in sides for row in side.allocations}
    _remember_names(draft, filter(None, map(provider, uuids)))


def _remember_names(draft: Draft, providers: Iterable[Provider]) -> None:
    """So that the history reads well without the cloud."""
    for provider in providers:
        for namesake in draft.find(PROVIDERS_BY_NAME, provider.name):
            draft.delete(PROVIDERS, namesake.uuid)
        draft.put(PROVIDERS, Provider(provider.uuid, provider.name, provider.uuid))


def _withdraw(draft: Draft, intent: Intent, earlier: Intent | None) -> None:
    draft.delete(INTENTS, INTENTS.key(intent))
    if earlier is not None:
        draft.put(INTENTS, earlier)


def _journal(draft: Draft, intent: Intent) -> None:
    draft.delete(INTENTS, INTENTS.key(intent))
    for entry in intent.entries:
        draft.append(JOURNAL, entry)
        for edit in entry.plan.consumers:
            draft.delete(SIGHTINGS, edit.uuid)
            if intent.undoes:
                hold = Hold(edit.uuid, intent.undoes, entry.who, entry.at, entry.guest_name)
                draft.put(HOLDS, hold)
