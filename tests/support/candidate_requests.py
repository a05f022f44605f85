"""Fleets and candidate queries as Placement API requests."""

from collections import Counter

import msgspec

from tests.support.brute_force import as_key
from tests.support.random_fleets import new_uuid


def at_version(minor):
    return {"OpenStack-API-Version": f"placement 1.{minor}"}


def load(http, providers, rng):
    """Create providers, parents first, with their usage. Give the consumers made."""
    consumers = []
    for each in providers:
        body = {"uuid": each.uuid, "name": each.name, "parent_provider_uuid": each.parent}
        http.post("/resource_providers", json=body).raise_for_status()
        if each.used:
            # Usage may break the real units and capacity, so it is claimed before they are set.
            _put(http, each, "inventories", {name: {"total": n} for name, n in each.used.items()})
            consumers.append(new_uuid(rng))
            claim = {"allocations": {each.uuid: {"resources": each.used}}}
            claim |= {"project_id": "p", "user_id": "u"}
            path = f"/allocations/{consumers[-1]}"
            http.put(path, json=claim, headers=at_version(12)).raise_for_status()
        inventories = {name: msgspec.structs.asdict(it) for name, it in each.inventories.items()}
        _put(http, each, "inventories", inventories)
        _put(http, each, "traits", sorted(each.traits))
        _put(http, each, "aggregates", each.aggregates)
    return consumers


def unload(http, providers, consumers):
    for uuid in consumers:
        http.delete(f"/allocations/{uuid}").raise_for_status()
    for each in reversed(providers):
        http.delete(f"/resource_providers/{each.uuid}").raise_for_status()


def _put(http, provider, part, value):
    if value:
        path = f"/resource_providers/{provider.uuid}"
        body = {"resource_provider_generation": http.get(path).json()["generation"], part: value}
        http.put(f"{path}/{part}", json=body).raise_for_status()


def query_string(query):
    terms = []
    for group in query.groups:
        amounts = ",".join(f"{name}:{amount}" for name, amount in group.resources.items())
        terms += [f"resources{group.suffix}={amounts}"] * bool(amounts)
        terms += [f"in_tree{group.suffix}={group.in_tree}"] * bool(group.in_tree)
        terms += [f"required{group.suffix}={each}" for each in _trait_values(group.traits)]
        for sign, sets in (("", group.aggregates.required), ("!", [group.aggregates.forbidden])):
            listed = [",".join(sorted(each)) for each in sets if each]
            terms += [f"member_of{group.suffix}={sign}in:{each}" for each in listed]
    terms += [f"root_required={each}" for each in _trait_values(query.root_traits)]
    terms += [f"same_subtree={','.join(sorted(each))}" for each in query.same_subtree]
    if len(query.groups) > 1:
        terms.append(f"group_policy={'isolate' if query.isolate else 'none'}")
    return "&".join(terms)


def _trait_values(traits):
    plain = [min(each) for each in traits.required if len(each) == 1]
    plain += [f"!{name}" for name in sorted(traits.forbidden)]
    any_of = [f"in:{','.join(sorted(each))}" for each in traits.required if len(each) > 1]
    return [",".join(plain)] * bool(plain) + any_of


def offered(body):
    """The candidates of an answer at any microversion, in no order."""
    counted = Counter()
    for request in body["allocation_requests"]:
        rows = request["allocations"]
        if isinstance(rows, list):
            rows = {row["resource_provider"]["uuid"]: row for row in rows}
        amounts = {uuid: row["resources"] for uuid, row in rows.items()}
        counted[as_key(amounts, request.get("mappings", {}))] += 1
    return counted
