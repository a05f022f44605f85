"""The candidate queries, and their right answers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.placement.fleet import AVX2, VF, Allocation, Amounts, Fleet, Host, Provider


@dataclass(frozen=True)
class Query:
    groups: dict[str, Amounts]  # request group suffix -> resources
    limit: int
    isolate: bool = False
    root_required: str | None = None
    same_subtree: tuple[str, str] | None = None  # (parent's group, child's group)
    satisfiable: bool = True

    def variant(self, serial: int) -> Query:
        """The same question in different words: free memory comes in steps of 2048 MB."""
        groups = {
            suffix: {r: n - serial % 2000 if r == "MEMORY_MB" else n for r, n in amounts.items()}
            for suffix, amounts in self.groups.items()
        }
        return replace(self, groups=groups)

    @property
    def path(self) -> str:
        terms = [
            f"resources{suffix}=" + ",".join(f"{r}:{n}" for r, n in amounts.items())
            for suffix, amounts in self.groups.items()
        ]
        if self.root_required:
            terms.append(f"root_required={self.root_required}")
        if self.same_subtree:
            terms.append("same_subtree=" + ",".join(self.same_subtree))
        if len(self.groups) > 1:
            terms.append("group_policy=" + ("isolate" if self.isolate else "none"))
        return "/allocation_candidates?" + "&".join([*terms, f"limit={self.limit}"])

    def solutions(self, host: Host) -> Iterator[tuple[Allocation, dict[str, list[str]]]]:
        """Every (allocation, mappings) that is a right answer on this host."""
        if self.root_required and self.root_required not in host.root.traits:
            return
        # The unnamed group may take each resource from a different provider.
        wants = [("", {r: n}) for r, n in self.groups.get("", {}).items()]
        wants += [(suffix, amounts) for suffix, amounts in self.groups.items() if suffix]
        choices = [[p for p in host.reachable if p.fits(amounts)] for _, amounts in wants]

        def extend(chosen: list[Provider]) -> Iterator[list[Provider]]:
            if len(chosen) == len(wants):
                yield chosen
                return
            for provider in choices[len(chosen)]:
                trial = [*chosen, provider]
                sharing = [want for want, p in zip(wants, trial, strict=False) if p is provider]
                if self.isolate and sum(1 for suffix, _ in sharing if suffix) > 1:
                    continue
                if provider.fits(sum((Counter(a) for _, a in sharing), Counter[str]())):
                    yield from extend(trial)

        for chosen in extend([]):
            allocation: Allocation = {}
            mappings: dict[str, list[str]] = {}
            for (suffix, amounts), provider in zip(wants, chosen, strict=True):
                taken = allocation.setdefault(provider.uuid, {})
                taken.update({r: taken.get(r, 0) + n for r, n in amounts.items()})
                mappings[suffix] = sorted({*mappings.get(suffix, ()), provider.uuid})
            if self.same_subtree:
                by_group = {suffix: p for (suffix, _), p in zip(wants, chosen, strict=True)}
                if by_group[self.same_subtree[1]].parent != by_group[self.same_subtree[0]].uuid:
                    continue
            yield allocation, mappings

    def expected_count(self, fleet: Fleet) -> int:
        if not self.satisfiable:
            return 0
        everything = itertools.chain.from_iterable(map(self.solutions, fleet.hosts))
        return sum(1 for _ in itertools.islice(everything, self.limit))


def alike(prefix: str, count: int, resource: str) -> dict[str, Amounts]:
    return {f"{prefix}{n + 1}": {resource: 1} for n in range(count)}


SMALL = {"VCPU": 2, "MEMORY_MB": 4096, "DISK_GB": 20}
LARGE = {"VCPU": 8, "MEMORY_MB": 16_384}
QUERIES = {
    "flat": Query({"": SMALL}, 1000),
    "flat10": Query({"": SMALL}, 10),
    # The disk group is named because upstream drops valid candidates when the
    # unnamed group can be met by a sharing provider alone.
    "nested": Query(
        {"_DISK": {"DISK_GB": 20}, "_NUMA": {"VCPU": 4, "MEMORY_MB": 8192}, "_NIC": {VF: 1}},
        1000,
        root_required=AVX2,
        same_subtree=("_NUMA", "_NIC"),
    ),
    "gpu": Query({"": LARGE, **alike("_G", 6, "PGPU")}, 1000),
    # Nine GPUs on eight-GPU hosts: refuted by adding up a host's capacity.
    "wide-nofit": Query({"": LARGE, **alike("_G", 9, "PGPU")}, 1000, satisfiable=False),
    # Three isolated VFs on two-PF hosts: the totals fit, so adding up does not refute it.
    "pigeonhole": Query(
        {"": LARGE, **alike("_G", 3, "PGPU"), **alike("_N", 3, VF)},
        1000,
        isolate=True,
        satisfiable=False,
    ),
}
