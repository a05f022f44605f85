"""Instances as an Ansible inventory script prints them.

Tenants choose most of these names, and Ansible runs with an operator's keys. So no name may be
taken for a template, an option of ssh, another machine or another tenant's group.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from moorage_common.wire.instances import InstanceView

_RESERVED = re.compile(
    r"all|ungrouped|localhost|127\.0\.0\.1|no_address|(project|power|flavor|host|zone|group)_.+"
)
"""Every name that a group could have too: where one is empty, Ansible takes a host of its name."""
_LONGEST_NAME = 100

_GroupKey = tuple[str, ...]


def inventory(views: Sequence[InstanceView]) -> dict[str, object]:
    members: dict[_GroupKey, list[InstanceView]] = defaultdict(list)
    for view in views:
        for key in _groups_of(view):
            members[key].append(view)
    groups = _group_names(list(members))
    hosts = _host_names(views)
    return {
        **{groups[key]: {"hosts": [hosts[e.id] for e in members[key]]} for key in sorted(members)},
        "_meta": {"hostvars": {hosts[each.id]: _variables(each) for each in views}},
    }


def _groups_of(view: InstanceView) -> Iterator[_GroupKey]:
    yield "project", view.project
    yield "power", view.power_state
    named = {"flavor": view.flavor, "host": view.host, "zone": view.availability_zone}
    yield from ((kind, name) for kind, name in named.items() if name)
    if view.placement_group:
        yield "group", view.project, view.placement_group
    if not view.addresses:
        yield "no", "address"


def _group_names(keys: Sequence[_GroupKey]) -> dict[_GroupKey, str]:
    """Of `a-b` and `a_b`, the one that is spelt so keeps the name, and the other gets a suffix."""
    parts = {key: tuple(_safe(each, "[^A-Za-z0-9]+") for each in key) for key in keys}
    taken = Counter(parts.values())
    names = {}
    for key, (kind, *rest) in parts.items():
        names[key] = f"{kind}_{'__'.join(rest)}"
        if taken[parts[key]] > 1 and parts[key] != key:
            names[key] += "__" + hashlib.sha256("\0".join(key).encode()).hexdigest()[:12]
    return names


def _host_names(views: Sequence[InstanceView]) -> dict[str, str]:
    """By ID. No safe name has two underscores in a row, so none looks like one with a suffix."""
    names = {each.id: _safe(each.name, "[^A-Za-z0-9.-]+") for each in views}
    taken = Counter(names.values())
    return {
        id: f"{name}__{id}" if taken[name] > 1 or _RESERVED.fullmatch(name) else name
        for id, name in names.items()
    }


def _safe(name: str, unsafe: str) -> str:
    return re.sub(unsafe, "_", name[:_LONGEST_NAME]).strip("_.-") or "unnamed"


def _variables(view: InstanceView) -> dict[str, object]:
    # A lease first, since a guest can claim any address by the other sources. Then IPv4.
    addresses = sorted(
        view.addresses, key=lambda each: (each.source in ("agent", "arp"), ":" in each.ip)
    )
    texts = {
        "name": view.name,
        "project": view.project,
        "flavor": view.flavor,
        "image": view.image,
        "placement_group": view.placement_group,
        "host": view.host,
        "zone": view.availability_zone,
    }
    facts = {
        "id": view.id,
        **{name: {"__ansible_unsafe": text} for name, text in texts.items() if text is not None},
        "status": view.status,
        "power_state": view.power_state,
        "vcpus": view.vcpus,
        "ram_mb": view.ram_mb,
        "disk_gb": view.disk_gb,
        "addresses": [each.ip for each in addresses],
    }
    # Without this, Ansible would connect to whichever machine the guest's name resolves to.
    reached_at = addresses[0].ip if addresses else "no-address.invalid"
    return {"ansible_host": reached_at, **{f"moorage_{k}": value for k, value in facts.items()}}
