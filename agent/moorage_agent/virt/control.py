"""The read-write connection to libvirt, opened only by an agent that takes orders."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import libvirt

from moorage_agent.deadline import OneAtATime
from moorage_agent.gaps import Unreadable
from moorage_agent.virt.connection import (
    KEEPALIVE_SECONDS,
    KEEPALIVE_TRIES,
    SHARED,
    definitions_of,
    reconnecting,
    start_event_loop,
)

T = TypeVar("T")
Power = Literal["off", "paused", "running"]

_POWER: dict[int, Power] = {
    libvirt.VIR_DOMAIN_SHUTOFF: "off",
    libvirt.VIR_DOMAIN_PAUSED: "paused",
}
# None of these touches a disk, nor the file of an external snapshot.
_WITH_ITS_STATE = (
    libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE
    | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
    | libvirt.VIR_DOMAIN_UNDEFINE_CHECKPOINTS_METADATA
)
_KEEP_TPM = 1 << 6
"""Older bindings lack its name."""


class VirtError(Exception):
    """libvirt refused, or could not be asked. A change may or may not have been made."""


class Missing(VirtError):
    """libvirt answered that there is no such thing."""


class Denied(VirtError):
    """The connection may not do that."""


_ERRORS: dict[int, type[VirtError]] = {
    libvirt.VIR_ERR_NO_DOMAIN: Missing,
    libvirt.VIR_ERR_NO_DOMAIN_SNAPSHOT: Missing,
    libvirt.VIR_ERR_NO_NETWORK: Missing,
    libvirt.VIR_ERR_NO_STORAGE_POOL: Missing,
    libvirt.VIR_ERR_NO_STORAGE_VOL: Missing,
    libvirt.VIR_ERR_OPERATION_DENIED: Denied,
    libvirt.VIR_ERR_ACCESS_DENIED: Denied,
}


class FoundDomain(NamedTuple):
    xml: str
    power: Power


class Description(NamedTuple):
    uuid: str
    what: str
    """Such as `domain web`."""
    xml: str | None
    error: str = ""


def _is_qemu(domain: Any) -> bool:
    """libvirt's test driver, good for a trial without hardware, knows few flags."""
    return bool(domain.connect().getType() == "QEMU")


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except libvirt.libvirtError as error:
        raise _ERRORS.get(error.get_error_code(), VirtError)(str(error)) from None
    except (Unreadable, UnicodeError) as error:
        raise VirtError(str(error)) from None


class Control:
    """Shared by all builds. It connects on first use, and again after losing libvirtd."""

    def __init__(self, uri: str, timeout: float) -> None:
        self._uri = uri
        self._timeout = timeout
        self._lock = threading.Lock()
        self._opening: OneAtATime[Any] = OneAtATime(f"libvirt at {uri}")
        self._handle: Any = None

    def close(self) -> None:
        with self._lock, contextlib.suppress(libvirt.libvirtError):
            handle, self._handle = self._handle, None
            if handle is not None and handle not in SHARED.values():
                handle.close()

    def capabilities(self) -> str:
        with self._libvirt() as connection:
            return str(connection.getCapabilities())

    def domain_capabilities(
        self, architecture: str, virt_type: str, machine: str | None = None
    ) -> str:
        with self._libvirt() as connection:
            return str(connection.getDomainCapabilities(None, architecture, machine, virt_type))

    def version(self) -> int:
        """The daemon's, as libvirt counts: 9.7.0 is 9007000."""
        with self._libvirt() as connection:
            return int(connection.getLibVersion())

    def check_writable(self) -> None:
        """A read-only socket opens like any other. This call changes nothing, yet it is denied."""
        try:
            with self._libvirt() as connection:
                connection.getDomainCapabilities()
        except Denied:
            raise
        except VirtError:
            pass  # Not every driver has it.

    def autostarted(self) -> Iterator[str]:
        """The XML of each domain that libvirt starts at boot."""
        with self._libvirt() as connection:
            domains = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_AUTOSTART)
        for domain in domains:
            with contextlib.suppress(Missing), self._libvirt():
                yield domain.XMLDesc(0)

    def definitions(self) -> Iterator[tuple[str, str]]:
        """Each domain's UUID and XML. One comes twice if its next boot differs."""
        with self._libvirt() as connection:
            domains = connection.listAllDomains()
        for domain in domains:
            with contextlib.suppress(Missing), self._libvirt():
                yield from ((domain.UUIDString(), xml) for xml in definitions_of(domain))

    def descriptions(self) -> list[Description]:
        """Every XML that a domain may run from: live, next boot, managed save and snapshots."""
        with self._libvirt() as connection:
            domains = connection.listAllDomains()
            active, saved, with_snapshots = (
                {each.UUIDString() for each in connection.listAllDomains(flag)}
                for flag in (
                    libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE,
                    libvirt.VIR_CONNECT_LIST_DOMAINS_MANAGEDSAVE,
                    libvirt.VIR_CONNECT_LIST_DOMAINS_HAS_SNAPSHOT,
                )
            )
        found = []
        for domain in domains:
            uuid = domain.UUIDString()
            what = f"domain {uuid}"
            try:
                with contextlib.suppress(Missing), _translated():
                    what = f"domain {domain.name()}"
                    found.append(Description(uuid, what, domain.XMLDesc(0)))
                    if uuid in active:
                        xml = domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)
                        found.append(Description(uuid, what, xml))
                    if uuid in saved and _is_qemu(domain):
                        xml = domain.managedSaveGetXMLDesc()
                        found.append(Description(uuid, f"the saved state of {what}", xml))
                    for each in domain.listAllSnapshots() if uuid in with_snapshots else ():
                        name = f"snapshot {each.getName()} of {what}"
                        with contextlib.suppress(Missing), _translated():
                            found.append(Description(uuid, name, each.getXMLDesc()))
            except VirtError as error:
                if not connection.isAlive():  # Not this domain's fault, and it will pass.
                    raise
                found.append(Description(uuid, what, None, str(error)))
        return found

    def find(self, uuid: str) -> FoundDomain | None:
        with contextlib.suppress(Missing), self._domain(uuid) as domain:
            return FoundDomain(domain.XMLDesc(0), _POWER.get(domain.state()[0], "running"))
        return None

    def running(self) -> set[str]:
        """The UUIDs of the domains that are not shut off."""
        with self._libvirt() as connection:
            active = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE)
            return {domain.UUIDString() for domain in active}

    def define(self, xml: str) -> None:
        with self._libvirt() as connection:
            connection.defineXML(xml)

    def start(self, uuid: str) -> None:
        with self._domain(uuid) as domain:
            domain.create()

    def start_paused(self, uuid: str) -> None:
        with self._domain(uuid) as domain:
            if _is_qemu(domain):
                domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
            else:
                domain.create()
                domain.suspend()

    def resume(self, uuid: str) -> None:
        with self._domain(uuid) as domain:
            domain.resume()

    def shut_down(self, uuid: str) -> None:
        """Only asks."""
        with self._domain(uuid) as domain:
            domain.shutdown()

    def power_off(self, uuid: str) -> None:
        with self._domain(uuid) as domain:
            if domain.isActive():
                domain.destroy()

    def is_persistent(self, uuid: str) -> bool:
        with self._domain(uuid) as domain:
            return bool(domain.isPersistent())

    def has_autostart(self, uuid: str) -> bool:
        with self._domain(uuid) as domain:
            return bool(domain.autostart())

    def has_saved_state(self, uuid: str) -> bool:
        """Its next start would then ignore its definition."""
        with self._domain(uuid) as domain:
            return bool(domain.hasManagedSaveImage())

    def has_qemu(self, uuid: str) -> bool:
        """Whether a process has its disks open."""
        with self._domain(uuid) as domain:
            return _is_qemu(domain) and bool(domain.isActive())

    def saved_definition(self, uuid: str) -> str:
        """That of its next boot, with any passwords, so that it can be defined again."""
        with self._domain(uuid) as domain:
            flags = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE
            return str(domain.XMLDesc(flags))

    def plug(self, uuid: str, device: str) -> None:
        with self._domain(uuid) as domain:
            domain.attachDeviceFlags(device, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def unplug(self, uuid: str, device: str) -> None:
        """Only asks."""
        with self._domain(uuid) as domain:
            domain.detachDeviceFlags(device, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def grow_disk(self, uuid: str, path: str, size: int) -> None:
        with self._domain(uuid) as domain:
            domain.blockResize(path, size, libvirt.VIR_DOMAIN_BLOCK_RESIZE_BYTES)

    def remove(self, uuid: str, keep_nvram: bool, keep_tpm: bool) -> None:
        """Power it off and undefine it, in that order: undefined, it could run on unnoticed."""
        with contextlib.suppress(Missing), self._domain(uuid) as domain:
            if domain.isActive():
                domain.destroy()
            if domain.isPersistent():
                flags = _WITH_ITS_STATE | (_KEEP_TPM if keep_tpm else 0)
                flags |= (
                    libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM
                    if keep_nvram
                    else libvirt.VIR_DOMAIN_UNDEFINE_NVRAM
                )
                domain.undefineFlags(flags if _is_qemu(domain) else 0)

    def set_secret(self, usage: str, xml: str, value: str) -> None:
        """One for iSCSI. libvirt refuses a second with that usage."""

        def ask(connection: Any) -> None:
            known = (each for each in connection.listAllSecrets() if each.usageID() == usage)
            (next(known, None) or connection.secretDefineXML(xml)).setValue(value.encode())

        self._relayed(ask)

    def remove_secrets(self, usage_prefix: str) -> None:
        def ask(connection: Any) -> None:
            for each in connection.listAllSecrets():
                if (each.usageID() or "").startswith(usage_prefix):
                    each.undefine()

        self._relayed(ask)

    def network_is_active(self, name: str) -> bool:
        return self._relayed(lambda virt: bool(virt.networkLookupByName(name).isActive()))

    def network(self, name: str) -> str | None:
        """Its XML. As in a scan, one that libvirt does not describe holds up nothing else."""
        with contextlib.suppress(VirtError):
            return self._relayed(lambda virt: str(virt.networkLookupByName(name).XMLDesc(0)))
        return None

    def pool(self, name: str) -> str:
        """Its XML."""
        return self._relayed(lambda virt: str(virt.storagePoolLookupByName(name).XMLDesc(0)))

    def volume(self, pool_name: str, name: str) -> str:
        """Its XML."""

        def ask(connection: Any) -> str:
            pool = connection.storagePoolLookupByName(pool_name)
            if name not in pool.listVolumes():  # Another host may have made it in a shared pool.
                pool.refresh()
            return str(pool.storageVolLookupByName(name).XMLDesc(0))

        return self._relayed(ask)

    def volume_path(self, pool_name: str, name: str) -> str | None:
        """None if the pool is inactive, or has no such volume."""

        def ask(connection: Any) -> str | None:
            pool = connection.storagePoolLookupByName(pool_name)
            return str(pool.storageVolLookupByName(name).path()) if pool.isActive() else None

        with contextlib.suppress(Missing):
            return self._relayed(ask)
        return None

    def _relayed(self, ask: Callable[[Any], T]) -> T:
        with _translated():
            return reconnecting(lambda: ask(self._connection()), self._forget)

    def _forget(self) -> None:
        """Not closed: other builds may be in a call on it, and the last of them frees it."""
        with self._lock:
            self._handle = None

    @contextlib.contextmanager
    def _domain(self, uuid: str) -> Iterator[Any]:
        with self._libvirt() as connection:
            yield connection.lookupByUUIDString(uuid)

    @contextlib.contextmanager
    def _libvirt(self) -> Iterator[Any]:
        with _translated():
            yield self._connection()

    def _connection(self) -> Any:
        with self._lock:
            if self._handle is None or not self._handle.isAlive():
                self._handle = None
                self._handle = self._opening.run(self._open, self._timeout)
            return self._handle

    def _open(self) -> Any:
        start_event_loop()
        try:
            handle = SHARED.get(self._uri) or libvirt.open(self._uri)
        except libvirt.libvirtError as error:
            raise Unreadable(f"libvirt at {self._uri} cannot be written to: {error}") from None
        with contextlib.suppress(libvirt.libvirtError):  # This ends calls to a frozen daemon.
            handle.setKeepAlive(KEEPALIVE_SECONDS, KEEPALIVE_TRIES)
        return handle
