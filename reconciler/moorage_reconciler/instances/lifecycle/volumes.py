"""Attaching and detaching. An instance holds a volume for as long as its guest may have it."""

from msgspec.structs import replace

from moorage_common.wire.builds import AttachTask, DetachTask, Task, VolumeSpec
from moorage_reconciler.model.instance import Instance
from moorage_reconciler.model.wishes import VolumeWish


def task_for(wish: VolumeWish) -> Task:
    spec = VolumeSpec(wish.volume.pool, wish.volume.volume)
    if wish.action == "attach":
        return AttachTask(wish.id, spec)
    return DetachTask(wish.id, spec, wish.timeout)


def changed(instance: Instance, wish: VolumeWish) -> Instance:
    assert instance.request is not None
    volumes = instance.request.volumes
    if wish.action == "detach":
        volumes = tuple(each for each in volumes if each != wish.volume)
    elif wish.volume not in volumes:
        volumes = (*volumes, wish.volume)
    return replace(instance, request=replace(instance.request, volumes=volumes))


def is_let_go(instance: Instance, wish: VolumeWish) -> bool:
    """The guest has let go of another service's volume, and only that service has yet to."""
    has = instance.request.volumes if instance.request else ()
    return wish.action == "detach" and bool(wish.volume.id) and wish.volume not in has
