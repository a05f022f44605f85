"""What can be done to an instance. With an `Idempotency-Key` header, a retry does nothing more."""

from moorage_common.wire import instances as wire
from moorage_reconciler.access.auth import Headers
from moorage_reconciler.api.v1.instances import INSTANCE, idempotency_key
from moorage_reconciler.api.v1.routing import Routes, post
from moorage_reconciler.instances.sources import keystone_token
from moorage_reconciler.instances.wishes import WishService
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller


class ActionRoutes(Routes):
    wishes: WishService

    @post(INSTANCE + "/start", Action.START_INSTANCE, status=202)
    async def start_instance(
        self, project: str, instance: str, caller: Caller, headers: Headers
    ) -> wire.InstanceView:
        """The answer has an `action`. Once that has ended, it is the instance's `lastAction`."""
        key = idempotency_key(headers)
        return await self.wishes.power(caller, project, instance, key, "start", wire.Shutdown())

    @post(INSTANCE + "/stop", Action.STOP_INSTANCE, status=202)
    async def stop_instance(
        self, project: str, instance: str, body: wire.Shutdown, caller: Caller, headers: Headers
    ) -> wire.InstanceView:
        """Shut the guest down, and power it off if it takes too long. It keeps its quota."""
        key = idempotency_key(headers)
        return await self.wishes.power(caller, project, instance, key, "stop", body)

    @post(INSTANCE + "/reboot", Action.REBOOT_INSTANCE, status=202)
    async def reboot_instance(
        self, project: str, instance: str, body: wire.Shutdown, caller: Caller, headers: Headers
    ) -> wire.InstanceView:
        """Stop it and start it. With an `Idempotency-Key` header, a retry does not do so again."""
        key = idempotency_key(headers)
        return await self.wishes.power(caller, project, instance, key, "reboot", body)

    @post(INSTANCE + "/resize", Action.RESIZE_INSTANCE, status=202)
    async def resize_instance(
        self, project: str, instance: str, body: wire.NewSize, caller: Caller, headers: Headers
    ) -> wire.InstanceView:
        """Give it another flavor, with a restart if it runs. A failure leaves it as it was."""
        return await self.wishes.resize(caller, project, instance, idempotency_key(headers), body)

    @post(INSTANCE + "/attach", Action.ATTACH_VOLUME, status=202)
    async def attach_volume(
        self, project: str, instance: str, body: wire.VolumeChange, caller: Caller, headers: Headers
    ) -> wire.InstanceView:
        key, token = idempotency_key(headers), keystone_token(caller, headers)
        return await self.wishes.volume(caller, project, instance, key, "attach", body, token)

    @post(INSTANCE + "/detach", Action.DETACH_VOLUME, status=202)
    async def detach_volume(
        self, project: str, instance: str, body: wire.VolumeChange, caller: Caller, headers: Headers
    ) -> wire.InstanceView:
        """A running guest has to let go of it. The volume itself stays."""
        key, token = idempotency_key(headers), keystone_token(caller, headers)
        return await self.wishes.volume(caller, project, instance, key, "detach", body, token)
