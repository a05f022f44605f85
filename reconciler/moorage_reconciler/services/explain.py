"""Answering `explain` and `capacity`. Neither writes, so any fleet will do, a cloud's too."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from moorage_common.wire.capacity import Capacity, CapacityQuestion
from moorage_common.wire.explain import ExplainQuestion, Explanation
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.evidence import HostEvidence
from moorage_reconciler.model.fleet import Fleet, Steps
from moorage_reconciler.planning.capacity import capacity_for_query
from moorage_reconciler.planning.capacity_moves import Evacuator, guests_on, roots_called
from moorage_reconciler.planning.explain import explain_query
from moorage_reconciler.planning.explain_hosts import Roster
from moorage_reconciler.search.explain_probe import probe_of
from moorage_reconciler.search.query import Query


class Explainer:
    def __init__(
        self,
        read_query: Callable[[str], Query],
        evidence: Mapping[str, HostEvidence],
        clock: Callable[[], float],
    ) -> None:
        self._read_query = read_query
        self._evidence = evidence
        self._clock = clock

    def explain(self, fleet: Fleet, question: ExplainQuestion) -> Steps[Explanation]:
        if question.query is None:
            raise Invalid("give one of query, flavor and instance")
        query = self._read_query(question.query)
        return (yield from explain_query(fleet, query, self._evidence, self._clock()))

    def capacity(self, fleet: Fleet, question: CapacityQuestion) -> Steps[Capacity]:
        query = None if question.query is None else self._read_query(question.query)
        probe = yield from probe_of(fleet)
        roster = Roster(probe.fleet, self._evidence, self._clock())
        leaving, evacuation = set[str](), None
        if question.without:
            leaving = roots_called(fleet, roster, question.without)
            guests = guests_on(fleet, leaving)
            evacuator = Evacuator(probe, roster, leaving)
            evacuation = yield from evacuator.evacuate(question.without, guests)
        if query:
            answer = yield from capacity_for_query(probe, roster, query, leaving)
        elif evacuation:
            answer = Capacity(None, None, evacuation.text)
        else:
            raise Invalid("give a query, a flavor or without")
        return replace(answer, without=evacuation)
