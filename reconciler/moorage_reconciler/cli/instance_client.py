"""Calling the instance routes, and waiting for what they begin."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from moorage_common.client import Client, Params, segment
from moorage_common.errors import ApiError, MoorageError, Unreachable
from moorage_common.wire.instances import IDEMPOTENCY_KEY, InstanceList, InstanceView, NewInstance
from moorage_common.wire.tokens import Identity
from moorage_reconciler.cli.projects import compute_path

T = TypeVar("T")

_POLL_SECONDS = 0.25
_CREATE_PATIENCE_SECONDS = 30.0


def instance_path(project: str, ref: str) -> str:
    return f"/v1/projects/{segment(project)}/compute/instances/{segment(ref)}"


def list_path(client: Client, project: str | None) -> str:
    """An administrator who names no project sees them all."""
    if project is None and _is_admin(client):
        return "/v1/instances"
    return f"{compute_path(client, project)}/instances"


def fetch_all(client: Client, path: str, params: Params) -> list[InstanceView]:
    found: list[InstanceView] = []
    marker = None
    while True:
        page = client.call("GET", path, InstanceList, params={**params, "marker": marker})
        found += page.instances
        if (marker := page.next) is None:
            return found


def locate(client: Client, project: str | None, ref: str) -> str:
    """The path of an instance, by ID or name."""
    if project is None and _is_admin(client):
        found = fetch_all(client, "/v1/instances", {"name": ref})
        if len(found) > 1:
            listed = ", ".join(f"{each.id} in {each.project}" for each in found[:5])
            raise MoorageError(f"{len(found)} instances are named {ref!r}; give an ID: {listed}")
        if not found:
            raise MoorageError(f"there is no instance {ref!r}")
        return instance_path(found[0].project, found[0].id)
    return f"{compute_path(client, project)}/instances/{segment(ref)}"


def create_one(client: Client, path: str, wanted: NewInstance, key: str) -> InstanceView:
    """The key makes it safe to ask again when an answer is lost."""
    headers = {IDEMPOTENCY_KEY: key}
    return _patiently(
        lambda: client.call("POST", path, InstanceView, body=wanted, headers=headers),
        time.monotonic() + _CREATE_PATIENCE_SECONDS,
        first_contact=True,
    )


def settle(client: Client, views: Sequence[InstanceView], timeout: float) -> list[InstanceView]:
    """Each as it is once it is neither being built nor being deleted, or when time is up."""
    deadline, settled = time.monotonic() + timeout, []
    for view in views:
        while is_busy(view):
            view = _patiently(functools.partial(_look, client, view), deadline)
            if not is_busy(view) or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        settled.append(view)
    return settled


def is_busy(view: InstanceView) -> bool:
    return view.status == "BUILD" or view.task_state == "deleting"


def _look(client: Client, view: InstanceView) -> InstanceView:
    try:
        return client.call("GET", instance_path(view.project, view.id), InstanceView)
    except ApiError as error:
        if error.status != 404:
            raise
    return replace(view, status="DELETED", task_state=None, power_state="nostate", note=None)


def _patiently(call: Callable[[], T], deadline: float, *, first_contact: bool = False) -> T:
    """Ride out a restart, a failover or a rate limit. A wrong URL is reported soon."""
    attempt = 0
    while True:
        attempt += 1
        try:
            return call()
        except Unreachable:
            if time.monotonic() > deadline or (first_contact and attempt > 2):
                raise
            time.sleep(0.5)
        except ApiError as error:
            if error.status not in (429, 503) or time.monotonic() > deadline:
                raise
            time.sleep(error.retry_after or 1.0)


def _is_admin(client: Client) -> bool:
    return client.call("GET", "/v1/whoami", Identity).admin
