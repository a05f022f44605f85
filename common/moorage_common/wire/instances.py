"""`/v1/projects/{project}/compute/instances`."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.addresses import GuestAddress
from moorage_common.wire.base import UNQUOTED, Input, Name, Uuid, Wire
from moorage_common.wire.first_boot import LONGEST_USER_DATA, MOST_KEYS, PublicKey
from moorage_common.wire.moves import MoveView

IDEMPOTENCY_KEY = "Idempotency-Key"
CREATE_END = "instance.create.end"
KEPT = "instance.keep"
"""The event for something that a host did not remove with the guest."""
LONGEST_SHUTDOWN_SECONDS = 3600
MOST_NETWORKS = MOST_VOLUMES = 16

Launcher = Literal["moorage", "external", "adopted"]
ShownStatus = Literal["BUILD", "RESERVED", "ACTIVE", "ERROR", "DELETED"]
TaskState = Literal["scheduling", "networking", "block_device_mapping", "spawning", "deleting"]
PowerState = Literal["running", "paused", "suspended", "crashed", "shutoff", "nostate"]
EventResult = Literal["success", "warning", "error"]


class NewInstance(Input, frozen=True, omit_defaults=True):
    name: Name
    flavor: Name
    image: Name | None = None
    networks: Annotated[tuple[Name, ...], Meta(max_length=MOST_NETWORKS)] = ()
    volumes: Annotated[tuple[Name, ...], Meta(max_length=MOST_VOLUMES)] = ()
    availability_zone: Name | None = None
    launcher: Literal["moorage", "external"] = "moorage"
    placement_group: Name | None = None
    ssh_keys: Annotated[tuple[PublicKey, ...], Meta(max_length=MOST_KEYS), UNQUOTED] = ()
    """Lines as in `authorized_keys`."""
    ssh_key_names: Annotated[tuple[Name, ...], Meta(max_length=MOST_KEYS)] = ()
    """Of keys that the project keeps."""
    user_data: Annotated[str, Meta(max_length=LONGEST_USER_DATA), UNQUOTED] = ""
    """For cloud-init, as text and not in base64."""
    ports: Annotated[tuple[Name, ...], Meta(max_length=MOST_NETWORKS)] = ()
    """Neutron's, which exist already. Their NICs come after those of `networks`."""


class Shutdown(Input, frozen=True, omit_defaults=True):
    force: bool = False
    """Power the guest off at once."""
    shutdown_timeout: Annotated[float, Meta(ge=0, le=LONGEST_SHUTDOWN_SECONDS)] | None = None
    """Seconds that it has to shut down before that. The default is the reconciler's."""

    def __post_init__(self) -> None:
        if self.force and self.shutdown_timeout:
            raise ValueError("force: expected no shutdownTimeout with it")


class NewSize(Shutdown, frozen=True, kw_only=True):
    flavor: Name


class VolumeChange(Input, frozen=True):
    volume: Name


class ActionView(Wire, frozen=True, omit_defaults=True):
    id: Uuid
    name: str
    """Such as `stop` or `resize`."""
    at: datetime
    """When it was asked for, or once it has a `result`, when it ended."""
    result: EventResult | None = None
    message: str | None = None
    """The error or the warning."""
    detail: str | None = None
    """For administrators only."""
    downtime_ms: int | None = None
    """How long a move stopped the guest."""


class FaultView(Wire, frozen=True, omit_defaults=True):
    code: str
    message: str
    at: datetime
    detail: str | None = None
    """For administrators only."""


class PortView(Wire, frozen=True):
    id: str
    network: str
    mac: str
    addresses: tuple[str, ...]
    """Known once it is bound to a host."""


class InstanceView(Wire, frozen=True, omit_defaults=True):
    id: Uuid
    name: str
    project: str
    status: ShownStatus
    task_state: TaskState | None
    power_state: PowerState
    fault: FaultView | None
    launcher: Launcher
    flavor: str | None
    vcpus: int
    ram_mb: int
    disk_gb: int
    image: str | None
    networks: tuple[str, ...]
    macs: tuple[str, ...]
    """One for each network, if Moorage builds the guest."""
    volumes: tuple[str, ...]
    placement_group: str | None
    created_at: datetime
    expires_at: datetime | None
    """When a reservation lapses."""
    note: str | None = None
    """What a deletion, an action, or a launch that was interrupted, waits for."""
    action: ActionView | None = None
    """The one that is under way."""
    last_action: ActionView | None = None
    addresses: tuple[GuestAddress, ...] = ()
    """As its host last reported them."""
    address_note: str | None = None
    """Why it may have others."""
    host_silent: bool = False
    """Its host is not reporting, so all that is said of the guest may be out of date."""
    move: MoveView | None = None
    """While its `action` is `migrate`."""
    ports: tuple[PortView, ...] = ()
    """Those that Neutron keeps for it."""
    host: str | None = None
    """This and the fields below are for administrators only."""
    availability_zone: str | None = None
    allocations: dict[str, dict[str, int]] | None = None
    """Amounts by provider name and class."""


class InstanceQuery(Input, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000
    marker: Annotated[str, Meta(pattern=r"^[0-9]{1,20}_[0-9a-f-]{36}$")] | None = None
    """The `next` of the page before."""
    status: ShownStatus | None = None
    name: Name | None = None
    """An exact name, or an ID."""
    placement_group: Name | None = None
    """Only those of this group, by its name or ID."""
    name_like: Name | None = None
    """A name in any letter case, in which `*` stands for any text."""
    host: Name | None = None
    """For administrators only."""


class InstanceList(Wire, frozen=True, omit_defaults=True):
    instances: tuple[InstanceView, ...]
    """Oldest first."""
    next: str | None
    note: str | None = None
    """Given when the project or the group that was asked for does not exist."""


class EventView(Wire, frozen=True, omit_defaults=True):
    at: datetime
    event: str
    result: EventResult
    error: str | None
    host: str | None = None
    """This and `detail` are for administrators only."""
    detail: str | None = None


class EventList(Wire, frozen=True):
    events: tuple[EventView, ...]
    """Oldest first."""


class ExternalEvent(Input, frozen=True):
    event: Literal["network-vif-plugged"]
    network: Name | None = None
    """None stands for all the instance's networks."""


class Notification(Wire, frozen=True):
    """What the webhook is sent. It may come twice, with the same `id`."""

    id: Uuid
    event: str
    at: datetime
    instance: Uuid
    name: str
    project: str
    status: ShownStatus
    host: str | None
    fault: FaultView | None
