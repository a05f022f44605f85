"""How much a project may have. It is checked in the write that records a request."""

import functools
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import asdict, astuple, replace

from moorage_common.exclusive import is_exclusive
from moorage_common.wire.base import FieldProblem
from moorage_common.wire.catalogue import (
    MOST_CLASS_LIMITS,
    ClassQuota,
    Limits,
    NewQuota,
    QuotaList,
    QuotaView,
    Used,
)
from moorage_common.wire.tokens import ProjectName
from moorage_reconciler.instances.class_usage import ClassUsage, classes_used
from moorage_reconciler.instances.config import DefaultQuota, LaunchConfig, by_class
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.catalogue import QUOTAS, USAGES, ProjectUsage, Quota
from moorage_reconciler.model.consumer import totals
from moorage_reconciler.model.errors import Forbidden, Invalid
from moorage_reconciler.model.fleet import FleetView, Steps, finish
from moorage_reconciler.model.instance import Instance, Size
from moorage_reconciler.model.lookup import projects_in_use

_SPELT = ("instances", "vcpus", "ramMb", "diskGb")
_UNLIMITED = DefaultQuota()


@functools.lru_cache(maxsize=1024)
def check_project(project: str) -> None:
    try:
        msgspec.convert(project, ProjectName)
    except (msgspec.ValidationError, UnicodeError):
        raise Invalid("a project's name has 1 to 255 characters, and no control ones") from None


def quota_of(fleet: FleetView, config: LaunchConfig, project: str) -> Steps[QuotaView]:
    used = yield from classes_used(fleet, project)
    limits = _class_limits(fleet, config, project)
    shown = sorted({*limits, *filter(is_exclusive, used)})
    resources = {name: ClassQuota(used[name], limits.get(name)) for name in shown}
    return QuotaView(project, _limits(fleet, config, project), _used(fleet, project), resources)


def check_quota(
    fleet: FleetView,
    config: LaunchConfig,
    project: str,
    size: Size,
    amounts: Mapping[str, int],
    instead_of: Instance | None = None,
) -> None:
    """May the project have such a guest? With `instead_of`, only what that grows by is asked."""
    if config.quota == _UNLIMITED and fleet.get(QUOTAS, project) is None:
        return
    had = (1, *astuple(instead_of.size)) if instead_of else (0, 0, 0, 0)
    asked = (new - old for new, old in zip((1, *astuple(size)), had, strict=True))
    limits, uses = astuple(_limits(fleet, config, project)), astuple(_used(fleet, project))
    rows = list(zip(_SPELT, limits, uses, asked, strict=True))
    if limited := [e for e in _class_limits(fleet, config, project).items() if e[0] in amounts]:
        in_use = finish(classes_used(fleet, project))
        held = totals(fleet.summary(ClassUsage).rows_of(fleet, instead_of) if instead_of else ())
        rows += [(name, most, in_use[name], amounts[name] - held[name]) for name, most in limited]
    exceeded = [
        f"{name} ({used} of {limit} in use, {more} requested)"
        for name, limit, used, more in rows
        if more > 0 and limit is not None and used + more > limit
    ]
    if exceeded:
        raise Forbidden(f"quota exceeded for {', '.join(exceeded)}", code="QUOTA_EXCEEDED")


def _limits(fleet: FleetView, config: LaunchConfig, project: str) -> Limits:
    own = fleet.get(QUOTAS, project)
    return (
        Limits(own.instances, own.vcpus, own.ram_mb, own.disk_gb) if own else config.quota.limits()
    )


def _class_limits(fleet: FleetView, config: LaunchConfig, project: str) -> dict[str, int]:
    own = fleet.get(QUOTAS, project)
    limits = by_class(config.quota.resources) | (own.resources if own else {})
    return {name: limit for name, limit in limits.items() if limit is not None}


def _used(fleet: FleetView, project: str) -> Used:
    return Used(*astuple(fleet.get(USAGES, project) or ProjectUsage(project))[1:])


def count_usage(draft: Draft, old: Instance | None, new: Instance | None) -> None:
    before = old if old and old.uses_quota else None
    after = new if new and new.uses_quota else None
    if before and after and (before.project, before.size) == (after.project, after.size):
        return
    for sign, each in ((-1, before), (1, after)):
        if each:
            had, size = draft.get(USAGES, each.project) or ProjectUsage(each.project), each.size
            usage = ProjectUsage(
                each.project,
                had.instances + sign,
                had.vcpus + sign * size.vcpus,
                had.ram_mb + sign * size.ram_mb,
                had.disk_gb + sign * size.disk_gb,
            )
            if usage.instances:
                draft.put(USAGES, usage)
            else:
                draft.delete(USAGES, each.project)


class QuotaService:
    def __init__(self, ledger: Ledger, config: Callable[[], LaunchConfig]) -> None:
        self._ledger = ledger
        self._config = config

    async def get(self, project: str) -> QuotaView:
        check_project(project)
        return await self._ledger.run(quota_of(self._ledger.fleet, self._config(), project))

    async def of_all(self) -> QuotaList:
        return await self._ledger.run(self._of_all(self._ledger.fleet))

    async def set(self, project: str, wanted: NewQuota | None) -> QuotaView:
        """None goes back to the configured default. A limit below what is in use ends no guest."""
        check_project(project)

        def decide(draft: Draft) -> None:
            if wanted is None:
                draft.delete(QUOTAS, project)
            else:
                resources = _merged(draft.get(QUOTAS, project), wanted)
                draft.put(QUOTAS, Quota(project, **asdict(replace(wanted, resources=resources))))

        await self._ledger.write(decide)
        return await self.get(project)

    def _of_all(self, fleet: FleetView) -> Steps[QuotaList]:
        views = []
        for project in sorted(projects_in_use(fleet)):
            views.append((yield from quota_of(fleet, self._config(), project)))
            yield
        return QuotaList(tuple(views))


def _merged(old: Quota | None, wanted: NewQuota) -> dict[str, int | None]:
    """A client that knows nothing of classes sends none, and must not lift their limits."""
    try:
        resources = (old.resources if old else {}) | by_class(wanted.resources)
        if len(resources) > MOST_CLASS_LIMITS:
            raise ValueError(f"resources: a quota names at most {MOST_CLASS_LIMITS} classes")
    except ValueError as error:
        raise Invalid(str(error), fields=[FieldProblem("resources", str(error))]) from None
    return resources
