"""How fast the web page is for a fleet and one ten times as large, and what open tabs cost.

    python -m benchmarks.web [--hosts 10000] [--seconds 120] [--screenshot FILE]

The reconciler is the real application over HTTP, with 40 hosts to a rack and 20 guests to a host.
The browser is headless Chromium, with an empty cache each time.
"""

import argparse
import asyncio
import contextlib
import gc
import statistics
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.heal import populate
from moorage_common.wire.tree import Topology
from moorage_reconciler.access.auth import NoAuth, TokenAuth
from moorage_reconciler.advice.watch import Watch
from moorage_reconciler.app import http, listening
from moorage_reconciler.app.build import build
from moorage_reconciler.app.config import ServerConfig
from moorage_reconciler.app.parts import Parts, working
from moorage_reconciler.ledger.clock import steady_clock
from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.model.host import HOSTS
from moorage_reconciler.model.instance import INSTANCES, Instance
from moorage_reconciler.store.sqlite import SqliteStore
from tests.support.browser import CHROMIUM, chromium

HOSTS_PER_RACK = 40
RUNS = 5
FIRST_SCREENS = 5
TOKEN = {"X-Auth-Token": "admin"}
WORST_GROWTH = 12

# The second frame begins only once the first has been painted.
PAINTED = "await new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)));"
WATCH = f"""
window.drawn = new Promise((done) => new MutationObserver(async (_, observer) => {{
  if (!document.querySelector("%s")) return;
  observer.disconnect();
  {PAINTED}
  done(performance.now());
}}).observe(document, {{childList: true, subtree: true}}));
"""
CHOOSE = f"""async (select, value) => {{
  const started = performance.now();
  select.value = value;
  select.dispatchEvent(new Event("input"));
  {PAINTED}
  return performance.now() - started;
}}"""
TYPE = f"""async (input, [text, wanted]) => {{
  const started = performance.now();
  input.focus();
  input.value = text;
  input.dispatchEvent(new Event("input"));
  do {{ {PAINTED} }} while (!document.querySelector(wanted));
  return performance.now() - started;
}}"""
FETCH = "performance.getEntriesByName(`${location.origin}/v1/overview`)[0].duration"


def into_racks(draft):
    for number, host in enumerate(list(draft.all(HOSTS))):
        draft.put(HOSTS, replace(host, topology=Topology(f"r{number // HOSTS_PER_RACK}")))


async def adopt(ledger, evidence):
    """Only the records, which is far quicker than the tracker. Gives the last guest's UUID."""

    def write(host, draft):
        for each in evidence[host].domains.values():
            instance = Instance(each.uuid, "project", each.name, "ACTIVE", host=host)
            draft.put(INSTANCES, replace(instance, created_at=draft.now))
        return each.uuid

    hosts = list(ledger.fleet.records(HOSTS))
    return (await asyncio.gather(*(ledger.write(partial(write, each)) for each in hosts)))[-1]


def opened(context, url, selector):
    """The page, and the milliseconds until it had painted something that matches."""
    page = context.new_page()
    page.set_default_timeout(300_000)
    page.add_init_script(WATCH % selector)
    page.goto(url)
    return page, page.evaluate("window.drawn")


def browse(url, hosts, guest, screenshot):
    """The median milliseconds, by what was waited for."""
    runs = []
    with chromium() as browser:
        for _ in range(RUNS):
            with browser.new_context(extra_http_headers=TOKEN) as context:
                page, run = opened(context, f"{url}/ui#/fleet", ".map")
                run = {"heat map": run, "of that, /v1/overview": page.evaluate(FETCH)}
                assert page.evaluate("document.querySelectorAll('.map .cell').length") == hosts
                if screenshot and not runs:
                    page.screenshot(path=screenshot)
                selects = page.locator("select")
                run["another class"] = selects.nth(0).evaluate(CHOOSE, "MEMORY_MB")
                run["fullest first"] = selects.nth(1).evaluate(CHOOSE, "fullest")
                page.close()
            with browser.new_context(extra_http_headers=TOKEN) as context:
                page, run["first screen"] = opened(context, f"{url}/ui", ".concern")
            with browser.new_context(extra_http_headers=TOKEN) as context:
                page, run["guests list"] = opened(context, f"{url}/ui#/guests", ".rows")
                box = page.locator(".search input")
                for name, typed in {
                    "search, half of all names": ["vm1", "#match-11"],
                    "search, a UUID": [guest[:13], "#match-0 code"],
                }.items():
                    run[name] = box.evaluate(TYPE, typed)
            runs.append(run)
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def share_of_a_core(url, seconds):
    """What the event loop spends on a tab of the heat map and several first screens."""
    loop_clock = time.pthread_getcpuclockid(threading.main_thread().ident)
    with chromium() as browser, browser.new_context(extra_http_headers=TOKEN) as context:
        for _ in range(FIRST_SCREENS):
            opened(context, f"{url}/ui", ".concern")
        page, _ = opened(context, f"{url}/ui#/fleet", ".map")
        before = time.clock_gettime(loop_clock)
        page.wait_for_timeout(1000 * seconds)
        return (time.clock_gettime(loop_clock) - before) / seconds


async def measure(hosts, directory, options):
    with (
        contextlib.closing(SqliteStore(directory / f"{hosts}.db")) as store,
        listening.bind("127.0.0.1:0") as listener,
    ):
        async with Ledger(store, steady_clock()).running() as ledger:
            parts = Parts(ServerConfig(), ledger)
            gc.disable()
            await populate(ledger, parts.evidence, hosts)
            await ledger.write(into_racks)
            guest = await adopt(ledger, parts.evidence)
            gc.freeze()  # As the server does once it has loaded.
            gc.enable()
            app, url = build(parts, NoAuth(TokenAuth(ledger))), listening.local_url(listener)
            # The other workers would spend minutes on looking at the guests.
            watches = [e for e in parts.workers if isinstance(getattr(e, "__self__", 0), Watch)]
            async with http.serving(app, listener, None), working(watches):
                times = await asyncio.to_thread(browse, url, hosts, guest, options.screenshot)
                print(f"{hosts} hosts:", "; ".join(f"{k} {v:.0f} ms" for k, v in times.items()))
                if hosts == options.hosts:
                    share = await asyncio.to_thread(share_of_a_core, url, options.seconds)
                    print(f"{FIRST_SCREENS + 1} open tabs take {share:.1%} of a core")
    return times["heat map"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=120, help="for which tabs stay open")
    parser.add_argument("--screenshot", type=Path, metavar="FILE", help="of the larger fleet")
    options = parser.parse_args()
    if CHROMIUM is None:
        sys.exit("this needs Chromium: apt-get install chromium")
    with tempfile.TemporaryDirectory() as directory:
        small, large = (
            asyncio.run(measure(hosts, Path(directory), options))
            for hosts in (options.hosts // 10, options.hosts)
        )
    print(f"10 times the fleet takes {large / small:.1f} times as long")
    if large > WORST_GROWTH * small:
        sys.exit("the time grows faster than the fleet")


if __name__ == "__main__":
    main()
