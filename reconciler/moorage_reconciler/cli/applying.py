"""Handing a plan to the reconciler, and watching it being carried out."""

import math
import time
import uuid
from dataclasses import dataclass
from functools import partial

import typer

from moorage_common.client import segment
from moorage_common.errors import MoorageError
from moorage_common.printing import printable
from moorage_common.wire import applied_plans as wire
from moorage_common.wire.instances import IDEMPOTENCY_KEY
from moorage_common.wire.move_plans import MovePlan
from moorage_reconciler.cli.declaring import duration, flag
from moorage_reconciler.cli.instances import move_in_words
from moorage_reconciler.cli.output.text import (
    heading,
    moment,
    print_json,
    print_table,
    say,
    warn,
)
from moorage_reconciler.cli.remote import Remote, patiently

APPLIED_PLANS = "/v1/applied-plans"
COLD = flag("--cold", "Shut down running guests that cannot move live, and start them again.")
HOLD = duration("How long the room is held once it is made. Default: the reconciler's, 15m.")

_POLL_SECONDS = 0.5


@dataclass
class Watching:
    wait: bool = flag("--wait", "Return when it has ended, and exit 1 unless all was done.")
    timeout: float | None = duration("The longest wait. Default: no limit.")

    def __post_init__(self) -> None:
        if self.timeout is not None and not self.wait:
            raise typer.BadParameter("it goes with --wait", param_hint="--timeout")

    def goes_with(self, option: str, given: bool) -> None:
        if self.wait and not given:
            raise typer.BadParameter(f"it goes with {option}", param_hint="--wait")


@dataclass
class Applying(Watching):
    apply: bool = flag("--apply", "Carry it out. Moves that stop a guest need --cold as well.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.goes_with("--apply", self.apply)


def plan_path(id: str) -> str:
    if not id.strip() or "/" in id:
        raise typer.BadParameter(f"{id!r} cannot be a plan's ID")
    return f"{APPLIED_PLANS}/{segment(id)}"


def apply_plan(
    remote: Remote, how: Watching, plan: MovePlan, cold: bool, hold: float | None = None
) -> None:
    """The key makes it safe to ask again when an answer is lost."""
    if hold and hold > wire.LONGEST_HOLD_SECONDS:
        raise typer.BadParameter("expected at most 24h", param_hint="--hold")
    post = partial(remote.client.call, "POST", APPLIED_PLANS, wire.AppliedPlanView)
    body, headers = wire.ApplyRequest(plan, cold, hold), {IDEMPOTENCY_KEY: str(uuid.uuid4())}
    watch(remote, how, patiently(partial(post, body=body, headers=headers), outages=2))


def watch(remote: Remote, how: Watching, view: wire.AppliedPlanView, hope: str = "done") -> None:
    """Print how it stands, or with `--wait` how it ends."""
    if how.wait:
        view = _follow(remote, view, math.inf if how.timeout is None else how.timeout)
    if remote.as_json:
        print_json(view)
    else:
        _print_state(view)
    if how.wait and not view.ended_at:
        raise MoorageError(f"plan {view.id} was still {view.state} when the wait ended; it goes on")
    if how.wait and view.state not in ("done", hope):
        raise MoorageError(printable(f"plan {view.id} is {view.state}: {view.summary}"))


def step_in_words(step: wire.PlanStepView) -> str:
    downtime = None if step.downtime_ms is None else f"{step.downtime_ms:,} ms of downtime"
    progress = move_in_words(step.progress, step=10) if step.progress else None
    return "; ".join(filter(None, (progress, downtime, step.why)))


def _follow(remote: Remote, view: wire.AppliedPlanView, seconds: float) -> wire.AppliedPlanView:
    deadline, said = time.monotonic() + seconds, dict[int, str]()
    look = partial(remote.client.call, "GET", plan_path(view.id), wire.AppliedPlanView)
    if not view.ended_at:
        warn(f"Watching plan {view.id}. It goes on if you stop this command.")
    while True:
        for number, step in enumerate(view.moves):
            words = step_in_words(step)
            if step.state == "moved":
                words = f"moved {step.way} to {step.to}" + (f", {words}" if words else "")
            if words and said.get(number) != words:
                said[number] = words
                warn(f"{step.name}: {words}")
        if view.ended_at or (left := deadline - time.monotonic()) <= 0:
            return view
        time.sleep(_POLL_SECONDS)
        view = patiently(look, left, outages=math.inf)


def _print_state(view: wire.AppliedPlanView) -> None:
    say(f"Plan {view.id} is {view.state}: {view.summary.removesuffix('.')}.")
    if not view.ended_at:
        say(f"Watch it with: moorage plan show {view.id} --wait")
    if view.room and view.ended_at:
        until = moment(view.room.until)
        say(f"The room on {view.room.host} is held for the request until {until}.")
    if view.left:
        heading("Left")
        rows = ([e.name or e.guest, e.host, e.why, e.remedy] for e in view.left)
        print_table(["GUEST", "HOST", "WHY", "REMEDY"], rows)
