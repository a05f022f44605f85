"""The CD from which cloud-init learns who a guest is: a NoCloud seed."""

import io
import re
import unicodedata
from pathlib import Path

import msgspec

from moorage_agent.launch.storage import write_file
from moorage_common.wire.builds import GuestSpec, NetworkSpec
from moorage_common.wire.first_boot import FixedAddress

_LONGEST_HOST_NAME = 63


def write_seed(path: Path, instance: str, guest: GuestSpec) -> None:
    from pycdlib.pycdlib import PyCdlib  # An agent that only waits for orders does without it.

    iso = PyCdlib()
    iso.new(interchange_level=3, vol_ident="cidata", joliet=3, rock_ridge="1.09")
    for name, content in _files(instance, guest).items():
        plain = f"/{name.replace('-', '_').upper()}.;1"
        iso.add_fp(io.BytesIO(content), len(content), plain, name, f"/{name}", file_mode=0o100400)
    iso.write_fp(image := io.BytesIO())
    iso.close()
    path.unlink(missing_ok=True)
    write_file(path, image.getvalue())


def guest_host_name(name: str, instance: str) -> str:
    """One label of a DNS name: `Büro DB_1` is `buro-db-1`."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    label = re.sub(r"[^a-z0-9]+", "-", letters.lower()).strip("-")
    return label[:_LONGEST_HOST_NAME].rstrip("-") or f"guest-{instance[:8]}"


def _files(instance: str, guest: GuestSpec) -> dict[str, bytes]:
    meta_data = {
        "instance-id": instance,
        "local-hostname": guest_host_name(guest.name, instance),
        "public-keys": guest.seed.ssh_keys,
    }
    files = {
        "meta-data": msgspec.yaml.encode(meta_data),
        "user-data": guest.seed.user_data.encode(),
    }
    if guest.networks:  # Left to itself, cloud-init brings up only one.
        fixed = [each for network in guest.networks for each in network.addresses if each.gateway]
        # Two default routes of one family would fight, so the first wins.
        defaults = list({":" in each.address: each for each in reversed(fixed)}.values())
        interfaces = [_interface(*each, defaults) for each in enumerate(guest.networks)]
        files["network-config"] = msgspec.yaml.encode({"version": 1, "config": interfaces})
    return files


def _interface(
    position: int, network: NetworkSpec, defaults: list[FixedAddress]
) -> dict[str, object]:
    fixed = [_subnet(each, each in defaults) for each in network.addresses]
    return {
        "type": "physical",
        "name": f"eth{position}",
        "mac_address": network.mac,
        "subnets": fixed if network.port else [{"type": "dhcp"}],
        **({"mtu": network.mtu} if network.mtu else {}),
    }


def _subnet(fixed: FixedAddress, is_default: bool) -> dict[str, object]:
    subnet = {
        "type": "static6" if ":" in fixed.address else "static",
        "address": fixed.address,
        "gateway": fixed.gateway if is_default else None,
        "routes": [{"network": each.to, "gateway": each.via} for each in fixed.routes],
        "dns_nameservers": list(fixed.name_servers),
    }
    return {key: value for key, value in subnet.items() if value}
