"""`moorage hosts` and `moorage tree`."""

import typer
from msgspec import UNSET
from rich.text import Text

from moorage_common.client import segment
from moorage_common.printing import named
from moorage_common.wire import hosts as wire
from moorage_reconciler.cli.declaring import REQUIRED, Commands, argument, command, flag, option
from moorage_reconciler.cli.output.plans import holding_lines
from moorage_reconciler.cli.output.text import (
    line,
    print_json,
    print_lines,
    print_table,
    say,
    usage_bar,
)
from moorage_reconciler.cli.output.trees import (
    fetch_trees,
    freshness,
    location,
    print_trees,
    remark_lines,
    troubles,
    unbooked,
    withholding,
)
from moorage_reconciler.cli.remote import Remote

HOST = argument("HOST", "A host's name or ID.")
NEWCOMER = option("--newcomer ID", "Its ID, name or machine, if there are several.")
DEVICE = argument("DEVICE", "A PCI address, an mdev UUID or a provider's name.")
OVERRIDE = option("NAME", "An empty name goes back to the agent's.")

_COLUMNS = ("VCPU", "MEMORY_MB", "DISK_GB")


app = Commands(
    "hosts",
    "List hosts, or act on one.",
    "moorage hosts",
    "moorage hosts disable h1 --reason 'new fans'",
)


def host_path(host: str) -> str:
    if not host or "/" in host:
        raise typer.BadParameter(f"{host!r} cannot be a host's name")
    return f"/v1/hosts/{segment(host)}"


@app.add("moorage hosts list --json", bare=True)
def list_(remote: Remote) -> None:
    """List hosts with their usage, freshness and troubles."""
    found = remote.ask("GET", "/v1/hosts", wire.HostList)
    headings = ["HOST", "STATE", *_COLUMNS, "GUESTS", "GPUS", "VFS", "BUILDS", "TRAITS", "TOPOLOGY"]
    none = "No host has reported yet. Start an agent: moorage-agent run"
    print_table(headings, map(_row, found.hosts), none)
    remarks = [line(f"{h.name}: {each}", "yellow") for h in found.hosts for each in troubles(h)]
    remarks += [line(f"{h.name}: {each}") for h in found.hosts for each in unbooked(h)]
    remarks += [line(f"refused: {each.message}", "red") for each in found.clashes]
    if remarks:
        print_lines([Text(), *remarks])


def _row(host: wire.HostView) -> list[str | Text]:
    flags = {"disabled": host.disabled, "blocked": host.blocked, "cannot build": host.cannot_build}
    state = ", ".join([freshness(host), *(flag for flag, holds in flags.items() if holds)])
    bars = [
        usage_bar(each.used, each.capacity) if (each := host.usage.get(name)) else "-"
        for name in _COLUMNS
    ]
    guests = "unknown" if host.guests is None else str(host.guests)
    # CPU flags would fill the screen; `show` and `tree` list them.
    traits = [each for each in host.traits if not each.startswith("HW_CPU_")]
    flags_left = len(host.traits) - len(traits)
    traits += [f"+{flags_left} CPU"] if flags_left else []
    offers = [_in_use(host, gpus="", vgpus=" vGPUs"), _in_use(host, vfs=""), _builds(host)]
    return [
        host.name,
        state,
        *bars,
        guests,
        *offers,
        " ".join(traits) or "-",
        location(host) or "-",
    ]


def _in_use(host: wire.HostView, **units: str) -> str:
    found = ((host.devices.get(name), unit) for name, unit in units.items())
    return ", ".join(f"{each.used}/{each.capacity}{unit}" for each, unit in found if each) or "-"


def _builds(host: wire.HostView) -> str:
    return "cannot" if host.cannot_build else {True: "yes", False: "no", None: "-"}[host.builds]


@app.add("moorage hosts show h1")
def show(remote: Remote, host: str = HOST) -> None:
    """Show one host."""
    found = remote.ask("GET", host_path(host), wire.HostView)
    facts = {
        "name": found.name,
        "ID": found.id,
        "machine": found.machine,
        "root": found.root,
        "agent": found.agent_version,
        "state": freshness(found),
        "layout": found.layout,
        "topology": location(found),
        "pool": found.pool,
        "guests": "unknown" if found.guests is None else str(found.guests),
        "builds": _builds(found),
        "traits": " ".join(found.traits),
    }
    width = max(map(len, [*facts, *found.usage])) + 2
    lines = [line(f"{label:<{width}}{value}") for label, value in facts.items() if value]
    for name, each in found.usage.items():
        lines.append(Text.assemble(name.ljust(width), usage_bar(each.used, each.capacity)))
    print_lines([*lines, *remark_lines(found)])


@app.add("moorage hosts disable h1 --reason 'new fans'")
def disable(
    remote: Remote, host: str = HOST, reason: str | None = option("TEXT", "Shown with it.")
) -> None:
    """Keep new claims off a host. Its guests stay."""
    change = wire.HostChange(disabled=True, disabled_reason=reason or None)
    changed = remote.ask("PATCH", host_path(host), wire.HostView, change)
    say(f"{changed.name} is disabled: it keeps its guests and takes no new claims.")


@app.add("moorage hosts set h1 --rack r7", "moorage hosts set h1 --rack ''")
def set_(
    remote: Remote,
    host: str = HOST,
    rack: str | None = OVERRIDE,
    zone: str | None = OVERRIDE,
    power: str | None = OVERRIDE,
) -> None:
    """Override the rack, zone or power feed that a host declares."""
    if rack is None and zone is None and power is None:
        raise typer.BadParameter("give --rack, --zone or --power")
    levels = [UNSET if each is None else each or None for each in (rack, zone, power)]
    change = wire.HostChange(rack=levels[0], zone=levels[1], power=levels[2])
    changed = remote.ask("PATCH", host_path(host), wire.HostView, change)
    say(f"{changed.name}: {location(changed) or 'no topology'}")


@app.add("moorage hosts withhold h1 0000:41:00.0 --reason 'ECC errors'")
def withhold(
    remote: Remote,
    host: str = HOST,
    device: str = DEVICE,
    reason: str = option("TEXT", "Shown with it.", REQUIRED),
) -> None:
    """Keep one device, or one VF or vGPU, from new guests. A guest that has it keeps it."""
    path = f"{host_path(host)}/withhold"
    done = remote.ask("POST", path, wire.DeviceChange, wire.Withhold(device, reason.strip()))
    _say_what_is_withheld(done)
    if any(e.device == done.device and not e.whole for e in done.host.withheld):
        say(
            "An external launcher picks a card's VFs and vGPUs itself, and so does an agent that "
            "predates this command. To be sure with those, withhold the whole card."
        )


@app.add("moorage hosts give-back h1 0000:41:00.0", "moorage hosts give-back h1 5e:00.0 --wiped")
def give_back(
    remote: Remote,
    host: str = HOST,
    device: str = DEVICE,
    wiped: bool = flag("--wiped", "Say that a one-time-use device has been wiped."),
) -> None:
    """Offer a withheld device again."""
    path = f"{host_path(host)}/give-back"
    done = remote.ask("POST", path, wire.DeviceChange, wire.GiveBack(device, wiped))
    outcome = "is given back" if done.changed else "had nothing to give back"
    say(f"{done.host.name}: {done.device} {outcome}.")
    _say_what_is_withheld(done)


def _say_what_is_withheld(done: wire.DeviceChange) -> None:
    for each in done.host.withheld:
        if each.device == done.device:
            by_agent = " (by its agent)" if each.by == "agent" else ""
            say(f"{done.host.name}: {withholding(each)}{by_agent}")


@app.add("moorage hosts replace h1")
def replace(remote: Remote, host: str = HOST, newcomer: str | None = NEWCOMER) -> None:
    """Give a host's tree and allocations to the agent that clashes with it."""
    new = remote.ask("POST", f"{host_path(host)}/replace", wire.HostView, wire.Newcomer(newcomer))
    say(f"{new.name} is the agent with ID {new.id}. Its next report updates the tree.")


@app.add("moorage hosts separate h1")
def separate(remote: Remote, host: str = HOST, newcomer: str | None = NEWCOMER) -> None:
    """Make the clone that has a host's ID a host of its own."""
    kept = remote.ask("POST", f"{host_path(host)}/separate", wire.HostView, wire.Newcomer(newcomer))
    say(f"The clone gets its own tree when it next reports, under any name but {kept.name}.")


@app.add("moorage hosts dismiss h1")
def dismiss(remote: Remote, host: str = HOST) -> None:
    """Forget the refused agents that clash with a host."""
    remote.ask("DELETE", f"{host_path(host)}/clashes", type(None))
    say("Forgotten. An agent that still clashes is listed again when it reports.")


@app.add("moorage hosts retire h1", "moorage hosts retire h1 --apply")
def retire(
    remote: Remote,
    host: str = HOST,
    apply: bool = flag("--apply/--dry-run", "Do it, or only preview it."),
) -> None:
    """Remove a host that is gone, and release what is held on it."""
    done = remote.ask("POST", f"{host_path(host)}/retire", wire.Retirement, wire.Retire(apply))
    remove, release = ("Removed", "Released") if done.applied else ("Would remove", "Would release")
    names = (each.before.name for each in done.plan.providers if each.before)
    say(f"{remove} {', '.join(names) or done.host.name}, and its agent's credential if it has one.")
    for consumer in done.plan.consumers:
        lost = {k: v for k, v in (consumer.before or {}).items() if k not in (consumer.after or {})}
        kept = f" (it keeps its share of {', '.join(consumer.after)})" if consumer.after else ""
        guest = named(consumer.uuid, consumer.name)
        say(f"{release} {guest}  {'; '.join(holding_lines(lost))}{kept}")
    if not done.plan.consumers:
        say("It holds no allocations.")
    if kept_off := sorted({each.device for each in done.host.withheld if each.by != "agent"}):
        say(f"If it registers again, it offers the withheld {', '.join(kept_off)}.", "yellow")
    if done.host.freshness == "fresh":
        say(f"Its agent {freshness(done.host)}; stop it, or the host may register again.", "yellow")
    if not done.applied:
        say("Nothing was changed. Add --apply to retire it.")


@command("moorage tree", "moorage tree h1 --json")
def tree(
    remote: Remote, host: str | None = argument("HOST", "A host or a provider. Default: all.", None)
) -> None:
    """Show provider trees, with usage, traits and guests."""
    if remote.as_json:
        print_json({"trees": list(fetch_trees(remote.client, host))})
    else:
        print_trees(remote.client, host)
