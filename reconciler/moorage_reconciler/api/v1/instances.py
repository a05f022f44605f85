"""A project's instances and its quota."""

import re

from moorage_common.wire import instances as wire
from moorage_common.wire.base import FieldProblem
from moorage_common.wire.catalogue import NewQuota, QuotaList, QuotaView
from moorage_reconciler.access.auth import Headers
from moorage_reconciler.api.v1.routing import Routes, delete, get, post, put
from moorage_reconciler.instances.instances import InstanceService
from moorage_reconciler.instances.quotas import QuotaService
from moorage_reconciler.instances.sources import keystone_token
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller

_INSTANCES = "/projects/{project}/compute/instances"
INSTANCE = _INSTANCES + "/{instance}"
_QUOTA = "/projects/{project}/compute/quota"


class InstanceRoutes(Routes):
    instances: InstanceService
    quotas: QuotaService

    @post(_INSTANCES, Action.CREATE_INSTANCE, status=202)
    async def create_instance(
        self, project: str, body: wire.NewInstance, caller: Caller, headers: Headers
    ) -> wire.InstanceView:
        """Record the request. With an `Idempotency-Key` header, a retry gives the same instance."""
        key, token = idempotency_key(headers), keystone_token(caller, headers)
        return await self.instances.create(caller, project, body, key, token)

    @get(_INSTANCES, Action.LIST_INSTANCES)
    async def list_instances(
        self, project: str, query: wire.InstanceQuery, caller: Caller
    ) -> wire.InstanceList:
        return await self.instances.page(caller, project, query)

    @get("/instances")
    async def list_all_instances(
        self, query: wire.InstanceQuery, caller: Caller
    ) -> wire.InstanceList:
        return await self.instances.page(caller, None, query)

    @get(INSTANCE, Action.GET_INSTANCE)
    async def get_instance(self, project: str, instance: str, caller: Caller) -> wire.InstanceView:
        return await self.instances.get(caller, project, instance)

    @delete(INSTANCE, Action.DELETE_INSTANCE, status=202)
    async def delete_instance(
        self, project: str, instance: str, caller: Caller
    ) -> wire.InstanceView:
        """The answer is DELETED, or has a `note` that says what the deletion waits for."""
        return await self.instances.delete(caller, project, instance)

    @get(INSTANCE + "/events", Action.GET_INSTANCE)
    async def list_instance_events(
        self, project: str, instance: str, caller: Caller
    ) -> wire.EventList:
        return await self.instances.events(caller, project, instance)

    @post(INSTANCE + "/events", services_too=True)
    async def post_instance_event(
        self, project: str, instance: str, body: wire.ExternalEvent
    ) -> None:
        """Say that a network is plugged, so that a paused guest may run."""
        await self.instances.post_event(project, instance, body)

    @get(_QUOTA, Action.GET_CATALOGUE)
    async def get_quota(self, project: str) -> QuotaView:
        return await self.quotas.get(project)

    @get("/quotas")
    async def list_quotas(self) -> QuotaList:
        """What each project uses, and what it may."""
        return await self.quotas.of_all()

    @put(_QUOTA)
    async def set_quota(self, project: str, body: NewQuota) -> QuotaView:
        return await self.quotas.set(project, body)

    @delete(_QUOTA)
    async def reset_quota(self, project: str) -> QuotaView:
        return await self.quotas.set(project, None)


def idempotency_key(headers: Headers) -> str | None:
    key = headers.get(wire.IDEMPOTENCY_KEY.lower().encode())
    if key is None:
        return None
    if not re.fullmatch(rb"[ -~]{1,255}", key):
        problem = FieldProblem(wire.IDEMPOTENCY_KEY, "expected 1 to 255 printable ASCII characters")
        raise Invalid(f"{problem.field}: {problem.message}", fields=[problem])
    return key.decode()
