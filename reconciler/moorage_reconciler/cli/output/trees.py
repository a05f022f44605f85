"""Printing provider trees and the state of their hosts."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import asdict
from rich.text import Text

from moorage_common.client import Client
from moorage_common.durations import format_duration
from moorage_common.printing import named
from moorage_common.wire import hosts as wire
from moorage_reconciler.cli.output.plans import holding_lines, inventory_terms
from moorage_reconciler.cli.output.text import line, print_lines, say, usage_bar
from moorage_reconciler.cli.remote import pages

_LEADING_CLASSES = ("VCPU", "PCPU", "MEMORY_MB", "DISK_GB")
_TRAIT_FAMILY = re.compile(r"HW_CPU_(X86|AARCH64)_|HW_NIC_OFFLOAD_")
_WIDEST = 100


class _TreeStyle(NamedTuple):
    """The defaults are for a pipe: plain ASCII, and every trait in full so that grep finds it."""

    trunk: str = "|  "
    fork: str = "|- "
    last_fork: str = "`- "
    width: int = _WIDEST
    groups_traits: bool = False


def _tree_style() -> _TreeStyle:
    if not sys.stdout.isatty():
        return _TreeStyle()
    style = _TreeStyle(width=min(_WIDEST, shutil.get_terminal_size().columns), groups_traits=True)
    if sys.stdout.encoding.lower().startswith("utf"):
        return style._replace(trunk="│  ", fork="├─ ", last_fork="└─ ")
    return style


def fetch_trees(client: Client, host: str | None = None) -> Iterator[wire.TreeView]:
    for page in pages(client, "/v1/trees", wire.TreePage, "after", host=host):
        yield from page.trees


def print_trees(client: Client, host: str | None = None) -> None:
    """Every tree, or one host's with its pool."""
    printed, style = False, _tree_style()
    for tree in fetch_trees(client, host):
        print_lines([*([Text()] if printed else []), *_tree_lines(tree, style)])
        printed = True
    if not printed:
        say("There are no providers yet. Start an agent: moorage-agent run")


def freshness(host: wire.HostView) -> str:
    if host.seconds_since_report is None:
        return "no report since the reconciler started"
    age = format_duration(host.seconds_since_report)
    return f"silent for {age}" if host.freshness == "silent" else f"reported {age} ago"


def location(host: wire.HostView) -> str:
    levels = asdict(host.topology).items()
    return ", ".join(f"{level} {name}" for level, name in levels if name is not None)


def troubles(host: wire.HostView) -> Iterator[str]:
    if host.disabled:
        yield "disabled" + (f": {host.disabled_reason}" if host.disabled_reason else "")
    if host.cannot_build:
        yield f"cannot build: {host.cannot_build}"
    for name, why in host.unbuildable.items():
        yield f"cannot build on {name}: {why}"
    for each in host.withheld:
        # The agent's are among its notes, and a one-time-use card in use needs nobody yet.
        if each.by == "operator" or (each.by == "one_time_use" and not each.held_by):
            yield withholding(each)
    if host.blocked:
        yield f"reshape blocked: {host.blocked}"
    for excess in host.over_capacity:
        yield f"over capacity: {excess}"
    for name in host.vanished:
        yield f"{name} has hardware that vanished but is still allocated"
    for source, reasons in host.incomplete.items():
        what = "guests are unknown on this host" if source == "domains" else f"{source} incomplete"
        why = "; ".join(each.removeprefix(f"{what}: ") for each in reasons)
        yield f"{what}: {why}" if why else what


def withholding(each: wire.WithheldView) -> str:
    gone = "" if each.provider else " (no longer reported)"
    holders = ", ".join(named(uuid, each.names.get(uuid)) for uuid in each.held_by)
    held = f"; still held by {holders}" if holders else ""
    return f"{each.device}{gone} is withheld: {each.reason}{held}"


def remark_lines(host: wire.HostView) -> list[Text]:
    """Its troubles, and then what needs nobody."""
    in_use = (withholding(e) for e in host.withheld if e.by == "one_time_use" and e.held_by)
    lines = [line(f"! {each}", "yellow") for each in troubles(host)]
    return lines + [line(f"note: {each}") for each in (*host.notes, *unbooked(host), *in_use)]


def unbooked(host: wire.HostView) -> Iterator[str]:
    if host.unbooked:
        amounts = (
            f"{name} {host.unbooked[name]}" for name in sorted(host.unbooked, key=_class_order)
        )
        yield f"not free, though no claim counts it: guests use or block {', '.join(amounts)}"


def _tree_lines(tree: wire.TreeView, style: _TreeStyle) -> Iterator[Text]:
    host = tree.host
    if host:
        about = filter(None, [f"{host.layout} layout", location(host), freshness(host)])
    else:
        shares = "MISC_SHARES_VIA_AGGREGATE" in tree.providers[0].traits
        about = filter(None, ["shared" if shares else "not managed by an agent"])
    yield Text.assemble(line(tree.name, "bold"), line(f"  ({', '.join(about)})"))
    children: dict[str | None, list[wire.ProviderView]] = {}
    for provider in tree.providers:
        children.setdefault(provider.parent, []).append(provider)
    yield from _provider_lines(tree.providers[0], children, "", style)
    if host:
        yield from _guest_lines(tree.guests, host)
        yield from remark_lines(host)
    yield from (line(f"! {each.message}", "red") for each in tree.clashes)


def _provider_lines(
    provider: wire.ProviderView,
    children: dict[str | None, list[wire.ProviderView]],
    indent: str,
    style: _TreeStyle,
) -> Iterator[Text]:
    below = children.get(provider.name, [])
    margin = indent + (style.trunk if below else "   ")
    width = max(map(len, provider.usage), default=0)
    if provider.drive:
        yield Text.assemble(margin, line(str(provider.drive)))
    for name in sorted(provider.usage, key=_class_order):
        usage = provider.usage[name]
        terms = ["vanished"] if name in provider.vanished else []
        terms += inventory_terms(provider.inventories[name])
        terms += [f"{provider.unbooked[name]} more taken"] if name in provider.unbooked else []
        after = f"  ({', '.join(terms)})" if terms else ""
        yield Text.assemble(
            f"{margin}{name:<{width}} ", usage_bar(usage.used, usage.capacity), after
        )
    for traits in _trait_lines(provider.traits, max(20, style.width - len(margin)), style):
        yield Text.assemble(margin, (traits, "dim"))
    for child in below:
        is_last = child is below[-1]
        fork, under = (style.last_fork, "   ") if is_last else (style.fork, style.trunk)
        yield Text.assemble(indent, fork, line(child.name, "bold"))
        yield from _provider_lines(child, children, indent + under, style)


def _trait_lines(traits: Iterable[str], width: int, style: _TreeStyle) -> Iterator[str]:
    """Dozens of CPU flags would bury the other traits, so a terminal shows their prefix once."""
    families: dict[str, list[str]] = {"": []}
    for trait in traits:
        family = _TRAIT_FAMILY.match(trait) if style.groups_traits else None
        prefix = family[0] if family else ""
        families.setdefault(prefix, []).append(trait.removeprefix(prefix))
    for prefix, names in families.items():
        text, hanging = " ".join([f"{prefix}*:", *names] if prefix else names), "  " * bool(prefix)
        yield from textwrap.wrap(text, width, subsequent_indent=hanging, break_long_words=False)


def _class_order(name: str) -> tuple[int, str]:
    return (*_LEADING_CLASSES, name).index(name), name


def _guest_lines(guests: tuple[wire.GuestView, ...], host: wire.HostView) -> Iterator[Text]:
    if guests or "domains" not in host.incomplete:  # Or the troubles say that they are unknown.
        yield line(f"Guests: {'unknown' if host.guests is None else host.guests}")
    for guest in sorted(guests, key=lambda each: (each.name is None, each.name or "")):
        state = guest.state or ("domain unknown" if host.guests is None else "no domain")
        held = "; ".join(holding_lines(guest.allocations)) or "no allocation"
        agrees = guest.state and guest.allocations
        words = filter(None, [guest.name, guest.uuid, state, held])
        yield line("  " + "  ".join(words), "" if agrees else "yellow")
