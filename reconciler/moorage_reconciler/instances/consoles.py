"""Relaying consoles between users and agents. Sessions are held in memory, and end with it."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

from msgspec.structs import replace

from moorage_common.durations import parse_duration
from moorage_common.typed import as_id
from moorage_common.wire import console as wire
from moorage_reconciler.instances.apply import apply
from moorage_reconciler.instances.console_session import (
    ABSENCE_SECONDS,
    NO_ANSWER,
    PICK_UP_SECONDS,
    ConsoleSession,
)
from moorage_reconciler.instances.instances import find_instance
from moorage_reconciler.instances.lifecycle.actions import AddEvent
from moorage_reconciler.instances.lifecycle.power import power_state
from moorage_reconciler.instances.refusals import is_built, why_unable, with_state
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ids import new_uuid
from moorage_reconciler.model.errors import Conflict, NotFound, Throttled
from moorage_reconciler.model.instance import Instance
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller

_SWEEP_SECONDS = 1.0
_GONE = "there is no such console session; it has ended, or the reconciler has restarted"
_STOPPING = wire.ConsoleEnd("The reconciler is stopping.", failed=True)


class ConsoleService:
    def __init__(
        self, tracker: Tracker, stopping: asyncio.Event, tell_host: Callable[[str], None]
    ) -> None:
        self._tracker, self._ledger, self._stopping = tracker, tracker.ledger, stopping
        self._sessions: dict[str, ConsoleSession] = {}
        """One that has ended stays a while, for both sides to hear why."""
        self._open: dict[str, list[ConsoleSession]] = {}
        """By host."""
        self._tell_host = tell_host

    def calls(self, host: str) -> tuple[wire.ConsoleCall, ...]:
        return tuple(each.call for each in self._open.get(host, ()))

    def open_sessions(self) -> list[ConsoleSession]:
        return [each for sessions in self._open.values() for each in sessions]

    async def read_log(
        self, caller: Caller, project: str, ref: str, lines: int | None
    ) -> wire.ConsoleText:
        instance = find_instance(self._ledger.fleet, caller, Action.READ_LOG, project, ref)
        session = self._begin(caller, instance, self._host_of(instance, log=True), log=True)
        try:
            await session.until(lambda: False, PICK_UP_SECONDS)
        finally:
            self._finish(session, NO_ANSWER)
            self._sessions.pop(session.call.session, None)
        if session.end and session.end.failed:
            raise _refusal(session.end, caller)
        whole = session.output.data
        tail = b"\n".join(whole.split(b"\n")[-lines - whole.endswith(b"\n") :]) if lines else whole
        return wire.ConsoleText(tail.decode(errors="replace"), len(tail) < session.output.end)

    async def open(self, caller: Caller, project: str, ref: str, force: bool) -> wire.ConsoleView:
        instance = find_instance(self._ledger.fleet, caller, Action.OPEN_CONSOLE, project, ref)
        host = self._host_of(instance, log=False)
        for other in self.open_sessions():
            if other.call.instance == instance.id and not other.call.log:
                if not force:
                    message = "its console is open already; --force ends that session"
                    raise Conflict(message, code="CONSOLE_IN_USE")
                self._finish(other, wire.ConsoleEnd("Another session took over.", failed=True))
        session = self._begin(caller, instance, host, log=False)
        try:
            await session.until(lambda: session.link, PICK_UP_SECONDS)
            if session.end or not session.link:
                raise _refusal(session.end or NO_ANSWER, caller)
            opened = AddEvent("instance.console.open", detail=f"by {session.user}")
            await self._ledger.write(functools.partial(self._add_event, instance.id, opened))
        except BaseException:
            self._finish(session, NO_ANSWER)
            raise
        session.is_recorded = True
        return wire.ConsoleView(session.call.session, instance.id, self._idle())

    async def from_user(
        self, caller: Caller, project: str, ref: str, id: str, asked: wire.ConsoleExchange
    ) -> wire.ConsoleAnswer:
        session = self._of_user(caller, project, ref, id)
        answer = await session.from_user(asked, self._ledger.clock())
        if answer.end and not caller.is_admin:
            return replace(answer, end=replace(answer.end, detail=""))
        return answer

    def close(self, caller: Caller, project: str, ref: str, id: str) -> None:
        self._finish(self._of_user(caller, project, ref, id), wire.ConsoleEnd("Its user left."))

    async def from_host(self, asked: wire.HostConsoleExchange) -> wire.ConsoleAnswer:
        session = self._sessions.get(asked.session)
        if session is None or session.host != asked.host_id:
            raise NotFound(_GONE)
        session.link = session.link or asked.link
        if session.link != asked.link:
            self._finish(session, wire.ConsoleEnd("The agent on its host restarted.", failed=True))
            raise NotFound(_GONE)
        session.take_output(asked.exchange, self._ledger.clock())
        if asked.end:
            self._finish(session, asked.end)
        return await session.answer_host(asked.exchange)

    async def work(self) -> None:
        try:
            while not self._stopping.is_set():
                await self.sweep()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SWEEP_SECONDS):
                        await self._stopping.wait()
        finally:
            for session in self.open_sessions() if self._stopping.is_set() else ():
                self._finish(session, _STOPPING)

    async def sweep(self) -> None:
        now = self._ledger.clock()
        for id, session in list(self._sessions.items()):
            if end := session.why_over(now, self._idle()):
                self._finish(session, end)
            if session.end and session.is_recorded:
                session.is_recorded, end = False, session.end
                event = AddEvent(
                    "instance.console.close", detail=f"{end.reason} {end.detail}".strip()
                )
                await self._ledger.write(
                    functools.partial(self._add_event, session.call.instance, event)
                )
            if session.end and now - session.used_at > ABSENCE_SECONDS:
                self._sessions.pop(id, None)

    def _host_of(self, instance: Instance, *, log: bool) -> str:
        """Unless it cannot give the console just now."""
        evidence = self._tracker.evidence(self._ledger.fleet, instance.id)
        host, now = evidence.host(instance.host), self._ledger.clock()
        power = power_state(instance, evidence, now)
        refusal = functools.partial(with_state, instance, power)
        if host is None or (evidence.domain_on(host.id) is None and instance.status != "ACTIVE"):
            raise refusal(f"the instance is {instance.status}, and has no guest", "INVALID_STATE")
        is_offered = is_built(instance, evidence) and wire.CONSOLE in host.tree.abilities
        if not (is_offered or wire.ADOPTED_CONSOLE in host.tree.abilities):
            why = why_unable(instance, evidence, wire.CONSOLE)
            raise refusal(f"cannot give its console: {why}", "HOST_UNABLE")
        if evidence.is_lost(host.id, now):
            raise refusal("its host is silent", "HOST_SILENT")
        if power == "shutoff" and not (log or instance.wish):  # In a reboot it is off for a moment.
            raise refusal("the instance is shut off; its log can still be read", "INVALID_STATE")
        return host.id

    def _begin(self, caller: Caller, instance: Instance, host: str, *, log: bool) -> ConsoleSession:
        config, others = self._tracker.config().console, self.open_sessions()
        limits = {
            "this project has": (
                sum(e.project == instance.project for e in others),
                config.per_project,
            ),
            "its host has": (len(self.calls(host)), config.per_host),
            "the reconciler has": (len(others), config.total),
        }
        for whose, (count, most) in limits.items():
            if count >= most:
                message = f"{whose} {most} consoles open, which is the limit"
                raise Throttled(message, code="TOO_MANY_CONSOLES", retry_after=5)
        call = wire.ConsoleCall(new_uuid(), instance.id, log)
        now = self._ledger.clock()
        session = ConsoleSession(call, instance.project, host, caller.principal, now)
        self._sessions[call.session] = session
        self._open.setdefault(host, []).append(session)
        if self._stopping.is_set():
            self._finish(session, _STOPPING)
        self._tell_host(host)
        return session

    def _finish(self, session: ConsoleSession, end: wire.ConsoleEnd) -> None:
        if session.end is None:
            session.end, session.used_at = end, self._ledger.clock()
            self._open[session.host].remove(session)
            if not self._open[session.host]:
                del self._open[session.host]
            session.announce()

    def _of_user(self, caller: Caller, project: str, ref: str, id: str) -> ConsoleSession:
        """Checked at each exchange, so a session does not outlast its user's right to it."""
        instance = find_instance(self._ledger.fleet, caller, Action.OPEN_CONSOLE, project, ref)
        session = self._sessions.get(as_id(id))
        if not session or (session.call.instance, session.user) != (instance.id, caller.principal):
            raise NotFound(_GONE)
        return session

    def _add_event(self, id: str, event: AddEvent, draft: Draft) -> None:
        apply(draft, [event], self._tracker.evidence(draft, id))

    def _idle(self) -> float:
        return parse_duration(self._tracker.config().console.idle)


def _refusal(end: wire.ConsoleEnd, caller: Caller) -> Conflict:
    detail = f" ({end.detail})" if caller.is_admin and end.detail else ""
    return Conflict(end.reason + detail, code="HOST_SILENT" if end is NO_ANSWER else "NO_CONSOLE")
