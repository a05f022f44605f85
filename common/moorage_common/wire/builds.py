"""The exchange on `POST /v1/sync/builds`, made only by agents that take orders.

It is level-triggered too. The agent says how far each attempt has got; the reconciler records that
and answers with every order that is still open for the host. While those are the orders that the
agent already has, the answer waits. An attempt that is missing from the orders is left alone.

Two running copies are impossible because of `may_start`. Until the reconciler has durably granted
it, it may give up on a host and try another. Afterwards it waits for that host to say `cleaned`.

What is done to a guest after its launch is a task. An agent is sent only the kinds that it has
among its `abilities`. It records each by its ID, so one that is ordered again is not done again.
"""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.base import Count, Name, Positive, Sentence, Symbol, Uuid, Wire
from moorage_common.wire.console import ConsoleCall
from moorage_common.wire.first_boot import Firmware, FixedAddress, Mtu, Seed, Vlan
from moorage_common.wire.migration import BerthText, CpuText, Endpoint, FilePath, MoveProgress
from moorage_common.wire.volumes import RemoteVolume

BUILDS_PATH = "/v1/sync/builds"
IMAGES_PATH = "/v1/sync/images"
NO_SUCH_IMAGE = "NO_SUCH_IMAGE"
"""The error code that says: no host can fetch it."""

Step = Literal["networking", "block_device_mapping", "spawning"]
ImageFormat = Literal["qcow2", "raw"]
NetworkKind = Literal["network", "bridge", "sriov"]


class ImageSpec(Wire, frozen=True, omit_defaults=True):
    url: str
    """One under `IMAGES_PATH` is the reconciler's, and takes the ability `relayed-images`."""
    format: ImageFormat
    sha256: Annotated[str, Meta(pattern=r"^([0-9a-f]{64})?$(?!\n)")]
    sha512: Annotated[str, Meta(pattern=r"^([0-9a-f]{128})?$(?!\n)")] = ""
    """A relayed image may have this instead."""

    @property
    def digest(self) -> str:
        return self.sha256 or self.sha512


class ImageQuery(Wire, frozen=True):
    host_id: Uuid


class NetworkSpec(Wire, frozen=True, omit_defaults=True):
    name: Name
    kind: NetworkKind
    source: Name
    """The libvirt network, the bridge or the physnet."""
    mac: Name
    provider: Name | None = None
    """For `sriov`, the key of the PF that gives one of the allocated VFs."""
    plug_timeout: float | None = None
    """Seconds to stay paused for `network-vif-plugged`. None means that none is expected."""
    plug_fatal: bool = True
    vlan: Vlan | None = None
    mtu: Mtu | None = None
    port: Uuid | None = None
    """Another service's port. It takes the ability `ports`, as do the fields below."""
    open_vswitch: bool = False
    addresses: tuple[FixedAddress, ...] = ()
    """A port has these and no others."""


class VolumeSpec(Wire, frozen=True, omit_defaults=True):
    pool: Name
    volume: Name
    remote: RemoteVolume | None = None
    """For another service's volume, whose ID `volume` then is. It takes its `volume_ability`."""


class GuestSpec(Wire, frozen=True, omit_defaults=True):
    name: Name
    project: Name
    user: Name
    vcpus: Positive
    ram_mb: Positive
    disk_gb: Count
    allocations: dict[Name, dict[Symbol, Positive]]
    """By provider key, as in the host's tree. A shared pool's row is left out."""
    image: ImageSpec | None = None
    networks: tuple[NetworkSpec, ...] = ()
    volumes: tuple[VolumeSpec, ...] = ()
    dedicated_vcpus: tuple[Count, ...] = ()
    """Which vCPUs get the PCPUs. Empty leaves that to the host."""
    withheld: tuple[Name, ...] = ()
    """The functions and mdevs that the control node keeps from guests."""
    firmware: Firmware | None = None
    """None is the architecture's usual one."""
    tpm: bool = False
    seed: Seed = Seed()
    cpus: tuple[CpuText, ...] = ()
    """With these, it gets a CPU model that they all have, and not its host's."""


class BaseTask(Wire, frozen=True, omit_defaults=True, tag_field="kind"):
    id: Uuid


class StartTask(BaseTask, frozen=True, tag="start"):
    pass


class StopTask(BaseTask, frozen=True, tag="stop"):
    shutdown_timeout: float
    """Seconds for a clean shutdown, after which the guest is powered off."""


class RebootTask(BaseTask, frozen=True, tag="reboot"):
    shutdown_timeout: float


class ResizeTask(BaseTask, frozen=True, tag="resize"):
    shutdown_timeout: float
    guest: GuestSpec
    """As it is to be."""


class AttachTask(BaseTask, frozen=True, tag="attach"):
    volume: VolumeSpec


class DetachTask(BaseTask, frozen=True, tag="detach"):
    volume: VolumeSpec
    timeout: float
    """Seconds for a running guest to let go of it."""


class ReceiveTask(BaseTask, frozen=True, tag="receive"):
    """For a move's destination. The ID of its attempt there names the move."""

    guest: GuestSpec
    link_from: Uuid | None = None
    """The attempt whose disk it is to take over, on storage that both hosts share."""
    adopted: bool = False
    """Moorage did not build it, so only CPUs and pages are picked."""
    files: tuple[FilePath, ...] = ()
    """Those of an adopted guest."""


class SendTask(BaseTask, frozen=True, tag="send"):
    move: Uuid
    to: Endpoint
    berth: BerthText
    shutdown_timeout: float
    timeout: float
    max_downtime_ms: Positive
    shared: bool = False
    live: bool = False
    may_stop: bool = False
    new_disk_gb: Count | None = None
    """With this, it is resized: it arrives with all that the destination has picked for it."""
    adopted: bool = False


class WatchTask(BaseTask, frozen=True, tag="watch"):
    """Say what the host has of the guest, until this is withdrawn. A source first stops sending."""

    move: Uuid


class KeepTask(BaseTask, frozen=True, tag="keep"):
    """The move has ended with the guest here."""

    run: bool
    afresh: bool = False
    """The memory of a guest that is still paused may be older than its disks, so it has to boot."""
    new_disk_gb: Count = 0
    """What its disk grows to first."""
    autostart: bool = False


class StandByTask(BaseTask, frozen=True, tag="stand-by"):
    """Define a dead host's guest, with a link to its disk. That takes nothing from that host."""

    source: Uuid
    """Its attempt there."""
    lock_wait: float
    """Seconds for which a disk may stay locked."""
    guest: GuestSpec


class TakeOverTask(BaseTask, frozen=True, tag="take-over"):
    """Once this is done, the other host cannot start the guest. If it fails, it still can."""

    source: Uuid
    lock_wait: float
    run: bool


MoveTask = ReceiveTask | SendTask | WatchTask | KeepTask
EvacuationTask = StandByTask | TakeOverTask
GuestTask = StartTask | StopTask | RebootTask | ResizeTask | AttachTask | DetachTask
Task = GuestTask | MoveTask | EvacuationTask

POWER, RESIZE, VOLUMES, MIGRATE = "power", "resize", "volumes", "migrate"
"""Abilities, for the guests that Moorage built."""
PORTS, OPEN_VSWITCH = "ports", "open-vswitch"
"""The abilities to plug another service's ports, and to plug them into Open vSwitch."""
RELAYED_IMAGES = "relayed-images"
ADOPTED_POWER = "adopted-power"
"""The ability to start, stop and reboot any other."""
ADOPTED_MIGRATE = "adopted-migrate"


class Order(Wire, frozen=True, omit_defaults=True):
    instance: Uuid
    attempt: Uuid
    """Names one try on one host."""
    want: Literal["run", "abandon", "delete"]
    """`delete` is a user's explicit wish, and covers every attempt at the instance.

    `abandon` never touches a guest that has been active.
    """
    guest: GuestSpec | None = None
    """Given with `run`, unless there is a `task`."""
    may_start: bool = False
    plugged: tuple[Name, ...] = ()
    """The networks and ports whose `network-vif-plugged` has been posted."""
    task: Task | None = None
    """With `run`. It is for the instance's domain, whichever attempt made that."""
    left: Uuid | None = None
    """With `abandon`: the move that ended on another host. It removes even an active attempt."""
    adopted: bool = False
    """With `abandon`: it is for an adopted guest, so a host that builds none obeys it too."""
    lives_on: bool = False
    """With `left`, after an evacuation: the guest is still wanted, so its only disk must stay."""


class Failure(Wire, frozen=True):
    step: Step
    reason: Sentence
    """Fit for the tenant: it names no host, path or device."""
    detail: Sentence
    """For administrators."""
    elsewhere: bool
    """Whether another host might succeed."""


class TaskProgress(Wire, frozen=True, omit_defaults=True):
    id: Uuid
    state: Literal["working", "done", "failed"]
    """`failed`: the guest has the size and the volumes that it had before."""
    reason: Sentence = ""
    """Why it failed, or what it waits for. Fit for the tenant."""
    detail: Sentence = ""
    """For administrators."""
    warnings: tuple[Sentence, ...] = ()
    """Fit for the tenant."""
    running: bool | None = None
    """Whether the guest ran when the task ended, if that is known."""
    move: MoveProgress | None = None


class Progress(Wire, frozen=True, omit_defaults=True):
    instance: Uuid
    attempt: Uuid
    state: Literal["building", "ready", "active", "cleaned"]
    """`ready` asks for `may_start`. `cleaned`: its domain is gone for good, and all but `kept`."""
    step: Step | None = None
    """The furthest step begun. Once that is `spawning`, the others are done."""
    failure: Failure | None = None
    warnings: tuple[Sentence, ...] = ()
    """Fit for the tenant."""
    kept: tuple[Sentence, ...] = ()
    """With `cleaned`: the files and vGPUs that stay on the host, with why. For administrators."""
    task: TaskProgress | None = None
    """With this, it answers an order's task, and says nothing of the build."""
    functions: Annotated[dict[Count, Name], Meta(max_length=64)] = {}
    """The VF that it has picked for each network that has one, by the network's position."""


class BuildsRequest(Wire, frozen=True, omit_defaults=True):
    host_id: Uuid
    progress: Annotated[tuple[Progress, ...], Meta(max_length=10_000)] = ()
    known: Name | None = None
    """The `version` of the orders that the agent has."""
    wait: Annotated[float, Meta(ge=0, le=100)] = 0
    rebooted: Annotated[tuple[Uuid, ...], Meta(max_length=10_000)] = ()
    """The instances whose guests a reboot of the host stopped."""


class BuildsResponse(Wire, frozen=True, omit_defaults=True):
    version: Name
    orders: tuple[Order, ...]
    may_restart: tuple[Uuid, ...] = ()
    """Those of `rebooted` that still belong on the host."""
    consoles: tuple[ConsoleCall, ...] = ()
