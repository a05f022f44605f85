"""`moorage instance`."""

import os
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import typer
from msgspec.structs import replace

from moorage_common.errors import ApiError, MoorageError
from moorage_common.printing import abridged, printable
from moorage_common.wire.first_boot import Seed
from moorage_common.wire.instances import (
    IDEMPOTENCY_KEY,
    KEPT,
    EventList,
    InstanceList,
    InstanceView,
    NewInstance,
)
from moorage_reconciler.cli.console import join_console, print_log
from moorage_reconciler.cli.declaring import REQUIRED, Commands, argument, duration, flag, option
from moorage_reconciler.cli.first_boot import read_keys, read_user_data
from moorage_reconciler.cli.instances import (
    Instances,
    downtime_in_words,
    is_busy,
    move_in_words,
    path_of,
    settle,
)
from moorage_reconciler.cli.output.ansible import inventory
from moorage_reconciler.cli.output.text import moment, print_json, print_table, say, warn
from moorage_reconciler.cli.remote import PROJECT, Remote, patiently

INSTANCE = argument("INSTANCE", "Its ID or its name.")
WAIT = flag("--wait", "Return when it has succeeded or failed.")
TIMEOUT = duration("The longest wait. Default: 1h.")

_CREATE = "moorage instance create web --project shop --flavor small --image debian --wait"
_LONGEST_WAIT_SECONDS = 3600.0
_WAIT_FOR_OTHERS_SECONDS = 20.0


app = Commands(
    "instance",
    "Create, list, start, stop, resize and delete guests.",
    _CREATE,
    "moorage instance list",
)


@app.add(_CREATE, "moorage instance create db --flavor small --launcher external --count 3 --wait")
def create(
    remote: Remote,
    name: str = typer.Argument(help="With --count, -1, -2 and so on are added."),
    flavor: str = option("NAME", "Its size.", REQUIRED),
    image: str | None = option("NAME", "What it boots."),
    network: list[str] | None = option("NAME", "Repeatable."),
    port: list[str] | None = option("NAME", "One that Neutron has already. Repeatable."),
    volume: list[str] | None = option("NAME", "Repeatable."),
    ssh_key: list[Path] | None = option("FILE", "A public key to log in with. Repeatable."),
    key_name: list[str] | None = option("NAME", "Likewise, one of `moorage ssh-key`."),
    user_data: Path | None = option("FILE", "For cloud-init. At most 256 KiB."),
    zone: str | None = option("--zone --availability-zone NAME", "Its zone."),
    group: str | None = option("--group --placement-group NAME", "Its placement group."),
    launcher: Literal["moorage", "external"] = option(
        "--launcher", "external only reserves a host.", "moorage"
    ),
    count: int = option("N", "How many.", 1, min=1, max=10_000),
    idempotency_key: str | None = option("KEY", "Makes it safe to run the command again."),
    wait: bool = WAIT,
    timeout: float | None = TIMEOUT,
    project: str | None = PROJECT,
) -> None:
    """Ask for guests. Exits 1 if one is refused or fails."""
    if (volume or port) and count > 1:
        what = "volume" if volume else "port"
        raise typer.BadParameter(f"a {what} is attached to one guest", param_hint="--count")
    key = idempotency_key or str(uuid.uuid4())
    if not (key.isascii() and key.isprintable() and key == key.strip()):
        raise typer.BadParameter("expected printable ASCII", param_hint="--idempotency-key")
    networks, volumes = tuple(network or ()), tuple(volume or ())
    wanted = replace(
        NewInstance(name, flavor, image, networks, volumes, zone, launcher, group),
        ports=tuple(port or ()),
        ssh_keys=read_keys(*ssh_key or ()),
        ssh_key_names=tuple(key_name or ()),
        user_data=read_user_data(user_data) if user_data else "",
    )
    made: list[InstanceView] = []
    refusals: list[str] = []
    path = f"{remote.compute_path(project)}/instances"
    try:
        for suffix in [""] if count == 1 else (f"-{n + 1}" for n in range(count)):
            each = replace(wanted, name=name.strip() + suffix)
            try:
                made.append(_create(remote, path, each, key + suffix))
            except ApiError as refusal:
                if not made:
                    raise
                refusals.append(f"{each.name}: {refusal}")
                break  # Those that were accepted are still waited for.
        if wait:
            made = settle(remote.client, made, seconds_to_wait(timeout))
    finally:
        if made:  # Even after a refusal, the user has to learn what exists.
            _print_some(made, remote.as_json, single=count == 1)
    _check(made, wait, refusals)


@app.add(
    "moorage instance list --status ERROR",
    "moorage instance list --name 'web*' --host hv1",
    "moorage instance list --ansible --project shop",
)
def list_(
    remote: Remote,
    status: str | None = option("BUILD|RESERVED|ACTIVE|ERROR", "Only these."),
    group: str | None = option("NAME", "Only this placement group's."),
    name: str | None = option("NAME", "Only those of this name. * stands for any text."),
    host: str | None = option("HOST", "Only those on this host. For administrators."),
    ansible: bool = flag("--ansible", "Print them as an Ansible inventory script does."),
    project: str | None = PROJECT,
) -> None:
    """List instances. An administrator who names no project sees those of all."""
    status = status and status.strip().upper()
    found = Instances(remote, project).fetch(
        status=status, placementGroup=group, nameLike=name, host=host
    )
    if found.note and group:
        raise MoorageError(found.note)
    if ansible:
        print_json(inventory(found.instances))
    else:
        _print_some(found.instances, remote.as_json, single=False)
    if not found.instances and (status or group or name or host or project):
        warn(f"No instance matches: {found.note}" if found.note else "No instance matches.")


@app.add("moorage instance show web")
def show(remote: Remote, ref: str = INSTANCE, project: str | None = PROJECT) -> None:
    """Show one instance."""
    view = remote.ask("GET", Instances(remote, project).path(ref), InstanceView)
    for label, value in _details(view):
        if value:
            say(f"{label:<12} {value}")


@app.add("moorage instance console web", "moorage instance console web --log --lines 50")
def console(
    remote: Remote,
    ref: str = INSTANCE,
    log: bool = flag("--log", "Print the tail of its serial log instead."),
    lines: int | None = option("N", "With --log. Default: all of the last 256 KiB.", min=1),
    force: bool = flag("--force", "End the session that it has already."),
    wait: bool = flag("--wait", "Wait until its guest runs."),
    timeout: float | None = duration("The longest wait, and the length of the session."),
    project: str | None = PROJECT,
) -> None:
    """Use a guest's serial console. Ctrl-] leaves it.

    Piped input is typed at the guest. Without --timeout, the command then ends once the guest has
    been quiet for 3 seconds, or after 30.
    """
    if lines and not log:
        raise typer.BadParameter("only the log has lines; add --log", param_hint="--lines")
    if force and log:
        raise typer.BadParameter("the log needs no session of its own", param_hint="--force")
    if remote.as_json and not log and os.isatty(0):
        raise typer.BadParameter("it needs --log, or piped input", param_hint="--json")
    path, patience = Instances(remote, project).path(ref), seconds_to_wait(timeout) if wait else 0
    if log:
        print_log(remote.client, path, lines, remote.as_json, patience)
    else:
        join_console(remote.client, path, force, remote.as_json, patience, timeout)


@app.add("moorage instance user-data web")
def user_data(remote: Remote, ref: str = INSTANCE, project: str | None = PROJECT) -> None:
    """Show the user data that an instance was created with. With --json, its SSH keys too."""
    seed = remote.ask("GET", f"{Instances(remote, project).path(ref)}/seed", Seed)
    for line in seed.user_data.splitlines():
        say(line.expandtabs())


@app.add("moorage instance delete web --wait")
def delete(
    remote: Remote,
    refs: list[str] = argument("INSTANCE...", "IDs or names."),
    wait: bool = WAIT,
    timeout: float | None = TIMEOUT,
    project: str | None = PROJECT,
) -> None:
    """Delete instances.

    A guest that Moorage built is destroyed, even if it has since been adopted. Its disk goes too,
    unless something else uses it; --wait says what stays. Any other domain is never destroyed.
    Undefine it yourself; without --timeout, --wait allows 20 seconds for that.
    """
    views: list[InstanceView] = []
    instances = Instances(remote, project)
    paths = dict.fromkeys(instances.path(ref, any_case=False) for ref in refs)
    try:
        for path in paths:
            view = patiently(partial(remote.client.call, "DELETE", path, InstanceView))
            views.append(view)
            if view.note:
                warn(f"{view.name}: {view.note}")
        if wait:
            ours = any(view.launcher == "moorage" for view in views)
            usual = _LONGEST_WAIT_SECONDS if ours else _WAIT_FOR_OTHERS_SECONDS
            begun, views = views, settle(remote.client, views, seconds_to_wait(timeout, usual))
            for view in filter(is_busy, begun):
                _warn_of_what_stays(remote, view)
    finally:
        if views:  # Even after a refusal, the user has to learn what is gone.
            _print_deleted(views, remote.as_json, single=len(paths) == 1)
    _check([replace(view, fault=None) for view in views], wait)


@app.add("moorage instance events web")
def events(remote: Remote, ref: str = INSTANCE, project: str | None = PROJECT) -> None:
    """Show what happened to an instance, step by step. With --project and an ID, a deleted one."""
    listed = remote.ask("GET", f"{Instances(remote, project).path(ref)}/events", EventList)
    rows = []
    for each in listed.events:
        error = " ".join(filter(None, (each.error, each.detail and f"({each.detail})")))
        rows.append((moment(each.at), each.event, each.result, each.host or None, error))
    print_table(("TIME", "EVENT", "RESULT", "HOST", "ERROR"), rows)


def _create(remote: Remote, path: str, wanted: NewInstance, key: str) -> InstanceView:
    """The key makes it safe to ask again when an answer is lost. A wrong URL is reported soon."""
    post = partial(remote.client.call, "POST", path, InstanceView, body=wanted)
    return patiently(lambda: post(headers={IDEMPOTENCY_KEY: key}), outages=2)


def _warn_of_what_stays(remote: Remote, view: InstanceView) -> None:
    listed = patiently(lambda: remote.client.call("GET", f"{path_of(view)}/events", EventList))
    for each in listed.events:
        if each.event == KEPT:
            warn(f"{view.name}: {each.detail or each.error}")


def seconds_to_wait(timeout: float | None, usual: float = _LONGEST_WAIT_SECONDS) -> float:
    return usual if timeout is None else timeout


def _check(views: Sequence[InstanceView], waited: bool, refusals: Sequence[str] = ()) -> None:
    problems = [f"{view.name}: {view.fault.message}" for view in views if view.fault]
    busy = [view for view in views if waited and is_busy(view)]
    problems += [
        f"{view.name}: still {view.task_state} when the wait ended. {view.note or ''}".strip()
        for view in busy
    ]
    problems += refusals
    if problems:
        raise MoorageError("\n".join(map(printable, problems)))


def _print_deleted(views: Sequence[InstanceView], json: bool, *, single: bool) -> None:
    if json:
        _print_some(views, json, single=single)
        return
    for view in views:
        say(f"{'Deleted' if view.status == 'DELETED' else 'Deleting'} {view.name} ({view.id}).")


def _print_some(views: Sequence[InstanceView], json: bool, *, single: bool) -> None:
    if json:
        print_json(views[0] if single else InstanceList(tuple(views), None))
        return
    headings = ["ID", "NAME", "PROJECT", "STATUS", "TASK", "POWER", "FLAVOR"]
    rows = [[v.id, v.name, v.project, v.status, _task(v), v.power_state, v.flavor] for v in views]
    if_any: dict[str, list[str | None]] = {
        "HOST": [v.host for v in views],
        "ADDRESSES": [abridged([each.ip for each in v.addresses], 4, ",") for v in views],
        "NOTE": ["its host is silent" if v.host_silent else None for v in views],
    }
    for heading, cells in if_any.items():
        if any(cells):
            headings.append(heading)
            rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    print_table(headings, ([each or None for each in row] for row in rows))


def _task(view: InstanceView) -> str | None:
    return view.action.name if view.action else view.task_state


def _last_action(view: InstanceView) -> str | None:
    if (last := view.last_action) is None:
        return None
    what = f"{last.name} at {moment(last.at)}{downtime_in_words(last)}"
    return ": ".join(filter(None, (what, last.result, last.message)))


def _details(view: InstanceView) -> list[tuple[str, str | None]]:
    macs = view.macs or ("",) * len(view.networks)
    networks = (f"{name} {mac}".strip() for name, mac in zip(view.networks, macs, strict=True))
    held = (
        ("holds", f"{provider}: {', '.join(f'{k} {n}' for k, n in amounts.items())}")
        for provider, amounts in (view.allocations or {}).items()
    )
    return [
        ("id", view.id),
        ("name", view.name),
        ("project", view.project),
        ("status", view.status),
        ("taskState", _task(view) or "-"),
        ("powerState", view.power_state),
        ("move", move_in_words(view.move) if view.move else None),
        ("lastAction", _last_action(view)),
        ("fault", f"{view.fault.code}: {view.fault.message}" if view.fault else None),
        ("detail", view.fault.detail if view.fault else None),
        ("note", view.note),
        ("note", "Its host is silent, so this may be out of date." if view.host_silent else None),
        ("launcher", view.launcher),
        ("flavor", view.flavor),
        ("size", f"{view.vcpus} vCPU, {view.ram_mb} MB, {view.disk_gb} GB"),
        ("image", view.image),
        ("networks", ", ".join(networks)),
        *(("port", " ".join((each.id, each.mac, *each.addresses))) for each in view.ports),
        *(("address", f"{each.ip} ({each.mac}, by {each.source})") for each in view.addresses),
        ("addresses", view.address_note),
        ("volumes", ", ".join(view.volumes)),
        ("group", view.placement_group),
        ("created", moment(view.created_at)),
        ("expires", moment(view.expires_at) if view.expires_at else None),
        ("host", view.host),
        ("zone", view.availability_zone),
        *held,
    ]
