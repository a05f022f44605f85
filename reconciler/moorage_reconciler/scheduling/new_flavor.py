"""Checking a new flavor. Each of Nova's extra specs is obeyed, or refused with what to do instead.

Stored flavors never pass through here again, so a stricter rule breaks none of them.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from moorage_common.sizes import UNIT_OF_CLASS, parse_size
from moorage_common.wire.base import FieldProblem
from moorage_reconciler.model.catalogue import Flavor
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.instance import Request
from moorage_reconciler.scheduling.extra_specs import (
    GROUPED,
    SETTINGS,
    ExtraSpecs,
    is_mask,
    masked_cpus,
)
from moorage_reconciler.scheduling.shape import Shape, invalid_flavor, shape_of
from moorage_reconciler.usage.compute import PCPU, VCPU

_OFF = ("false", "no", "off", "0", "f", "n")
_NO_LIMIT = ("0", "-1")
_EXTERNAL = "leave it out, or define the domain yourself with --launcher external"
_BY_CLASS = "ask for the devices by class, as with resources:PGPU=2 or resources:CUSTOM_NAME=1"
_BY_TRAIT = (
    "ask for a trait of the hosts, as with trait:CUSTOM_NAME=required, or launch in a --zone"
)

_NAMESPACES = {
    **dict.fromkeys(("hw", "hw_rng", "hw_video", "os", "quota"), _EXTERNAL),
    **dict.fromkeys(("pci_passthrough", "accel"), _BY_CLASS),
    **dict.fromkeys(("capabilities", "aggregate_instance_extra_specs"), _BY_TRAIT),
}
"""Those that Nova reads for libvirt, with what to do in place of a key that is not obeyed."""

_ALREADY_SO = {
    **dict.fromkeys(
        (
            *("hw:boot_menu", "hw:cpu_realtime", "hw:ephemeral_encryption", "hw:locked_memory"),
            *("hw:hide_hypervisor_id", "hide_hypervisor_id", "hw:mem_encryption"),
            *("hw:vif_multiqueue_enabled", "hw:virtio_packed_ring", "hw_rng:allowed"),
        ),
        _OFF,
    ),
    **dict.fromkeys(("hw:cpu_cores", "hw:cpu_threads", "hw:serial_port_count"), ("1",)),
    **dict.fromkeys(("hw:redirected_usb_ports", "hw_rng:rate_bytes", "hw_rng:rate_period"), ("0",)),
    **dict.fromkeys(("hw:watchdog_action", "os:secure_boot"), ("disabled",)),
    "hw:pci_numa_affinity_policy": ("preferred",),
    "hw:usb_model": ("none",),
    "hw_video:ram_max_mb": ("0",),
}
"""The values that describe every guest that Moorage builds."""

_LIMIT = re.compile(
    r"quota:(cpu_quota|disk_(read|write|total)_(bytes|iops)_sec|vif_(in|out)bound_(average|peak|burst))"
)
_MOST = re.compile(r"hw:(?:cpu_max|max_cpu)_(sockets|cores|threads)")
_CELL = re.compile(r"hw:numa_(cpus|mem)\.([0-9]{1,4})")
_EMULATOR = "hw:emulator_threads_policy"


def checked_flavor(typed: Flavor) -> Flavor:
    """With its extra specs in their plain spelling. Raises Invalid with every bad one."""
    specs, problems = _tidied(typed.extra_specs)
    flavor = replace(typed, extra_specs=specs, checked=True)
    try:
        problems += _refusals(flavor, shape_of(Request(flavor), built=False))
    except Invalid as refusal:
        problems += [*refusal.body.fields, *_refusals(flavor, None)]
    if problems:
        raise invalid_flavor(_as_typed(problems, typed.extra_specs))
    return flavor


def spec_problems(typed: Mapping[str, str]) -> list[FieldProblem]:
    """Those that show without the flavor's other fields."""
    specs, problems = _tidied(typed)
    flavor = Flavor("", 1, 1, extra_specs=specs, checked=True)
    return _as_typed([*problems, *ExtraSpecs(flavor).problems, *_refusals(flavor, None)], typed)


def without_effect(flavor: Flavor) -> tuple[str, ...]:
    """The keys that are only stored."""
    unread = ExtraSpecs(flavor).unread
    return tuple(key for key in unread if not (flavor.checked and _is_novas(key)))


def resources_of(flavor: Flavor) -> dict[str, int]:
    """Nothing, for a stored flavor that no guest can be made of."""
    try:
        return dict(shape_of(Request(flavor), built=False).each)
    except Invalid:
        return {}


def _is_novas(key: str) -> bool:
    namespace, colon, _ = key.partition(":")
    return key in SETTINGS or key in _ALREADY_SO or (bool(colon) and namespace in _NAMESPACES)


def _tidied(typed: Mapping[str, str]) -> tuple[dict[str, str], list[FieldProblem]]:
    specs: dict[str, str] = {}
    problems = []
    for given in typed.items():
        key, value = _plain(*given)
        if specs.setdefault(key, value) != value:
            problems.append(FieldProblem(f"extraSpecs.{key}", "it is given twice"))
    return specs, problems


def _as_typed(problems: list[FieldProblem], typed: Mapping[str, str]) -> list[FieldProblem]:
    fields = {f"extraSpecs.{_plain(key, '')[0]}": f"extraSpecs.{key}" for key in typed}
    return [replace(each, field=fields.get(each.field, each.field)) for each in problems]


def _plain(key: str, value: str) -> tuple[str, str]:
    """A group's suffix keeps its case, and a key that is not Nova's is left as it is."""
    head, colon, name = (each.strip() for each in key.partition(":"))
    for kind in ("resources", "trait"):
        grouped = f"{kind}{head[len(kind) :]}{colon}{name.upper()}"
        if head.lower().startswith(kind) and GROUPED.fullmatch(grouped):
            if kind == "resources" and (unit := UNIT_OF_CLASS.get(name.upper())):
                with suppress(ValueError):  # The reader says what is wrong with it.
                    value = str(parse_size(value, unit))
            return grouped, value.strip().lower()
    if not _is_novas(plain := f"{head}{colon}{name}".lower()):
        return key, value
    return plain, value.strip() if value.strip()[:1].isdigit() else value.strip().lower()


def _refusals(flavor: Flavor, guest: Shape | None) -> Iterator[FieldProblem]:
    """Without a guest, what depends on it is passed over."""
    for key in ExtraSpecs(flavor).unread:
        value = flavor.extra_specs[key]
        if key in ("hw:cpu_sockets", _EMULATOR) or _MOST.fullmatch(key) or _CELL.fullmatch(key):
            why = _why_not_this_guest(key, value, guest) if guest else None
        else:
            why = _why_no_guest(key, value)
        if why:
            yield FieldProblem(f"extraSpecs.{key}", why)


def _why_no_guest(key: str, value: str) -> str | None:
    plain = key.strip().lower()
    if allowed := _NO_LIMIT if _LIMIT.fullmatch(key) else _ALREADY_SO.get(key):
        only = f"Moorage builds guests only as with {key}={allowed[0]}; {_EXTERNAL}"
        return None if value in allowed else only
    if meant := difflib.get_close_matches(plain, SETTINGS, n=1, cutoff=0.9):
        return f"unknown key; did you mean {meant[0]!r}?"
    if _is_novas(key):
        return f"Moorage does not support it; {_NAMESPACES[key.partition(':')[0]]}"
    if plain.startswith("hw_"):
        return "that is how an image property is spelt; a flavor's keys begin with 'hw:'"
    if re.match(r"resource(s.*|[0-9]*):", plain):
        return "unknown key; resources are asked for with 'resources:CLASS'"
    if re.match("trait.*:", plain):
        return "unknown key; traits are asked for with 'trait:NAME'"
    return None


def _why_not_this_guest(key: str, value: str, guest: Shape) -> str | None:
    if cell := _CELL.fullmatch(key):
        return _why_other_cell(cell[1], int(cell[2]), value, guest)
    if key == _EMULATOR:
        if value == "share" and not guest.each[PCPU]:
            return None
        return (
            "QEMU's own threads run on the guest's CPUs; to give them room, leave this out and "
            "add a shared vCPU with hw:cpu_policy=mixed and hw:cpu_dedicated_mask=^0"
        )
    most = _MOST.fullmatch(key)
    built = guest.size.vcpus if key.endswith("sockets") else 1
    if re.fullmatch("[0-9]{1,10}", value) and (
        int(value) >= built if most else int(value) == built
    ):
        return None
    return f"a guest has a socket of one core and one thread for each vCPU; {_EXTERNAL}"


def _why_other_cell(what: str, number: int, value: str, guest: Shape) -> str | None:
    nodes, size = guest.numa_nodes, guest.size
    if nodes is None or number >= nodes:
        return f"it needs hw:numa_nodes={number + 1} or more"
    instead = "leave this out, and hw:numa_nodes alone gives equal cells"
    if what == "mem":
        with suppress(ValueError):
            if parse_size(value, "MB") == size.ram_mb // nodes:
                return None
        return f"cells are equal, so each has {size.ram_mb // nodes} MB; {instead}"
    if guest.each[PCPU] and guest.each[VCPU] and nodes > 1:
        return f"each cell has an equal part of the shared and of the dedicated vCPUs; {instead}"
    each = size.vcpus // nodes
    own = range(number * each, (number + 1) * each)
    chosen = masked_cpus(value, size.vcpus) if is_mask(value) else set()
    if chosen and len(chosen) == each and all(cpu in own for cpu in chosen):
        return None
    return f"cells are equal, so this one has vCPUs {own.start}-{own.stop - 1}; {instead}"
