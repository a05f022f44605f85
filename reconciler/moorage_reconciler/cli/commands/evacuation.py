"""`moorage hosts evacuate`."""

import math
import time
from functools import partial

import typer

from moorage_common.errors import MoorageError
from moorage_common.printing import printable
from moorage_common.wire.evacuation import EvacuationRequest, EvacuationView, EvacueeView
from moorage_reconciler.cli.commands import maintenance  # noqa: F401  It adds its commands too.
from moorage_reconciler.cli.commands.hosts import HOST, app, host_path
from moorage_reconciler.cli.commands.instance import TIMEOUT, seconds_to_wait
from moorage_reconciler.cli.declaring import flag
from moorage_reconciler.cli.output.text import (
    moment,
    print_json,
    print_table,
    say,
    warn,
)
from moorage_reconciler.cli.remote import Remote, patiently
from moorage_reconciler.scheduling.words import counted

_POLL_SECONDS = 0.5
_FENCING_SECONDS = 1260.0
"""A fence agent is run twice, for up to ten minutes each."""
_UNFINISHED = ("restartable", "waiting", "restarting")


@app.add("moorage hosts evacuate h1", "moorage hosts evacuate h1 --apply --fenced --wait")
def evacuate(
    remote: Remote,
    host: str = HOST,
    apply: bool = flag("--apply", "Have its fence agent power it off, and restart them."),
    fenced: bool = flag("--fenced", "You have made sure that it is off, and stays off."),
    wait: bool = flag("--wait", "Return when each guest has been restarted, or cannot be."),
    timeout: float | None = TIMEOUT,
) -> None:
    """Restart a dead host's guests on others. Without --apply, say what would become of each."""
    path = f"{host_path(host)}/evacuation"
    if timeout is not None and not wait:
        raise typer.BadParameter("it goes with --wait", param_hint="--timeout")
    look = partial(remote.client.call, "GET", path, EvacuationView)
    post = partial(remote.client.call, "POST", path, EvacuationView, timeout=_FENCING_SECONDS)
    view = patiently(partial(post, body=EvacuationRequest(fenced)) if apply else look)
    began, deadline = view.fenced, time.monotonic() + seconds_to_wait(timeout)
    told = set[tuple[str, str]]()
    while wait and began and _is_unfinished(view) and (left := deadline - time.monotonic()) > 0:
        for each in view.guests:
            if each.fate in _UNFINISHED and each.why and (each.guest, each.why) not in told:
                told.add((each.guest, each.why))
                warn(f"{each.name}: {each.why}")
        time.sleep(_POLL_SECONDS)
        view = patiently(look, left, outages=math.inf)
    if remote.as_json:
        print_json(view)
    else:
        _show(view, fenced)
    if (apply or (wait and began)) and (problem := _problem(view, wait)):
        raise MoorageError(printable(problem))


def _is_unfinished(view: EvacuationView) -> bool:
    """Once the host is back, only what has begun comes to an end."""
    fates = _UNFINISHED if view.fenced else ("restarting",)
    return any(each.fate in fates for each in view.guests)


def _problem(view: EvacuationView, waited: bool) -> str | None:
    if not view.fenced:
        return f"{view.host} was heard again, so the guests that had not left stay there"
    if waited and _is_unfinished(view):
        return f"the evacuation of {view.host} was still under way when the wait ended; it goes on"
    left = sum(each.fate in ("blocked", "failed") for each in view.guests)
    return f"{counted(left, 'guest')} of {view.host} could not be restarted" if left else None


def _show(view: EvacuationView, fenced: bool) -> None:
    rows = ([each.name, each.fate, each.to or "-", _note(each)] for each in view.guests)
    print_table(["GUEST", "FATE", "TO", "NOTE"], rows, f"{view.host} has no guests.")
    for note in view.notes:
        say(f"Note: {note}.")
    if proof := view.fenced:
        how = f"{proof.agent} found it so" if proof.agent else f"{proof.who} said so"
        say(f"{view.host} is off: {how} at {moment(proof.at)}.")
    elif not view.silent:
        say("Nothing was changed. Only a silent host can be evacuated.")
    elif view.fence_agent and not fenced:
        say(f"Nothing was changed. With --apply, {view.fence_agent} powers {view.host} off first.")
    else:
        say(f"Nothing was changed. Make sure that {view.host} is off, and give --apply --fenced.")


def _note(guest: EvacueeView) -> str:
    stays_off = "it stays off" if guest.runs is False and guest.fate != "failed" else None
    return "; ".join(filter(None, (guest.why, guest.remedy, stays_off)))
