"""Putting a reconciler together around a ledger."""

import functools
from collections import Counter

import structlog
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from moorage_common.durations import parse_duration
from moorage_common.local import default_state_dir
from moorage_common.wire.heal import HealReport
from moorage_reconciler.access.auth import Authenticator
from moorage_reconciler.access.rate_limits import RateLimited
from moorage_reconciler.advice.attention import AttentionService
from moorage_reconciler.advice.loss_watch import loss_metrics, watch_losses
from moorage_reconciler.advice.planner import MovePlanner
from moorage_reconciler.advice.service import Explainer
from moorage_reconciler.api.dispatch import Dispatcher
from moorage_reconciler.api.monitoring import Monitoring
from moorage_reconciler.api.placement.server import PlacementApi
from moorage_reconciler.api.v1.cloud import CloudRoutes
from moorage_reconciler.api.v1.explain import ExplainRoutes, query_from
from moorage_reconciler.api.v1.find import FindRoutes
from moorage_reconciler.api.v1.first_boot import FirstBootRoutes
from moorage_reconciler.api.v1.heal import HealRoutes
from moorage_reconciler.api.v1.hosts import HostRoutes
from moorage_reconciler.api.v1.overview import OverviewRoutes
from moorage_reconciler.api.v1.plans import PlanRoutes
from moorage_reconciler.api.v1.server import V1Api
from moorage_reconciler.api.v1.sync import SyncRoutes
from moorage_reconciler.api.v1.tokens import EnrolmentRoutes, TokenRoutes
from moorage_reconciler.app.launch import add_launch, catalogue_routes
from moorage_reconciler.app.parts import Job, Parts
from moorage_reconciler.heal.acceptances import Acceptances
from moorage_reconciler.heal.consumer_uuids import UuidNormalizer
from moorage_reconciler.heal.healer import Healer
from moorage_reconciler.heal.journal import Journal
from moorage_reconciler.heal.runs import Runs
from moorage_reconciler.hosts.metrics import host_metrics
from moorage_reconciler.hosts.operations import HostService
from moorage_reconciler.hosts.sync import SyncService
from moorage_reconciler.hosts.views import TreeReader
from moorage_reconciler.ledger.metrics import ledger_metrics
from moorage_reconciler.openstack.heal.periodic import PeriodicCloudHeal
from moorage_reconciler.openstack.transfer.importing import Importer

_SWEEP_SECONDS = 10.0

log = structlog.get_logger()


def build(parts: Parts, authenticator: Authenticator) -> Dispatcher:
    ledger = parts.ledger
    parts.routes += [
        TokenRoutes(ledger),
        EnrolmentRoutes(ledger),
        ExplainRoutes(ledger, Explainer(query_from, parts.evidence, ledger.clock)),
    ]
    parts.metrics.append(ledger_metrics(ledger))
    _add_hosts(parts)
    healer = _add_heal(parts)
    add_launch(parts)
    _add_advice(parts, healer)
    _add_cloud(parts)
    return _dispatcher(parts, authenticator)


def build_standby(parts: Parts, authenticator: Authenticator) -> Dispatcher:
    """It is sent only GETs. Those of these routes must need the ledger alone, and no evidence."""
    ledger = parts.ledger
    parts.routes += [TokenRoutes(ledger), catalogue_routes(parts), FirstBootRoutes(ledger)]
    return _dispatcher(parts, authenticator)


def _add_hosts(parts: Parts) -> None:
    sync = SyncService(parts.ledger, parts.evidence, parts.witnesses)
    service = HostService(parts.ledger, parts.evidence, sync)
    reader = TreeReader(parts.ledger, parts.evidence, sync)
    parts.routes += [SyncRoutes(parts.ledger, sync), HostRoutes(service, reader)]
    parts.routes.append(FindRoutes(parts.ledger, parts.evidence))
    parts.jobs.append(Job("vanished devices", lambda: _SWEEP_SECONDS, service.sweep))
    parts.metrics.append(host_metrics(parts.ledger, parts.evidence))


def _add_heal(parts: Parts) -> Healer:
    ledger = parts.ledger
    journal = Journal(ledger, parts.evidence)
    healer = Healer(
        ledger, parts.evidence, lambda: parts.config.heal, Runs(ledger), parts.link_services
    )
    acceptances = Acceptances(ledger, healer.preview)
    parts.routes.append(HealRoutes(healer, journal, acceptances))
    parts.workers.append(UuidNormalizer(ledger).work)
    parts.metrics.append(healer.metrics.gather)

    async def heal() -> None:
        # Before the run, so that even a run larger than the limit can be undone until the next.
        await journal.trim(parts.config.heal.journal_entries)
        await acceptances.forget_lapsed()
        if parts.config.heal.periodic:
            _log_heal(await healer.heal_unattended())

    parts.jobs.append(Job("heal", lambda: parse_duration(parts.config.heal.interval), heal))
    return healer


def _log_heal(report: HealReport) -> None:
    repaired = Counter[str](each.action for each in report.findings if each.outcome == "done")
    left = Counter(each.kind for each in report.findings if each.standing != "ok")
    if repaired:
        log.info("healed", run=report.run, **repaired)
    if left:
        log.warning(
            "heal left findings; `moorage heal` shows them",
            run=report.run,
            notes=report.notes,
            **left,
        )


def _add_advice(parts: Parts, healer: Healer) -> None:
    planner = MovePlanner(query_from, parts.evidence, parts.ledger.clock)
    losses = watch_losses(parts.ledger, planner)
    attention = AttentionService(parts.ledger, parts.evidence, healer.preview, losses)
    parts.routes.append(PlanRoutes(parts.ledger, planner))
    parts.routes.append(OverviewRoutes(parts.ledger, parts.evidence, attention))
    parts.workers += [losses.work, *attention.workers]
    parts.metrics.append(functools.partial(loss_metrics, losses))


def _add_cloud(parts: Parts) -> None:
    state_dir = parts.state_dir or default_state_dir()
    periodic = PeriodicCloudHeal(state_dir, parts.witnesses, parts.ledger.clock)
    importer = Importer(parts.ledger)
    parts.routes.append(CloudRoutes(parts.ledger, importer, periodic.witnesses))
    parts.workers.append(importer.work)
    parts.metrics.append(periodic.metrics)
    parts.jobs.append(
        Job(
            "cloud heal",
            lambda: parse_duration(parts.config.openstack.interval),
            lambda: periodic.run(parts.config.openstack, parts.config.heal),
        )
    )


def _placement(parts: Parts, authenticator: Authenticator) -> ASGIApp:
    if (conf := parts.placement_conf) is None:
        return PlacementApi(parts.ledger, authenticator)
    api = PlacementApi(parts.ledger, authenticator, conf.settings, conf.policy)
    return CORSMiddleware(api, **conf.settings.cors) if conf.settings.cors else api


def _dispatcher(parts: Parts, authenticator: Authenticator) -> Dispatcher:
    authenticator = RateLimited(authenticator, lambda: parts.config.rate_limits, parts.ledger.clock)
    return Dispatcher(
        _placement(parts, authenticator),
        V1Api(parts.routes, authenticator, parts.ledger),
        Monitoring(parts.ledger, authenticator, parts.metrics),
        parts.nova_events,
    )
