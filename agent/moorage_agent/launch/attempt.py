"""One attempt on this host: its record, its domain, and the rules for removing them.

The order of writes makes a kill harmless anywhere. The record comes before the directory, the
claim before a vGPU, `may_have_domain` before the domain, and `started` before the guest's first
instruction. Removal goes the other way.
"""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import fromstring

import structlog
from msgspec import structs

from moorage_agent.launch.failures import NotHere
from moorage_agent.launch.host import BuildHost
from moorage_agent.launch.recheck import release_slices
from moorage_agent.launch.records import FORMAT, AttemptRecord
from moorage_agent.launch.remote_volumes import forget_passwords
from moorage_agent.launch.removal import plan_removal, remove_files
from moorage_agent.launch.storage import DISK, EVACUATED, SEED_ISO, STARTED
from moorage_agent.virt import marks
from moorage_agent.virt.control import FoundDomain, Power, VirtError
from moorage_common.wire.builds import Order


class LocalAttempt:
    """Used only by the one worker that holds its instance."""

    def __init__(self, site: BuildHost, record: AttemptRecord) -> None:
        self.site = site
        self.record = record
        self.directory = Path(record.directory)
        self.log = structlog.get_logger().bind(instance=record.instance, attempt=record.attempt)

    @classmethod
    def of(cls, site: BuildHost, order: Order) -> "LocalAttempt":
        if record := site.records.get(order.attempt):
            return cls(site, record)
        directory = site.guests / order.attempt
        attempt = cls(site, AttemptRecord(FORMAT, order.instance, order.attempt, str(directory)))
        if order.want == "run" and not (order.may_start or directory.exists()):
            attempt.note()
        else:
            attempt._recover()
        return attempt

    @classmethod
    def behind(cls, site: BuildHost, instance: str, domain: FoundDomain) -> "LocalAttempt":
        """The one that made this domain, whatever the reconciler calls it."""
        attempt = marks.attempt_of(fromstring(domain.xml), instance)
        if attempt is None:
            raise NotHere("Moorage did not build its domain")
        return cls.of(site, Order(instance, attempt, "abandon"))

    def others(self) -> list["LocalAttempt"]:
        """The instance's other attempts that have left something here."""
        instance, site = self.record.instance, self.site
        records = (each for each in site.records.all() if each.instance == instance)
        ids = {each.attempt for each in records if each.phase != "cleaned"}
        found = site.control.find(instance)
        if found and (builder := marks.attempt_of(fromstring(found.xml), instance)):
            ids.add(builder)
        ids.discard(self.record.attempt)
        attempts = (LocalAttempt.of(site, Order(instance, each, "delete")) for each in sorted(ids))
        return [each for each in attempts if each.record.instance == instance]

    def _recover(self) -> None:
        """The record is corrupt, lost or never was. In doubt, the guest has been active."""
        power = self.power()
        if self.directory.exists():
            has_run = (self.directory / STARTED).exists() or power == "running"
        else:
            has_run = power is not None
        self.note(may_have_domain=True, phase="active" if has_run else "building")

    def note(self, **changes: Any) -> None:
        self.record = self.site.records.put(structs.replace(self.record, **changes))

    def domain(self) -> FoundDomain | None:
        """One that only has the instance's UUID is not its."""
        found = self.site.control.find(self.record.instance)
        return found if found and self.owns(found) else None

    def power(self) -> Power | None:
        """None if the attempt has no domain."""
        found = self.domain()
        return found and found.power

    def owns(self, found: FoundDomain) -> bool:
        own = marks.read(fromstring(found.xml))
        return (own.get("instance"), own.get("attempt")) == (
            self.record.instance,
            self.record.attempt,
        )

    def activate(self) -> None:
        is_settled = self.record.move is None or self.power() == "running"
        move = None if is_settled else self.record.move
        self.note(phase="active", step="spawning", failure=None, move=move)
        self.log.info("guest active")
        self.site.rescan()

    def roll_back(self) -> None:
        """Remove the attempt, unless its guest has been active."""
        if self.record.phase == "active":
            return
        self._wait_for_arrival()
        if self.record.phase != "cleaning" and self._may_have_run():
            self.activate()
        else:
            self.remove()

    def leave(self, move: str) -> None:
        """A move has ended with the guest on another host."""
        self._wait_for_arrival()
        own = self.domain() if self.record.phase != "cleaning" else None
        runs = own and own.power == "running" and not marks.is_carrier(fromstring(own.xml))
        if runs and not self.is_evacuated():
            raise VirtError("it runs here, though it has moved; shut one of the two down")
        self.note(move=move)
        self.remove()

    def is_evacuated(self) -> bool:
        """Another host has taken the guest over, and needs nothing more from this directory."""
        has_mark = (self.directory / EVACUATED).exists()
        return has_mark and not any((self.directory / name).exists() for name in (DISK, SEED_ISO))

    def was_not_taken(self) -> bool:
        """After a restore, a host that died while taking it over may have been told to let go."""
        is_going = self.record.phase == "cleaning" or (self.directory / EVACUATED).exists()
        return not is_going and self._has_only_disk()

    def _has_only_disk(self) -> bool:
        disk = self.directory / DISK
        return disk.exists() and disk.stat().st_nlink == 1

    def is_arriving(self) -> bool:
        standing = self.site.control.standing(self.record.instance)
        return standing.in_transit or not standing.is_persistent

    def _wait_for_arrival(self) -> None:
        """It could be resumed at any moment, and then it would be the only copy."""
        if self.record.move == self.record.attempt and self.domain() and self.is_arriving():
            raise VirtError("it is still being migrated here")

    def _may_have_run(self) -> bool:
        """A kill, or a lost answer, can come between resuming the guest and noting that."""
        own = self.domain() if self.record.may_have_domain else None
        if own is None or marks.is_carrier(fromstring(own.xml)):
            return False
        has_only_disk = bool(self.record.taken_from) and self._has_only_disk()
        return own.power == "running" or self.record.move is not None or has_only_disk

    def remove(self) -> None:
        control, instance = self.site.control, self.record.instance
        if self.record.phase != "cleaning":
            self.note(phase="cleaning")
        own = self.domain() if self.record.may_have_domain else None
        plan = plan_removal(control, self.record, own)
        self.keep(plan.kept)
        if own:
            control.remove(instance, plan.keep_nvram, plan.keep_tpm)
        forget_passwords(control, self.directory, instance)
        self.keep(release_slices(self.site, self.record))
        if spare := self.record.next_claim:
            self.keep(release_slices(self.site, structs.replace(self.record, claim=spare)))
        self.keep(remove_files(self.record))
        self.note(phase="cleaned", claim=None, next_claim=None)
        self.log.info("attempt cleaned")
        self.site.rescan()

    def keep(self, reasons: dict[str, str]) -> None:
        if new := {name: why for name, why in reasons.items() if name not in self.record.kept}:
            self.note(kept=self.record.kept | new)
            for name, why in new.items():
                self.log.warning("not removed with the guest", kept=name, why=why)
