"""Sets of CPU or node numbers, as the kernel and libvirt write them."""

import re
from collections.abc import Iterable

_HIGHEST = 65535  # Far above the kernel's own limit; keeps `0-4000000000` from eating memory.


def parse_cpuset(text: str) -> frozenset[int]:
    """The numbers in `0-3,8,^2`."""
    wanted: set[int] = set()
    for part in filter(None, text.replace(" ", "").split(",")):
        match = re.fullmatch(r"(\^?)([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
        if not match or not int(match[2]) <= int(match[3] or match[2]) <= _HIGHEST:
            raise ValueError(f"expected a list such as 0-3,8,^2, got {text[:40]!r}")
        numbers = range(int(match[2]), int(match[3] or match[2]) + 1)
        (wanted.difference_update if match[1] else wanted.update)(numbers)
    return frozenset(wanted)


def parse_mask(text: str) -> frozenset[int]:
    """The bits set in `00000000,000000ff`, whose words are 32 bits each."""
    if not re.fullmatch(r"[0-9a-fA-F]+(,[0-9a-fA-F]+)*", text):
        raise ValueError(f"expected a hexadecimal mask, got {text[:40]!r}")
    mask = int("".join(word.zfill(8) for word in text.split(",")), 16)
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def format_cpuset(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)
