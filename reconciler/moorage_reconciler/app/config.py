"""The reconciler's configuration file, and how the flags of `moorage serve` combine with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from moorage_common.config import Section, load_config
from moorage_common.durations import Duration, parse_duration
from moorage_common.local import DEFAULT_LISTEN
from moorage_common.systemd import credential
from moorage_reconciler.access.rate_limits import RateLimitConfig
from moorage_reconciler.heal.config import HealConfig
from moorage_reconciler.instances.config import LaunchConfig
from moorage_reconciler.instances.evacuation.config import EvacuationConfig
from moorage_reconciler.openstack.config import OpenStackConfig, SourcesConfig

_LONGEST_DRAIN_SECONDS = 60  # A whole stop then fits in systemd's default of 90 s.


class TlsConfig(Section, frozen=True):
    cert: str
    key: str


class ServerConfig(Section, frozen=True):
    listen: str = DEFAULT_LISTEN
    advertise: str | None = None
    drain: Duration = "3s"
    database: str | None = None
    allow_plain_http: bool = False
    tls: TlsConfig | None = None
    rate_limits: RateLimitConfig = RateLimitConfig()
    heal: HealConfig = HealConfig()
    launch: LaunchConfig = LaunchConfig()
    evacuation: EvacuationConfig = EvacuationConfig()
    openstack: OpenStackConfig = OpenStackConfig()
    sources: SourcesConfig = SourcesConfig()

    def __post_init__(self) -> None:
        try:
            if parse_duration(self.drain) > _LONGEST_DRAIN_SECONDS:
                raise ValueError(f"expected at most {_LONGEST_DRAIN_SECONDS}s")
        except ValueError as error:
            raise ValueError(f"drain: {error}") from None


def read_config(path: Path | None) -> ServerConfig:
    config = load_config(path, ServerConfig) if path else ServerConfig()
    return replace(config, database=credential("moorage.database") or config.database)


@dataclass(frozen=True)
class ServerOptions:
    state_dir: Path
    listen: str | None = None
    database: str | None = None
    config: Path | None = None
    auth: Literal["token", "noauth", "keystone"] = "token"
    placement_conf: tuple[Path, ...] = ()
    """Files and directories. With none, Keystone auth reads Placement's own."""
    tls: TlsConfig | None = None
    allow_plain_http: bool = False
    force_noauth: bool = False
    demo: bool = False
    advertise: str | None = None

    def read_config(self) -> ServerConfig:
        """The file as it is now. A flag wins over its key."""
        flags = ("listen", "advertise", "database", "tls", "allow_plain_http")
        given = {name: value for name in flags if (value := getattr(self, name))}
        return replace(read_config(self.config), **given)
