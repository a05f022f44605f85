"""Putting the fleet into a server through the public API."""

from __future__ import annotations

import contextlib
import time

from benchmarks.placement.client import Connection, fan_out
from benchmarks.placement.errors import note, require
from benchmarks.placement.fleet import HOSTS_PER_RACK, Allocation, Fleet, Host, Provider
from benchmarks.placement.servers import Server

PROJECT = "00000000-0000-4000-8000-000000000001"
USER = "00000000-0000-4000-8000-000000000002"


def claim_body(allocation: Allocation) -> dict[str, object]:
    return {
        "allocations": {key: {"resources": amounts} for key, amounts in allocation.items()},
        "project_id": PROJECT,
        "user_id": USER,
        "consumer_generation": None,
        "consumer_type": "INSTANCE",
    }


async def load(server: Server, fleet: Fleet, clients: int = 4) -> None:
    async def create(connection: Connection, provider: Provider) -> None:
        body = {
            "uuid": provider.uuid,
            "name": provider.name,
            "parent_provider_uuid": provider.parent,
        }
        generation = (await connection.call("POST", "/resource_providers", body))["generation"]
        inventories = {
            resource: {"total": n // 4, "allocation_ratio": 4.0}
            if resource == "VCPU"
            else {"total": n}
            for resource, n in provider.capacity.items()
        }
        parts = {
            "inventories": inventories,
            "traits": provider.traits,
            "aggregates": provider.aggregates,
        }
        for part, value in parts.items():
            if value:
                answer = await connection.call(
                    "PUT",
                    f"/resource_providers/{provider.uuid}/{part}",
                    {"resource_provider_generation": generation, part: value},
                )
                generation = answer["resource_provider_generation"]

    async def create_host(connection: Connection, host: Host) -> None:
        for provider in host.tree:
            await create(connection, provider)
        if host.consumers:
            claims = {key: claim_body(allocation) for key, allocation in host.consumers.items()}
            await connection.call("POST", "/allocations", claims)

    with contextlib.closing(Connection(server)) as connection:
        listing = (await connection.call("GET", "/resource_providers"))["resource_providers"]
        if present := {provider["uuid"] for provider in listing}:
            require(
                present == fleet.providers.keys(),
                f"{server.name} must be empty or hold exactly this fleet",
            )
            return
        note(f"loading {len(fleet.providers)} providers into {server.name}")
        started, cpu = time.perf_counter(), server.cpu_seconds()
        await create(connection, fleet.pool)
    # One host per rack goes first, alone: servers create aggregates, projects
    # and users on first use, and that race is not what is being measured.
    await fan_out(server, fleet.hosts[::HOSTS_PER_RACK], create_host, clients=1)
    rest = (host for index, host in enumerate(fleet.hosts) if index % HOSTS_PER_RACK)
    await fan_out(server, rest, create_host, clients)
    wall, cpu = time.perf_counter() - started, server.cpu_seconds() - cpu
    print(f"{'load':<11}{server.name:<9}{wall:9.1f} s      cpu {cpu:.1f} s", flush=True)
