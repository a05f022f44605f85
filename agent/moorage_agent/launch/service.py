"""The agent's side of `POST /v1/sync/builds`.

One thread waits for orders and another reports progress, so that neither delays the other. Orders
are taken only from the first and progress goes only by the second, so each stays in sequence.
A third watches which guests run, and brings them back after a reboot.
"""

import contextlib
import fcntl
import functools
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from moorage_agent.console.sessions import Consoles
from moorage_agent.launch.downloads import RelayClient
from moorage_agent.launch.host import BuildHost
from moorage_agent.launch.reboots import Reboots
from moorage_agent.launch.records import AttemptRecords, make_directory
from moorage_agent.launch.storage import launch_directory
from moorage_agent.launch.workers import Workers
from moorage_agent.settings import Settings
from moorage_agent.sync import Backoff, asked_delay, may_pass
from moorage_agent.virt.serial import SerialPort
from moorage_common.client import Client
from moorage_common.errors import MoorageError
from moorage_common.wire.builds import BUILDS_PATH, BuildsRequest, BuildsResponse

log = structlog.get_logger()

_POLL_SECONDS = 30.0
_ANSWER_SECONDS = 30.0
_STOP_SECONDS = 2.0
_LOOK_SECONDS = 0.2
_WATCH_SECONDS = 10.0
_PRUNE_SECONDS = 86400.0


@contextlib.contextmanager
def launching(
    make_client: Callable[[], Client],
    settings: Settings,
    state_dir: Path,
    host_id: str,
    accepted: threading.Event,
    rescan: Callable[[], None],
    port: type[SerialPort] = SerialPort,
) -> Iterator[None]:
    """Build guests meanwhile. Leaving it stops no guest, and the next run resumes each build.

    Orders are fetched only while `accepted` is set: a clone with the same host ID, whose reports
    the reconciler refuses, must not build second copies.
    """
    consoles = Consoles(make_client, settings, host_id, port)
    service = _Service(make_client, host_id, accepted, rescan, consoles)
    directory = make_directory(state_dir, "builds")
    # After a reload, the earlier builders may still be inside a call to libvirt.
    lock = (directory / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        records = AttemptRecords(directory, service.news.set)
        relay = RelayClient(make_client, host_id)
        site = BuildHost(settings, launch_directory(settings, state_dir), records, rescan, relay)
    except BaseException:
        lock.close()
        raise

    def serve() -> None:
        with lock:
            service.serve(site)

    thread = threading.Thread(target=serve, name="launch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        service.stop()
        consoles.stop()
        thread.join(_STOP_SECONDS)


class _Service:
    def __init__(
        self,
        make_client: Callable[[], Client],
        host_id: str,
        accepted: threading.Event,
        rescan: Callable[[], None],
        consoles: Consoles,
    ) -> None:
        self._consoles = consoles
        self._make_client = make_client
        self._host_id = host_id
        self._accepted = accepted
        self._rescan = rescan
        self._stopping = threading.Event()
        self._known: str | None = None
        self._complaint = ""
        self.news = threading.Event()

    def stop(self) -> None:
        self._stopping.set()
        self.news.set()

    def serve(self, site: BuildHost) -> None:
        workers = Workers(site, self._stopping)
        reboots = Reboots(site, workers)
        watch = functools.partial(self._watch, reboots)
        # A guest that is shut down unseen would pass for one that the next reboot stopped.
        observe = functools.partial(reboots.look, ask_leave=lambda _: ())
        watcher = threading.Thread(target=self._repeat, args=[watch, workers, observe], daemon=True)
        if self._wait_until_accepted(observe):
            workers.resume()
            for exchange in (self._poll, self._report):
                threading.Thread(target=self._repeat, args=[exchange, workers], daemon=True).start()
        watcher.start()
        while not self._stopping.is_set():
            with contextlib.suppress(OSError):
                site.records.forget_old()
                site.tasks.forget_old()
            if site.settings.launches:
                site.evict_images()
            self._stopping.wait(_PRUNE_SECONDS)
        watcher.join()
        workers.join()
        site.control.close()

    def _poll(self, client: Client, workers: Workers) -> None:
        asked = time.monotonic()
        request = BuildsRequest(self._host_id, known=self._known, wait=_POLL_SECONDS)
        known, self._known = self._known, None
        answer = _send(client, request)
        self._known = answer.version
        if known is None:
            log.info("taking build orders")
            self._rescan()  # A reconciler that has restarted starts nothing until it has a report.
        self._consoles.take(answer.consoles)
        workers.take(answer.orders)
        self.news.set()  # A reconciler that has restarted may need to hear it all again.
        if answer.version == known:  # Should it not wait, we do not spin.
            self._stopping.wait(asked + 1 - time.monotonic())

    def _report(self, client: Client, workers: Workers) -> None:
        self.news.wait()
        self.news.clear()
        if not self._stopping.is_set() and (progress := workers.progress()):
            try:
                _send(client, BuildsRequest(self._host_id, progress))
            except MoorageError:
                self.news.set()
                raise

    def _watch(self, reboots: Reboots, client: Client, _workers: Workers) -> None:
        def ask_leave(instances: tuple[str, ...]) -> tuple[str, ...]:
            return _send(client, BuildsRequest(self._host_id, rebooted=instances)).may_restart

        reboots.look(ask_leave)
        self._stopping.wait(_WATCH_SECONDS)

    def _repeat(
        self,
        exchange: Callable[[Client, Workers], None],
        workers: Workers,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        away, refused = Backoff(0.25, 5), Backoff(1, 30)
        while self._wait_until_accepted(meanwhile):
            try:
                with self._make_client() as client:
                    while self._accepted.is_set() and not self._stopping.is_set():
                        exchange(client, workers)
                        self._complaint = ""
                        away.reset()
                        refused.reset()
            except MoorageError as error:
                if str(error) != self._complaint:
                    self._complaint = str(error)
                    log.warning("builds cannot be exchanged", error=str(error))
                backoff = away if may_pass(error) else refused
                self._stopping.wait(max(backoff.delay(), asked_delay(error)))
            except Exception:
                log.exception("internal error in the exchange of builds")
                self._stopping.wait(refused.delay())

    def _wait_until_accepted(self, meanwhile: Callable[[], None] | None) -> bool:
        """False if the agent stops first."""
        due = time.monotonic()
        while not (self._stopping.is_set() or self._accepted.wait(_LOOK_SECONDS)):
            if meanwhile and time.monotonic() >= due:
                meanwhile()
                due = time.monotonic() + _WATCH_SECONDS
        return not self._stopping.is_set()


def _send(client: Client, request: BuildsRequest) -> BuildsResponse:
    timeout = request.wait + _ANSWER_SECONDS
    return client.call("POST", BUILDS_PATH, BuildsResponse, body=request, timeout=timeout)
