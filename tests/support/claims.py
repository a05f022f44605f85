"""Providers and claims through a server's Placement API."""

import uuid


def add_provider(http, name, **totals):
    made = http.post("/resource_providers", json={"name": name}).raise_for_status().json()
    inventories = {each: {"total": total} for each, total in totals.items()}
    body = {"resource_provider_generation": 0, "inventories": inventories}
    http.put(f"/resource_providers/{made['uuid']}/inventories", json=body).raise_for_status()
    return made["uuid"]


def claim(http, provider, consumer=None, **amounts):
    """The new consumer's UUID, and the response."""
    consumer = consumer or str(uuid.uuid4())
    body = {
        "allocations": {provider: {"resources": amounts}},
        "project_id": "project",
        "user_id": "user",
        "consumer_generation": None,
        "consumer_type": "INSTANCE",
    }
    return consumer, http.put(f"/allocations/{consumer}", json=body)


def holders(http, provider):
    """What each consumer holds on the provider."""
    listed = http.get(f"/resource_providers/{provider}/allocations").raise_for_status().json()
    return {consumer: held["resources"] for consumer, held in listed["allocations"].items()}
