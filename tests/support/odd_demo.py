"""The demo, with one more host, on which every name and reason looks like markup."""

import asyncio
import contextlib

import httpx
from msgspec.structs import replace

from tests.support.agents import SimAgent, domain, gpu, host_tree
from tests.support.demo import running_demo

ODD_HOST = "<script>"
ODD_GUEST = '"><script>alert(1)</script><img src=x onerror=alert(2)>'
FAILED, TAKEN = "0000:08:00.0", "0000:09:00.0"


@contextlib.contextmanager
def odd_demo(directory):
    async def join():
        cards = [gpu(FAILED), replace(gpu(TAKEN), cannot_build="<i>no IOMMU")]
        tree = replace(host_tree(rack="<b>z", devices=cards), cannot_build="<i>no KVM")
        agent = SimAgent(ODD_HOST, tree, interval=3600)
        agent.start(domain(ODD_GUEST, pci_devices=(TAKEN,)))
        async with httpx.AsyncClient(
            base_url=demo.url, headers=demo.http.headers, trust_env=False, timeout=60
        ) as http:
            assert (await agent.sync(http)).applied

    with running_demo(directory) as demo:
        asyncio.run(join())
        demo.http.patch(f"/v1/hosts/{ODD_HOST}", json={"disabled": True}).raise_for_status()
        failed = {"device": FAILED, "reason": "<i>ECC errors"}
        demo.http.post(f"/v1/hosts/{ODD_HOST}/withhold", json=failed).raise_for_status()
        yield demo


def token_for(server, policy="member", project="shop"):
    wanted = {"principal": "tenant", "project": project, "policy": policy}
    return server.http.post("/v1/tokens", json=wanted).raise_for_status().json()["token"]


def instance_named(server, name):
    (found,) = server.http.get("/v1/instances", params={"name": name}).json()["instances"]
    return found
