"""Wiring for launching."""

from collections.abc import Iterable
from typing import get_args

from moorage_reconciler.advice.applying.draining import DrainSurvey
from moorage_reconciler.advice.applying.runner import PlanRunner
from moorage_reconciler.advice.applying.service import ApplyingService
from moorage_reconciler.advice.planner import MovePlanner
from moorage_reconciler.api.v1.actions import ActionRoutes
from moorage_reconciler.api.v1.applied_plans import AppliedPlanRoutes
from moorage_reconciler.api.v1.catalogue import CatalogueRoutes
from moorage_reconciler.api.v1.consoles import ConsoleRoutes
from moorage_reconciler.api.v1.evacuation import EvacuationRoutes
from moorage_reconciler.api.v1.explain import query_from
from moorage_reconciler.api.v1.first_boot import FirstBootRoutes
from moorage_reconciler.api.v1.groups import GroupRoutes
from moorage_reconciler.api.v1.instances import InstanceRoutes
from moorage_reconciler.api.v1.moves import MoveRoutes
from moorage_reconciler.api.v1.owners import OwnerRoutes
from moorage_reconciler.api.v1.sync import BuildRoutes
from moorage_reconciler.app.parts import Job, Parts
from moorage_reconciler.app.sources import add_sources
from moorage_reconciler.instances.adoption import AdoptionService
from moorage_reconciler.instances.builds import BuildService
from moorage_reconciler.instances.catalogue import Catalogue
from moorage_reconciler.instances.evacuation.evacuator import Evacuator
from moorage_reconciler.instances.evacuation.service import EvacuationService
from moorage_reconciler.instances.groups.service import GroupService
from moorage_reconciler.instances.instances import InstanceService
from moorage_reconciler.instances.moves.mover import Mover
from moorage_reconciler.instances.moves.service import MoveService
from moorage_reconciler.instances.quotas import QuotaService
from moorage_reconciler.instances.relay import ImageRelay
from moorage_reconciler.instances.scheduler import Scheduler
from moorage_reconciler.instances.tracker import Tracker
from moorage_reconciler.instances.webhook import Announcer
from moorage_reconciler.instances.wishes import WishService
from moorage_reconciler.ledger.metrics import Metric
from moorage_reconciler.model.instance import INSTANCES_BY_STATUS, ORDERS_BY_HOST, Status

_TIDY_SECONDS = 600.0


def add_launch(parts: Parts) -> None:
    ledger = parts.ledger
    tracker = Tracker(ledger, parts.evidence, lambda: parts.config.launch)
    scheduler = Scheduler(tracker, parts.ranking)
    builds = BuildService(tracker, parts.stopping)
    sources = add_sources(parts, tracker)
    instances = InstanceService(tracker, sources, scheduler)
    mover = Mover(tracker, scheduler)
    wishes = WishService(tracker, mover, sources)
    parts.routes += [
        InstanceRoutes(instances, QuotaService(ledger, tracker.config)),
        ActionRoutes(wishes),
        MoveRoutes(MoveService(tracker, wishes, mover)),
        OwnerRoutes(tracker, AdoptionService(tracker)),
        catalogue_routes(parts),
        BuildRoutes(ledger, builds, ImageRelay(ledger, sources.images)),
        ConsoleRoutes(ledger, builds.consoles),
        FirstBootRoutes(ledger),
        GroupRoutes(GroupService(ledger, tracker.caught_up)),
    ]
    parts.workers += [
        scheduler.work,
        mover.work,
        tracker.work,
        tracker.keep_time,
        Announcer(tracker).work,
        builds.release_polls_at_the_end,
        builds.consoles.work,
    ]
    parts.jobs.append(Job("tidy instances", lambda: _TIDY_SECONDS, instances.tidy))

    async def metrics() -> Iterable[Metric]:
        fleet = ledger.fleet
        counts = {s: len(fleet.keys_with(INSTANCES_BY_STATUS, s)) for s in get_args(Status)}
        decisions = {each: scheduler.decisions[each] for each in ("placed", "refused")}
        orders = sum(map(len, fleet.postings(ORDERS_BY_HOST).values()))
        return [
            Metric("instances", "Instances.", counts, "status"),
            Metric("open_orders", "Orders that hosts have yet to finish.", orders),
            Metric("console_sessions", "Open consoles.", len(builds.consoles.open_sessions())),
            Metric("scheduling_decisions", "Decisions made.", decisions, "result", "counter"),
        ]

    _add_evacuation(parts, tracker, scheduler)
    parts.metrics += [metrics, mover.metrics]
    _add_applying(parts, tracker, mover)


def catalogue_routes(parts: Parts) -> CatalogueRoutes:
    return CatalogueRoutes(parts.ledger, Catalogue(parts.ledger, parts.config.sources.in_use))


def _add_applying(parts: Parts, tracker: Tracker, mover: Mover) -> None:
    survey = DrainSurvey(tracker, MovePlanner(query_from, parts.evidence, parts.ledger.clock).drain)
    runner = PlanRunner(survey, mover)
    parts.routes.append(AppliedPlanRoutes(ApplyingService(tracker, survey)))
    parts.workers.append(runner.work)
    parts.jobs.append(Job("tidy plans", lambda: _TIDY_SECONDS, runner.tidy))
    parts.metrics.append(runner.metrics)


def _add_evacuation(parts: Parts, tracker: Tracker, scheduler: Scheduler) -> None:
    evacuator = Evacuator(tracker, scheduler, lambda: parts.config.evacuation)
    service = EvacuationService(tracker, evacuator, lambda: parts.config.evacuation)
    parts.routes.append(EvacuationRoutes(service))
    parts.workers += [evacuator.work, service.work]
    parts.metrics.append(service.metrics)
