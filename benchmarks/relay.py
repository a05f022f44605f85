"""What passing Glance's images on to hosts costs the reconciler, and its claims.

    python -m benchmarks.relay [--downloads 4] [--mb-per-second 30]

A real server on SQLite, with one client that claims all the while. Glance is a stand-in, and curl
stands for each host. A rate of 0 lets them read as fast as they can.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.stalls import claiming
from tests.reconciler.openstack.sources.test_relaying import first_order
from tests.support.claims import add_provider
from tests.support.server import Server
from tests.support.storage_cloud import StorageCloud

IMAGE_MB = 256


def download(server, url, count, rate):
    command = ["curl", "-fsS", "--noproxy", "*", "--limit-rate", f"{rate}M", "-o", os.devnull]
    hosts = [
        subprocess.Popen([*command, "-H", f"X-Auth-Token: {server.token}", url])
        for _ in range(count)
    ]
    assert {each.wait() for each in hosts} == {0}


def summary(waits):
    median, last = statistics.median(waits), statistics.quantiles(waits, n=100)[-1]
    return (
        f"median {median * 1e3:.1f} ms, 99% {last * 1e3:.1f} ms, at most {max(waits) * 1e3:.0f} ms"
    )


def measure(server, url, count, rate):
    provider, process = (
        add_provider(server.http, "busy", VCPU=10**9),
        psutil.Process(server.process.pid),
    )
    before, started = sum(process.cpu_times()[:2]), time.perf_counter()
    download(server, url, count, rate)
    gb, took = count * IMAGE_MB / 1024, time.perf_counter() - started
    used = sum(process.cpu_times()[:2]) - before
    print(f"{gb:g} GB in {took:.1f} s, with {used / gb:.2f} s of the reconciler's CPU for each")
    with claiming(server, provider) as quiet:
        time.sleep(took)
    with claiming(server, provider) as busy:
        download(server, url, count, rate)
    print(f"beside claims they get {gb * 1024 / sum(busy):.0f} MB/s in all")
    print(f"claims alone: {summary(quiet)}\nclaims beside them: {summary(busy)}")
    print(f"the median is {statistics.median(busy) / statistics.median(quiet):.2f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--downloads", type=int, default=4)
    parser.add_argument("--mb-per-second", type=int, default=30, help="for each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, StorageCloud() as cloud:
        clouds = Path(scratch, "clouds.yaml")
        clouds.write_text(json.dumps({"clouds": {"it": cloud.cloud_entry("service")}}))
        os.environ["OS_CLIENT_CONFIG_FILE"] = str(clouds)
        with Server(scratch, config='[sources]\ncloud = "it"\nimages = "glance"') as server:
            image = cloud.add_image("it", bytes(IMAGE_MB << 20), "demo")
            host, order = asyncio.run(first_order(server, image))
            url = f"{server.url}{order.guest.image.url}?hostId={host}"
            measure(server, url, options.downloads, options.mb_per_second)


if __name__ == "__main__":
    main()
