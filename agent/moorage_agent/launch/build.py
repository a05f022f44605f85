"""The steps from an order to a running guest. Each can be repeated after a kill."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import get_args

from msgspec.structs import replace

from moorage_agent.gaps import Unreadable
from moorage_agent.launch import storage
from moorage_agent.launch.attachments import (
    check_networks,
    check_volumes_free,
    find_volumes,
    with_switch,
)
from moorage_agent.launch.attempt import LocalAttempt
from moorage_agent.launch.definition import Disks, domain_xml
from moorage_agent.launch.failures import BuildFailure, Interrupted, NotAnywhere, NotHere
from moorage_agent.launch.files import NO_FILE, file_id
from moorage_agent.launch.recheck import release_slices, take_devices
from moorage_agent.launch.remote_volumes import store_passwords
from moorage_agent.launch.removal import plan_removal
from moorage_agent.launch.seed import write_seed
from moorage_agent.launch.storage import CONSOLE, DISK, GB, STARTED, BaseImage
from moorage_agent.launch.waiting import CHECK_SECONDS, holding, in_background, result_of
from moorage_agent.moves.identity import note_identities
from moorage_agent.virt.control import VirtError
from moorage_common.wire.builds import GuestSpec, NetworkSpec, Order, Step

_STEPS: tuple[Step, ...] = get_args(Step)
_SMALLEST_DISK = 1024**2
"""The BIOS cannot boot from a disk that is smaller than one cylinder."""
_FAILED: dict[Step, str] = {
    "networking": "the host could not prepare the guest",
    "block_device_mapping": "the host could not prepare the disks",
    "spawning": "the hypervisor could not start the guest",
}


def _is_plugged(network: NetworkSpec, order: Order) -> bool:
    return network.name in order.plugged or network.port in order.plugged


class GuestBuilder:
    def __init__(
        self, attempt: LocalAttempt, guest: GuestSpec, latest: Callable[[], Order]
    ) -> None:
        """`latest` gives the order as it stands now, or raises `Interrupted`."""
        self._attempt = attempt
        self._site = attempt.site
        self._control = attempt.site.control
        self._guest = guest
        self._latest = latest
        self._instance = attempt.record.instance

    def run(self) -> None:
        """Go as far as the order allows. A failure is recorded, and left to be rolled back."""
        attempt = self._attempt
        # Outside the `try`: while libvirt cannot say what became of a domain, nothing has failed.
        defined = attempt.record.may_have_domain and attempt.power() is not None
        try:
            with self._explained():
                if not defined:
                    with holding(self._site.slots, self._check):
                        self._define()
                attempt.note(phase="ready", step="spawning", may_have_domain=True)
                if self._latest().may_start:
                    self._start()
        except BuildFailure as error:
            failure = error.report(self._step)
            attempt.log.warning("build failed", step=failure.step, error=failure.detail)
            attempt.note(phase="building", failure=failure)

    def prepare(self) -> str | None:
        """For a guest that moves here: all but its domain, whose XML it returns."""
        with self._explained(), holding(self._site.slots, self._check):
            return self._prepare()

    def define(self) -> None:
        """For a guest that is evacuated here."""
        with self._explained(), holding(self._site.slots, self._check):
            self._define()

    def _define(self) -> None:
        if xml := self._prepare():
            self._attempt.note(may_have_domain=True)
            # Once more, as defining would replace a domain made meanwhile.
            if not self._is_defined():
                self._control.define(xml)

    def _prepare(self) -> str | None:
        """None if it is defined already."""
        attempt, guest = self._attempt, self._guest
        self._begin("networking")
        if self._is_defined():
            return None
        platform = self._site.platform()  # Before a download that would be in vain.
        self._check_disk_unused()
        attempt.keep(release_slices(self._site, attempt.record))
        attempt.record = self._site.claim(attempt.record, guest)
        networks = in_background("networks", lambda: check_networks(self._control, guest.networks))

        def check() -> None:
            self._check()
            if networks.done():
                networks.result()

        self._begin("block_device_mapping", disk=None)
        volumes = find_volumes(self._control, guest.volumes, self._instance, self._site.shares)
        storage.make_directory(attempt.directory)
        store_passwords(self._control, attempt.directory, self._instance, guest.volumes)
        note_identities(attempt.directory, volumes, self._site.settings.sysfs)
        base = self._site.images.get(guest.image, attempt.directory, check) if guest.image else None
        if size := self._root_size(base):
            storage.make_disk(attempt.directory / DISK, size, base)
        result_of(networks, self._check)

        self._begin("spawning", disk=file_id(attempt.directory / DISK) if size else NO_FILE)
        claim = attempt.record.claim
        assert claim is not None
        if claim.slices:
            self._take_devices()
        storage.make_file(attempt.directory / CONSOLE)
        write_seed(attempt.directory / storage.SEED_ISO, self._instance, guest)
        disks = Disks(bool(size), base, volumes)
        guest = replace(guest, networks=tuple(map(with_switch, guest.networks)))
        cpus = self._site.cpus_by_node()
        where = platform.architecture, platform.virt_type
        model = self._control.common_cpu(*where, guest.cpus) if guest.cpus else None
        return domain_xml(attempt.record, claim, guest, disks, platform, cpus, model)

    def _is_defined(self) -> bool:
        found = self._control.find(self._instance)
        if found and not self._attempt.owns(found):
            # On another host it would be a second copy.
            raise NotAnywhere(
                "a guest with this ID exists already",
                f"domain {self._instance} is on the host, and this attempt did not create it",
            )
        return found is not None

    def _check_disk_unused(self) -> None:
        """A build that begins again makes its disk afresh."""
        disk, record = self._attempt.directory / DISK, self._attempt.record
        if disk.exists() and (why := plan_removal(self._control, record, None).kept.get(str(disk))):
            raise NotHere(_FAILED["block_device_mapping"], f"{disk} cannot be replaced: {why}")

    def _take_devices(self) -> None:
        guest = self._latest().guest or self._guest
        take_devices(self._site, self._attempt.record, guest.withheld)

    def _root_size(self, base: BaseImage | None) -> int:
        """A flavor with no disk gives the image's own size."""
        size, needed = self._guest.disk_gb * GB, base.size if base else 0
        if 0 < size < needed:
            raise NotAnywhere(
                f"the image needs a disk of {-(-needed // GB)} GB, "
                f"and the flavor has {self._guest.disk_gb} GB"
            )
        return size or (max(needed, _SMALLEST_DISK) if base else 0)

    def _start(self) -> None:
        """Always by way of a pause, so that a domain found running is known to have been ready."""
        attempt = self._attempt
        if attempt.power() == "off":
            with holding(self._site.slots, self._check):
                self._check()
                volumes, shares = self._guest.volumes, self._site.shares
                check_volumes_free(self._control, volumes, self._instance, shares)
                self._take_devices()
                self._control.start_paused(self._instance)
        if attempt.power() == "paused":
            self._wait_until_plugged()
            self._check()
            storage.make_file(attempt.directory / STARTED)
            self._control.resume(self._instance)
        # A guest that runs and at once powers itself off has still been built.
        if (power := attempt.power()) != "running" and not (
            power == "off" and (attempt.directory / STARTED).exists()
        ):
            raise NotHere(_FAILED["spawning"], f"its domain is {power or 'gone'}, not running")
        attempt.activate()

    def _wait_until_plugged(self) -> None:
        paused_at = time.monotonic()
        awaited = [each for each in self._guest.networks if each.plug_timeout is not None]
        while awaited := [each for each in awaited if not _is_plugged(each, self._latest())]:
            self._check()
            waited = time.monotonic() - paused_at
            for network in [each for each in awaited if waited >= (each.plug_timeout or 0)]:
                late = (
                    f"network {network.name} was not plugged within {network.plug_timeout:g}s: "
                    "no network-vif-plugged event came"
                )
                if network.plug_fatal:
                    raise NotAnywhere(late, step="networking")
                self._attempt.note(warnings=tuple({*self._attempt.record.warnings, late}))
                awaited.remove(network)
            time.sleep(CHECK_SECONDS)

    @property
    def _step(self) -> Step:
        return self._attempt.record.step or _STEPS[0]

    def _begin(self, step: Step, **changes: object) -> None:
        self._check()
        self._attempt.note(phase="building", step=step, **changes)

    def _check(self) -> None:
        if self._latest().want != "run":
            raise Interrupted

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (BuildFailure, Interrupted):
            raise
        except (VirtError, OSError, Unreadable) as error:
            raise NotHere(_FAILED[self._step], str(error)) from error
        except Exception as error:  # Even a bug must end in a rollback, not in a stuck build.
            self._attempt.log.exception("internal error in a build")
            raise NotHere(_FAILED[self._step], f"internal error: {error!r}") from error
