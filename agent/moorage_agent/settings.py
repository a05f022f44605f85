"""The command line and agent.toml, settled into what a scan needs. The command line wins."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from moorage_agent.config import AgentConfig, host_name
from moorage_agent.discovery.sysfs import Sysfs
from moorage_common.config import load_config
from moorage_common.errors import ConfigError
from moorage_common.wire.builds import (
    ADOPTED_MIGRATE,
    ADOPTED_POWER,
    MIGRATE,
    PORTS,
    POWER,
    RELAYED_IMAGES,
    RESIZE,
    VOLUMES,
)
from moorage_common.wire.console import ADOPTED_CONSOLE, CONSOLE
from moorage_common.wire.first_boot import SEED, VLAN_AND_MTU
from moorage_common.wire.volumes import volume_ability

DEFAULT_LIBVIRT_URI = "qemu:///system"


@dataclass(frozen=True)
class Settings:
    name: str
    sysfs: Sysfs
    config: AgentConfig
    libvirt_uri: str | None
    why_no_libvirt: str = ""

    @property
    def launches(self) -> bool:
        return self.config.launch.enabled and self.libvirt_uri is not None

    @property
    def abilities(self) -> tuple[str, ...]:
        """What the configuration lets the reconciler ask for, besides builds."""
        protocols = self.config.launch.protocols
        allowed = dict.fromkeys(map(volume_ability, protocols), self.launches) | {
            RELAYED_IMAGES: self.launches,
            SEED: self.launches,
            VLAN_AND_MTU: self.launches,
            PORTS: self.launches,
            POWER: self.launches,
            RESIZE: self.launches,
            VOLUMES: self.launches,
            MIGRATE: self.launches and self.config.migration is not None,
            ADOPTED_POWER: self.config.adopted.power,
            ADOPTED_MIGRATE: self.config.adopted.migrate,
            CONSOLE: self.launches,
            ADOPTED_CONSOLE: self.config.adopted.console,
        }
        return tuple(name for name in allowed if allowed[name] and self.libvirt_uri)

    @property
    def takes_orders(self) -> bool:
        return self.launches or bool(self.abilities)


def load_settings(
    root: Path = Path("/"),
    libvirt_uri: str | None = None,
    no_libvirt: bool = False,
    name: str | None = None,
    config_file: Path | None = None,
) -> Settings:
    config = load_config(config_file, AgentConfig) if config_file else AgentConfig()
    sysfs = open_root(root)
    try:
        name = host_name(name if name is not None else config.name or socket.gethostname())
    except ValueError as error:
        raise ConfigError(f"--name: {error}") from error

    if no_libvirt:
        return Settings(name, sysfs, config, None, "libvirt is turned off by --no-libvirt")
    if not (libvirt_uri or config.libvirt.enabled):
        return Settings(name, sysfs, config, None, f"libvirt is turned off in {config_file}")
    uri = libvirt_uri or config.libvirt.uri
    if not (uri or sysfs.is_live):
        return Settings(name, sysfs, config, None, "a capture has no libvirt; give --libvirt-uri")
    # libvirt's own default for an ordinary user is a session, which hides the system's guests.
    uri = uri or os.environ.get("LIBVIRT_DEFAULT_URI") or DEFAULT_LIBVIRT_URI
    return Settings(name, sysfs, config, uri)


def open_root(root: Path) -> Sysfs:
    if not root.is_dir():
        hint = "; unpack the capture first" if root.is_file() else ""
        raise ConfigError(f"--root: {root} is not a directory{hint}")
    if not ((root / "sys").is_dir() or (root / "proc").is_dir()):
        raise ConfigError(f"--root: {root} holds neither sys/ nor proc/, so it is no capture")
    return Sysfs(root)
