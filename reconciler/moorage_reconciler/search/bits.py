"""Sets of small numbers as the bits of an int, and numbers stored across such sets."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

Bits = int
"""A set: bit n is 1 if n is a member."""


def union(sets: Iterable[Bits]) -> Bits:
    united = 0
    for each in sets:
        united |= each
    return united


def members(bits: Bits, most: int | None = None) -> list[int]:
    """From the lowest."""
    digits = bin(bits)
    last = len(digits) - 1
    count = bits.bit_count()
    found = []
    at = len(digits)
    for _ in range(count if most is None else min(count, most)):
        at = digits.rfind("1", 0, at)
        found.append(last - at)
    return found


def ascending(bits: Bits) -> Iterator[int]:
    """The members, for a loop that is likely to end early."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def lowest(bits: Bits, count: int) -> Bits:
    """The first `count` members."""
    enough = count
    while enough < bits.bit_length() and (bits & (1 << enough) - 1).bit_count() < count:
        enough *= 4
    width = bisect_left(
        range(min(enough, bits.bit_length())),
        count,
        key=lambda width: (bits & (1 << width) - 1).bit_count(),
    )
    return bits & (1 << width) - 1


def flipped(slices: Sequence[Bits], who: Bits, difference: int) -> tuple[Bits, ...]:
    """Slice n holds those whose number has bit n. Exclusive-or a difference into some numbers."""
    changed = [*slices, *[0] * (difference.bit_length() - len(slices))]
    while difference:
        top = difference.bit_length() - 1
        changed[top] ^= who
        difference ^= 1 << top
    return tuple(changed)


def at_least(slices: Sequence[Bits], amount: int) -> Bits:
    """Those whose number is at least this positive amount."""
    if amount.bit_length() > len(slices):
        return 0
    first = (amount & -amount).bit_length() - 1
    enough = slices[first]
    for n in range(first + 1, len(slices)):
        enough = enough & slices[n] if amount >> n & 1 else enough | slices[n]
    return enough


def in_at_least(count: int, sets: Iterable[Bits]) -> Bits:
    """Those who are in at least `count` of the sets."""
    in_more_than = [0] * count
    for seen, each in enumerate(sets):
        for n in range(min(seen, count - 1), 0, -1):
            in_more_than[n] |= in_more_than[n - 1] & each
        in_more_than[0] |= each
    return in_more_than[-1]


def added(numbers: Iterable[Sequence[Bits]]) -> list[Bits]:
    """The sum of numbers that are stored in slices, in slices."""
    total: list[Bits] = []
    for slices in numbers:
        pairs, total, carry = list(zip_longest(total, slices, fillvalue=0)), [], 0
        for one, other in pairs:
            total.append(one ^ other ^ carry)
            carry = one & other | carry & (one ^ other)
        total += [carry] if carry else []
    return total
