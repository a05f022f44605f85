"""A GPU that is sliced into vGPUs. Its types share one pool, so only one is offered."""

import re
from collections import Counter
from collections.abc import Sequence

from moorage_agent.config import GpuRule
from moorage_agent.discovery.mdev import SliceType
from moorage_agent.discovery.pci import Function
from moorage_agent.gaps import Unreadable
from moorage_agent.names import custom
from moorage_agent.tree.draft import Amount, Draft
from moorage_agent.tree.gpu_models import FRAMEBUFFER_GB, model_name


def live_slices(functions: Sequence[Function]) -> list[str]:
    """The type of each vGPU that exists on these functions."""
    slices = [kind for each in functions for kind in each.mediation.mdevs.values()]
    return slices + [
        each.mediation.current_type for each in functions if each.mediation.current_type
    ]


def offer_vgpus(
    draft: Draft, gpu: Function, vfs: Sequence[Function], rule: GpuRule | None, notes: list[str]
) -> None:
    functions = [gpu, *vfs]
    live = live_slices(functions)
    types = [kind for each in functions for kind in each.mediation.types]
    wanted = rule.vgpu_type if rule and rule.vgpu_type else _commonest(live)
    offers = [kind for kind in types if _is_called(kind, wanted)]
    limit = rule.max_instances if rule else None

    if offers:
        amount = _capacity(gpu, vfs, offers, len(live), limit, notes)
    elif wanted in live or (live and not types):  # A full card may list no types at all.
        amount = Amount("pci", len(live))
    elif types:
        known = ", ".join(sorted({kind.id for kind in types}))
        notes.append(f"GPU {gpu.address} has no vGPU type {wanted}; it has {known}")
        amount = Amount("pci", len(live), withheld=len(live))
    else:
        raise Unreadable(f"GPU {gpu.address} lists no vGPU types; is its vGPU driver loaded?")

    draft.amounts["VGPU"] = amount
    if offers or live:
        named = offers[0].id if offers else wanted if wanted in live else _commonest(live)
        draft.add_traits("pci", [custom("VGPU", named)])
    draft.mdevs = {uuid: "VGPU" for each in functions for uuid in each.mediation.mdevs}
    draft.functions = {vf.address: "VGPU" for vf in vfs}


def _commonest(live: list[str]) -> str:
    return Counter(sorted(live)).most_common(1)[0][0]


def _is_called(kind: SliceType, wanted: str) -> bool:
    """`nvidia-746`, `746`, `NVIDIA A2-4Q` and `A2-4Q` are one type."""
    spellings = (kind.id, kind.id.removeprefix("nvidia-"), kind.name, kind.name.split(" ")[-1])
    return wanted.lower() in (spelling.lower() for spelling in spellings)


def _capacity(
    gpu: Function,
    vfs: Sequence[Function],
    offers: list[SliceType],
    existing: int,
    limit: int | None,
    notes: list[str],
) -> Amount:
    available = sum(kind.available for kind in offers)
    if gpu.mediation.types:
        total = existing + available
        return Amount("pci", min(total, limit or total))

    # Every free VF offers one, however little memory the card has left.
    known = [n for n in (offers[0].max_instances or _fit_by_size(gpu, offers[0]), limit) if n]
    if not known:
        notes.append(
            f"GPU {gpu.address} does not say how many {offers[0].id} fit, "
            "so one more is offered at a time; set max_instances in [[gpu]]"
        )
        return Amount("pci", existing + min(available, 1))
    total = min(*known, len(vfs))
    # While vGPUs of another size exist, none of this size can be made.
    return Amount("pci", total, withheld=0 if available else max(0, total - existing))


def _fit_by_size(gpu: Function, kind: SliceType) -> int | None:
    """NVIDIA names a type after its gigabytes: four of `A2-4Q` fill a 16 GB card."""
    size = re.search(r"\w-([1-9][0-9]*)[ABCQ]$", kind.name)
    memory = FRAMEBUFFER_GB.get(model_name(gpu))
    return memory // int(size[1]) if memory and size else None
