"""Holding a server's candidates to the benchmark's copy of the fleet."""

from __future__ import annotations

from collections import Counter
from typing import Any

import msgspec

from benchmarks.placement.errors import BenchError, require
from benchmarks.placement.fleet import Fleet, Host
from benchmarks.placement.queries import Query


def check_candidate(fleet: Fleet, query: Query, candidate: Any) -> Host:
    allocation = {key: value["resources"] for key, value in candidate["allocations"].items()}
    mappings = {suffix: sorted(keys) for suffix, keys in candidate["mappings"].items()}
    roots = {fleet.providers[key].root for key in allocation} - {fleet.pool.uuid}
    require(len(roots) == 1, f"a candidate must use exactly one host: {candidate}")
    host = fleet.by_root[roots.pop()]
    reachable = {provider.uuid: provider for provider in host.reachable}

    # Rebuild the allocation from the request and the mappings; it must match.
    rebuilt: dict[str, Counter[str]] = {key: Counter() for key in allocation}
    require(mappings.keys() == query.groups.keys(), f"wrong request groups: {candidate}")
    for suffix, amounts in query.groups.items():
        require(not suffix or len(mappings[suffix]) == 1, f"split request group: {candidate}")
        for resource, amount in amounts.items():
            givers = [key for key in mappings[suffix] if resource in allocation[key]]
            require(len(givers) == 1, f"{resource} must come from one provider: {candidate}")
            rebuilt[givers[0]][resource] += amount
    require(rebuilt == allocation, f"amounts differ from the request: {candidate}")
    require(
        all(key in reachable and reachable[key].fits(a) for key, a in allocation.items()),
        f"a candidate does not fit: {candidate}",
    )
    if query.root_required:
        require(query.root_required in host.root.traits, f"root lacks a trait: {candidate}")
    if query.same_subtree:
        parent, child = (mappings[suffix][0] for suffix in query.same_subtree)
        require(reachable[child].parent == parent, f"not in the same subtree: {candidate}")
    return host


def check_answer(fleet: Fleet, query: Query, expected: int, body: bytes) -> int:
    """Raise unless the answer is right; return how many hosts it offers."""
    try:
        answer = msgspec.json.decode(body)
        candidates, summaries = answer["allocation_requests"], answer["provider_summaries"]
        require(len(candidates) == expected, f"{len(candidates)} candidates, expected {expected}")
        hosts = {h.root.uuid: h for h in (check_candidate(fleet, query, c) for c in candidates)}
        distinct = {
            (
                frozenset((s, key) for s, keys in c["mappings"].items() for key in keys),
                frozenset((key, r) for key, a in c["allocations"].items() for r in a["resources"]),
            )
            for c in candidates
        }
        require(len(distinct) == expected, "duplicate candidates")
        needed = {provider.uuid for host in hosts.values() for provider in host.tree}
        needed.update(key for candidate in candidates for key in candidate["allocations"])
        require(needed <= summaries.keys(), "provider summaries are missing")
        for key, summary in summaries.items():
            provider = fleet.providers[key]
            truth = {
                "resources": {
                    r: {"capacity": n, "used": provider.used[r]}
                    for r, n in provider.capacity.items()
                },
                "traits": sorted(provider.traits),
                "parent_provider_uuid": provider.parent,
                "root_provider_uuid": provider.root,
            }
            given = {**summary, "traits": sorted(summary["traits"])}
            require(given == truth, f"summary of {provider.name} is {given}, expected {truth}")
    except (KeyError, TypeError, AttributeError, msgspec.DecodeError) as error:
        raise BenchError(f"malformed answer: {error!r}") from error
    return len(hosts)
