"""`moorage find` and `moorage devices`."""

from typing import Literal

import typer

from moorage_common.wire.devices import CardState, DevicePage, DeviceView, Holder
from moorage_common.wire.find import Match, Matches, MatchKind
from moorage_reconciler.cli.declaring import argument, command, option
from moorage_reconciler.cli.output.text import print_json, print_table, warn
from moorage_reconciler.cli.remote import Remote, pages, patiently

_LARGEST_PAGE = 1000


@command("moorage find web", "moorage find 52-54-00-12", "moorage find 41:00.0 --kind device")
def find(
    remote: Remote,
    text: list[str] = argument("TEXT", "A part of a name, UUID, IP address, MAC or PCI address."),
    kind: MatchKind | None = option("KIND", "Only: host, guest, group, device, rack or zone."),
    limit: int = option("N", "How many to show.", 20, min=1, max=200),
) -> None:
    """Find guests, hosts, groups, devices, racks and zones.

    The exit status is 1 if nothing matches.
    """
    if not (typed := " ".join(" ".join(text).split())):
        raise typer.BadParameter("expected more than spaces", param_hint="TEXT")
    query = {"text": typed, "kind": kind, "limit": limit}
    found = patiently(lambda: remote.client.call("GET", "/v1/find", Matches, params=query))
    if remote.as_json:
        print_json(found)
    elif found.matches:
        shown = 5 + any(each.host for each in found.matches)
        headings = ["KIND", "NAME", "MATCH", "PROJECT", "ID", "HOST"][:shown]
        print_table(headings, (_match_row(each)[:shown] for each in found.matches))
    if found.more:
        warn("There are more. Type more of it, or give --kind or --limit.")
    if not found.matches:
        warn(f"Nothing matches {typed!r}.")
        raise typer.Exit(1)


def _match_row(match: Match) -> list[str | None]:
    is_shown = match.value in (match.name, match.id)
    how = match.by if is_shown else f"{match.by} {match.value}"
    return [match.kind, match.name, how, match.project, match.id, match.host]


@command("moorage devices", "moorage devices --state free", "moorage devices --kind all --host h1")
def devices(
    remote: Remote,
    kind: Literal["gpu", "nic", "other", "all"] = option("KIND", "gpu, nic, other or all.", "gpu"),
    host: str | None = option("HOST", "Only this host's."),
    state: CardState | None = option(
        "STATE", "Only: free, partly_used, used, withheld, unavailable or unknown."
    ),
) -> None:
    """List every GPU, or other cards, and who holds each."""
    query = {"kind": kind, "host": host, "state": state, "limit": _LARGEST_PAGE}
    listed = pages(remote.client, "/v1/devices", DevicePage, "after", **query)
    found = [each for page in listed for each in page.devices]
    if remote.as_json:
        print_json({"devices": found})
        return
    headings = ["HOST", "ADDRESS", "MODEL", "STATE", "FREE", "HELD BY", "WHY"]
    none = "There are none." if kind == "all" else "There are none. --kind all shows other cards."
    print_table(headings, map(_device_row, found), none)


def _device_row(device: DeviceView) -> list[str | None]:
    total = sum(each.capacity for each in device.usage.values())
    return [
        device.host,
        device.address or device.provider,
        device.model,
        device.state,
        f"{device.free}/{total} {' '.join(device.usage)}" if device.usage else None,
        ", ".join(map(_holder, device.holders)) or None,
        device.reason,
    ]


def _holder(holder: Holder) -> str:
    about = ", ".join(filter(None, [holder.project, None if holder.claimed else "no claim"]))
    return (holder.name or holder.uuid) + (f" ({about})" if about else "")
