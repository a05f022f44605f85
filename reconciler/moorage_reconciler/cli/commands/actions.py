"""`moorage instance start`, `stop`, `reboot`, `resize`, `attach`, `detach` and `migrate`."""

import math
import time
import uuid
from dataclasses import dataclass
from functools import partial

import typer
from msgspec import Struct

from moorage_common.errors import MoorageError
from moorage_common.printing import printable
from moorage_common.wire.instances import (
    IDEMPOTENCY_KEY,
    LONGEST_SHUTDOWN_SECONDS,
    InstanceView,
    NewSize,
    Shutdown,
    VolumeChange,
)
from moorage_common.wire.moves import LONGEST_RESERVATION_SECONDS, MoveRequest, VerdictView
from moorage_common.wire.owners import NewOwner
from moorage_reconciler.cli.commands.instance import INSTANCE, TIMEOUT, WAIT, app, seconds_to_wait
from moorage_reconciler.cli.declaring import REQUIRED, argument, duration, flag, option
from moorage_reconciler.cli.instances import (
    POLL_SECONDS,
    Instances,
    downtime_in_words,
    look_again,
    move_in_words,
)
from moorage_reconciler.cli.output.text import print_json, say, warn
from moorage_reconciler.cli.remote import PROJECT, Remote, patiently

_VOLUME = argument("VOLUME", "Its name.")


@dataclass
class Acting:
    wait: bool = WAIT
    timeout: float | None = TIMEOUT
    project: str | None = PROJECT


@dataclass
class Stopping:
    force: bool = flag("--force", "Do not wait for a clean shutdown.")
    shutdown_timeout: float | None = duration("Then it is powered off. Default: the reconciler's.")

    def checked(self) -> tuple[bool, float | None]:
        seconds, hint = self.shutdown_timeout, "--shutdown-timeout"
        if seconds and self.force:
            raise typer.BadParameter("--force does not wait", param_hint=hint)
        if seconds and seconds > LONGEST_SHUTDOWN_SECONDS:
            raise typer.BadParameter("expected at most 1h", param_hint=hint)
        return self.force, seconds


@app.add("moorage instance start web --wait")
def start(
    remote: Remote,
    how: Acting,
    ref: str = INSTANCE,
    force: bool = flag("--force", "As without it: a start waits for no shutdown."),
) -> None:
    """Start a guest that is off."""
    act(remote, how, ref, "start", None)


@app.add("moorage instance stop web --wait", "moorage instance stop web --force")
def stop(remote: Remote, how: Acting, stopping: Stopping, ref: str = INSTANCE) -> None:
    """Shut a guest down. It keeps its share of the quota, and stays off until it is started."""
    act(remote, how, ref, "stop", Shutdown(*stopping.checked()))


@app.add("moorage instance reboot web --wait")
def reboot(remote: Remote, how: Acting, stopping: Stopping, ref: str = INSTANCE) -> None:
    """Shut a running guest down, and start it again."""
    act(remote, how, ref, "reboot", Shutdown(*stopping.checked()))


@app.add("moorage instance resize web --flavor large --wait")
def resize(
    remote: Remote,
    how: Acting,
    stopping: Stopping,
    ref: str = INSTANCE,
    flavor: str = option("NAME", "Its new size.", REQUIRED),
) -> None:
    """Give a guest another flavor. One that runs is restarted. Its disk can only grow."""
    act(remote, how, ref, "resize", NewSize(*stopping.checked(), flavor=flavor))


@app.add("moorage instance attach web data --wait")
def attach(remote: Remote, how: Acting, ref: str = INSTANCE, volume: str = _VOLUME) -> None:
    """Attach a volume to a guest, whether it runs or not."""
    act(remote, how, ref, "attach", VolumeChange(volume))


@app.add("moorage instance detach web data --wait")
def detach(remote: Remote, how: Acting, ref: str = INSTANCE, volume: str = _VOLUME) -> None:
    """Detach a volume. Unmount it in the guest first. Its data stays."""
    act(remote, how, ref, "detach", VolumeChange(volume))


@app.add("moorage instance migrate web --wait", "moorage instance migrate web --to hv2 --cold")
def migrate(
    remote: Remote,
    how: Acting,
    ref: str = INSTANCE,
    to: str | None = option("HOST", "Default: the scheduler's choice."),
    cold: bool = flag("--cold", "Shut it down for the move, and start it again."),
    reason: str | None = option("TEXT", "For the journal."),
    dry_run: bool = flag("--dry-run", "Only say whether it would go live, cold or not at all."),
    cancel: bool = flag("--cancel", "Call off its move."),
    reserve: float | None = duration("Only hold the destination, for a move with virsh."),
) -> None:
    """Move a guest to another host. One that is off moves cold, and stays off."""
    if reserve is not None and (cold or dry_run or cancel):
        raise typer.BadParameter("it takes only --to and --reason", param_hint="--reserve")
    if reserve is not None and not 0 < reserve <= LONGEST_RESERVATION_SECONDS:
        raise typer.BadParameter("expected more than 0s and at most 1d", param_hint="--reserve")
    if cancel and (to or cold or reason or dry_run):
        raise typer.BadParameter("it takes no other options of a move", param_hint="--cancel")
    if dry_run and (cold or reason or how.wait):
        raise typer.BadParameter("it takes only --to", param_hint="--dry-run")
    if cancel:
        _cancel_move(remote, how, f"{Instances(remote, how.project).path(ref)}/migrate")
    elif dry_run:
        _preview_move(remote, f"{Instances(remote, how.project).path(ref)}/migrate", to)
    else:
        act(
            remote,
            how,
            ref,
            "migrate",
            MoveRequest(to, cold, reason or MoveRequest().reason, reserve),
        )


def _preview_move(remote: Remote, path: str, to: str | None) -> None:
    verdict = remote.client.call("GET", path, VerdictView, params={"to": to})
    why = "; ".join(filter(None, (verdict.why, verdict.remedy)))
    if remote.as_json:
        print_json(verdict)
    elif verdict.command:
        say(verdict.command)
    if verdict.way == "blocked":
        raise MoorageError(printable(f"blocked: {why}"))
    if not remote.as_json:
        disk = "with a copy of its disk" if verdict.copies_disk else "on shared storage"
        disk += ", if that host can fetch its base image" * verdict.fetches_image
        say(f"{verdict.way}, to {verdict.to}, {disk}" + (f": {why}" if why else ""))


def _cancel_move(remote: Remote, how: Acting, path: str) -> None:
    view = patiently(partial(remote.client.call, "DELETE", path, InstanceView), outages=2)
    asked = view.action if view.move else None
    view = _follow(remote, how, view, asked.id if asked else "")
    if remote.as_json:
        print_json(view)
    last = view.last_action
    if view.move and how.wait:
        raise MoorageError(printable(f"{view.name}: it was still moving when the wait ended"))
    if asked and last and last.id == asked.id and last.result != "error":
        raise MoorageError(printable(f"{view.name}: it was too late, and it {last.detail}"))
    if not remote.as_json:
        state = (
            "its move is being called off"
            if view.move
            else f"it is not moving, and is on {view.host}"
        )
        say(f"{view.name}: {state}.")


@app.add("moorage instance set web --owner shop")
def set_(
    remote: Remote,
    how: Acting,
    ref: str = INSTANCE,
    owner: str = option("PROJECT", "Who gets it, with its quota and its volumes.", REQUIRED),
    leave_group: bool = flag("--leave-group", "Take it out of its placement group."),
) -> None:
    """Give a guest to a project. That is done at once, with or without --wait."""
    path = f"/v1/instances/{Instances(remote, how.project).look_up(ref).id}/owner"
    put = partial(remote.ask, "PUT", path, InstanceView, NewOwner(owner, leave_group))
    view = patiently(put, outages=2)
    if view.note:
        warn(f"{view.name}: {view.note}")
    say(f"{view.name} belongs to {view.project}.")


def act(remote: Remote, how: Acting, ref: str, action: str, body: Struct | None) -> None:
    """The key makes it safe to ask again when an answer is lost."""
    path = f"{Instances(remote, how.project).path(ref)}/{action}"
    post = partial(remote.client.call, "POST", path, InstanceView, body=body)
    view = patiently(partial(post, headers={IDEMPOTENCY_KEY: str(uuid.uuid4())}), outages=2)
    asked = view.action or view.last_action
    id = asked.id if asked else ""
    move = view.move
    if move and move.reserved_until and not remote.as_json:
        until = move.reserved_until.astimezone().isoformat(" ", "seconds")
        say(f"{view.name}: {move.to} is reserved until {until}.")
        say(move.command or "Move it there by hand.")
        if not how.wait:
            return
    view = _follow(remote, how, view, id)
    if remote.as_json:
        print_json(view)
    _conclude(view, id, action, waited=how.wait, quiet=remote.as_json)


def _follow(remote: Remote, how: Acting, view: InstanceView, id: str) -> InstanceView:
    said = None
    deadline = time.monotonic() + (seconds_to_wait(how.timeout) if how.wait else 0)
    while view.action and view.action.id == id:
        news = view.note or (move_in_words(view.move, step=10) if view.move and how.wait else None)
        if news and news != said:
            warn(f"{view.name}: {(said := news)}")
        if (left := deadline - time.monotonic()) <= 0:
            break
        time.sleep(POLL_SECONDS)
        view = patiently(partial(look_again, remote.client, view), left, outages=math.inf)
    return view


def _conclude(view: InstanceView, id: str, action: str, *, waited: bool, quiet: bool) -> None:
    ended = view.last_action if view.last_action and view.last_action.id == id else None
    problem = None
    if view.action and view.action.id == id:
        problem = "was still under way when the wait ended; it goes on" if waited else None
    elif view.status == "DELETED":
        problem = "was cut short, as the instance was deleted"
    elif ended is None:
        problem = "has been followed by another action; `moorage instance events` says how it ended"
    elif ended.result == "error":
        problem = f"failed: {ended.message}" + (f" ({ended.detail})" if ended.detail else "")
    if problem:
        raise MoorageError(printable(f"{view.name}: the {action} {problem}"))
    if ended and ended.message:
        warn(f"{view.name}: {ended.message}")
    if not quiet and ended and action == "migrate":
        say(f"{view.name} {ended.detail}{downtime_in_words(ended)}; it is {view.power_state}.")
    elif not quiet:
        progress = f"is done; it is {view.power_state}" if ended else "is under way"
        say(f"{view.name}: the {action} {progress}.")
