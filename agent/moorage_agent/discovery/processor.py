"""What the processor is and what it can do."""

import os
import re
from dataclasses import dataclass

from moorage_agent.discovery.cpu import CPUS
from moorage_agent.discovery.sysfs import Sysfs
from moorage_agent.gaps import Gaps, Unreadable

_ARCHITECTURE_BY_CPUINFO = (
    (r"^flags\s*:.* lm\b", "x86_64"),
    (r"^flags\s*:.*\bfpu\b", "i686"),
    (r"^Features\s*:.* asimd\b|^CPU architecture\s*: (8|9|AArch64)", "aarch64"),
    (r"^CPU architecture\s*: 7", "armv7l"),
    (r"^cpu\s*: (POWER|Power)(8|9|1[0-9])", "ppc64le"),
    (r"^cpu\s*: (POWER|PPC970)", "ppc64"),
    (r"^vendor_id\s*: IBM/S390", "s390x"),
    (r"^isa\s*: rv64", "riscv64"),
    (r"^ISA\s*:.* loongarch64", "loongarch64"),
    (r"^type\s*: sun4[uv]", "sparc64"),
    (r"^arch\s*: IA-64", "ia64"),
)
_ARCHITECTURE_BY_MODALIAS = (
    (r"cpu:type:x86,.*,003D", "x86_64"),  # Feature 0x3D is long mode.
    (r"cpu:type:aarch64", "aarch64"),
)


@dataclass(frozen=True)
class Processor:
    architecture: str | None
    """As `uname -m` spells it."""
    vendor: str | None
    flags: frozenset[str]
    """Those that every CPU has, since a guest may run on any."""
    power_generation: int | None


def read_processor(sysfs: Sysfs, gaps: Gaps) -> Processor:
    cpuinfo, architecture = "", None
    with gaps.noting("capabilities"):
        cpuinfo = sysfs.required("proc/cpuinfo", str)
        if not re.search(r"^(processor|cpu)\b", cpuinfo, re.M | re.I):
            raise Unreadable("/proc/cpuinfo describes no processor")
    with gaps.noting("capabilities"):
        architecture = _architecture(sysfs, cpuinfo)
    lines = set(re.findall(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.M))
    flags = [frozenset(line.split()) for line in lines]
    power = re.search(r"^cpu\s*: POWER([0-9]{1,2})", cpuinfo, re.M | re.I)
    vendor = re.search(r"^vendor_id\s*: (\S+)", cpuinfo, re.M)
    return Processor(
        architecture,
        vendor[1] if vendor else None,
        frozenset.intersection(*flags) if flags else frozenset(),
        int(power[1]) if power else None,
    )


def _architecture(sysfs: Sysfs, cpuinfo: str) -> str | None:
    if sysfs.is_live:
        return os.uname().machine
    return (
        sysfs.text("proc/sys/kernel/arch")
        or _first_match(_ARCHITECTURE_BY_CPUINFO, cpuinfo)
        or _first_match(_ARCHITECTURE_BY_MODALIAS, sysfs.text(f"{CPUS}/modalias"))
        or _first_match(_ARCHITECTURE_BY_MODALIAS, sysfs.text(f"{CPUS}/cpu0/uevent"))
    )


def _first_match(signs: tuple[tuple[str, str], ...], text: str | None) -> str | None:
    return next((name for sign, name in signs if re.search(sign, text or "", re.M)), None)
