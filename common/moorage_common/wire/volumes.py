"""Volumes that another service keeps, and how one host reaches each."""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_common.wire.base import UNQUOTED, Name, Positive, Uuid, Wire

VolumeProtocol = Literal["rbd", "iscsi", "share"]
IoLimit = Literal[
    "total_bytes_sec", "read_bytes_sec", "write_bytes_sec",
    "total_iops_sec", "read_iops_sec", "write_iops_sec",
    "total_bytes_sec_max", "read_bytes_sec_max", "write_bytes_sec_max",
    "total_iops_sec_max", "read_iops_sec_max", "write_iops_sec_max", "size_iops_sec",
]  # fmt: skip


def volume_ability(protocol: str) -> str:
    return f"{protocol}-volumes"


class StorageServer(Wire, frozen=True):
    name: Name
    port: Annotated[int, Meta(ge=1, le=65535)]


class RemoteVolume(Wire, frozen=True, omit_defaults=True):
    protocol: VolumeProtocol
    name: Name
    """`pool/image`, `target/lun`, or a file on the share."""
    servers: tuple[StorageServer, ...] = ()
    share: Name | None = None
    format: Literal["raw", "qcow2"] = "raw"
    user: Name | None = None
    password: Annotated[str, Meta(max_length=255), UNQUOTED] = ""
    """For CHAP."""
    secret: Uuid | None = None
    """The libvirt secret in which every host has Ceph's key."""
    initiator: Name | None = None
    read_only: bool = False
    limits: dict[IoLimit, Annotated[int, Meta(ge=0, le=10**15)]] = {}
    logical_block_size: Positive | None = None
    physical_block_size: Positive | None = None
