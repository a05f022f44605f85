"""What Cinder is told of a host, and what its answer means there."""

import ipaddress
from collections.abc import Mapping
from typing import Any, get_args
from urllib.parse import urlsplit

import msgspec

from moorage_common.wire.volumes import IoLimit, RemoteVolume, VolumeProtocol
from moorage_reconciler.model.host import Host
from moorage_reconciler.openstack.sources.image_needs import Unusable

PROTOCOLS: dict[str, VolumeProtocol] = {
    "ceph": "rbd",
    "rbd": "rbd",
    "iscsi": "iscsi",
    "nfs": "share",
}
"""By a pool's `storage_protocol` or a connection's `driver_volume_type`, in lower case."""

_ISCSI_PORT = 3260

_Fields = dict[str, Any]


def connector_of(host: Host) -> _Fields:
    connector = {"host": host.name, "initiator": _initiator(host), "multipath": False}
    address = {"ip": host.tree.storage_ip} if host.tree.storage_ip else {}
    return connector | address | {"os_type": "linux"}


def remote_volume(info: Mapping[str, Any], host: Host) -> RemoteVolume:
    """No error quotes a value, since one may be a password."""
    kind = str(info.get("driver_volume_type")).lower()
    if (protocol := PROTOCOLS.get(kind)) is None:
        raise Unusable(f"is served by {kind[:80]}, which Moorage cannot attach")
    if info.get("encrypted"):
        raise Unusable("is encrypted")
    try:
        if protocol == "iscsi":
            fields = _iscsi(info) | {"initiator": _initiator(host)}
        else:
            fields = _rbd(info) if protocol == "rbd" else _share(info)
        fields |= {
            "protocol": protocol,
            "readOnly": info.get("access_mode") == "ro",
            "limits": _limits(info.get("qos_specs") or {}),
            "logicalBlockSize": info.get("logical_block_size"),
            "physicalBlockSize": info.get("physical_block_size"),
        }
        return msgspec.convert(fields, RemoteVolume, strict=False)
    except KeyError as error:
        raise Unusable(f"has a connection without {error}") from None
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError) as error:
        field = str(error).partition(" - at ")[2] if isinstance(error, msgspec.MsgspecError) else ""
        raise Unusable(f"has a connection that cannot be read {field}".strip()) from None


def _initiator(host: Host) -> str:
    """QEMU logs in by itself, so it does not take the name of the host's own initiator."""
    return f"iqn.2008-11.org.linux-kvm:moorage-{host.id}"


def _rbd(info: Mapping[str, Any]) -> _Fields:
    monitors = zip(info["hosts"], info["ports"], strict=True)
    servers = [{"name": name.strip("[]"), "port": port} for name, port in monitors]
    if not info.get("auth_enabled"):
        return {"name": info["name"], "servers": servers}
    if not info.get("secret_uuid"):
        raise Unusable("has a back end that names no rbd_secret_uuid")
    key = {"user": info["auth_username"], "secret": info["secret_uuid"].lower()}
    return {"name": info["name"], "servers": servers} | key


def _iscsi(info: Mapping[str, Any]) -> _Fields:
    fields = {
        "name": f"{info['target_iqn']}/{int(info['target_lun'])}",
        "servers": [_portal(info["target_portal"].partition(",")[0])],
    }
    if not info.get("auth_method"):
        return fields
    return fields | {"user": info["auth_username"], "password": info["auth_password"]}


def _portal(text: str) -> _Fields:
    if text.count(":") > 1 and "[" not in text:
        return {"name": str(ipaddress.ip_address(text)), "port": _ISCSI_PORT}
    portal = urlsplit(f"//{text}")
    return {"name": portal.hostname, "port": portal.port or _ISCSI_PORT}


def _share(info: Mapping[str, Any]) -> _Fields:
    return {"name": info["name"], "share": info["export"], "format": info.get("format") or "raw"}


def _limits(specs: Mapping[str, Any]) -> dict[str, int]:
    """Cinder has worked out the limits that go by the gigabyte."""
    return {name: int(specs[name]) for name in get_args(IoLimit) if specs.get(name)}
