"""What `moorage serve` was told, and how that combines with its configuration file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from moorage_reconciler.app.config import ServerConfig, TlsConfig, read_config


@dataclass(frozen=True)
class ServerOptions:
    state_dir: Path
    listen: str | None = None
    database: str | None = None
    config: Path | None = None
    auth: Literal["token", "noauth", "keystone"] = "token"
    keystone_config: Path = Path("/etc/placement/placement.conf")
    tls: TlsConfig | None = None
    allow_plain_http: bool = False
    force_noauth: bool = False
    demo: bool = False

    def read_config(self) -> ServerConfig:
        """The file as it is now. A flag wins over its key."""
        flags = ("listen", "database", "tls", "allow_plain_http")
        given = {name: value for name in flags if (value := getattr(self, name))}
        return replace(read_config(self.config), **given)
