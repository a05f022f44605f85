"""`moorage heal`, `undo` and `holds`."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import typer
from msgspec.structs import replace

from moorage_common.client import Client, segment
from moorage_common.errors import MoorageError
from moorage_common.wire import heal as wire
from moorage_common.wire.base import MAX_AMOUNT
from moorage_reconciler.cli.declaring import Commands, argument, command, duration, flag, option
from moorage_reconciler.cli.options.cloud import CloudStateDir, OsCloud, chosen_cloud
from moorage_reconciler.cli.output.findings import ShowProgress, progress_bar, show_report
from moorage_reconciler.cli.output.text import print_table, say
from moorage_reconciler.cli.remote import Remote

_LONGEST_RUN_SECONDS = 3600.0
_POLL_SECONDS = 0.2


@command(
    "moorage heal                     preview",
    "moorage heal --apply             repair",
    "moorage heal --host h1 --verbose",
    "moorage heal --os-cloud prod     preview an OpenStack cloud",
)
def heal(
    remote: Remote,
    apply: bool = flag("--apply", "Make the repairs."),
    dry_run: bool = flag("--dry-run", "Only preview (the default)."),
    grace: float | None = duration(
        "How long a claim may lack or differ from its domain. Default: 10m. "
        "0s also agrees that guests which vanished together are gone."
    ),
    max_releases: int | None = option(
        "N",
        "Release nothing if more are due. Default: the larger of 5 and 10% of consumers.",
        min=0,
        max=MAX_AMOUNT,
    ),
    host: str | None = option("NAME", "Only this host."),
    consumer: str | None = option("UUID|NAME", "Only this guest."),
    kinds: list[str] | None = option(
        "--kind KIND", "Only such findings, as `missing`. Repeatable."
    ),
    verbose: bool = flag("--verbose -v", "Show every finding and every changed row."),
    os_cloud: OsCloud = None,
    state_dir: CloudStateDir = None,
    metrics_file: Path | None = option("FILE", "With --os-cloud: write Prometheus metrics here."),
) -> None:
    """Find drift between allocations and guests, and repair it.

    Exits 0 when nothing is left to do, 3 when drift remains, and 4 when evidence was incomplete.
    """
    if apply and dry_run:
        raise typer.BadParameter("--apply and --dry-run exclude each other")
    request = wire.HealRequest(apply, grace, max_releases, host, consumer, tuple(kinds or ()))
    if cloud := chosen_cloud(os_cloud, state_dir):
        report = cloud.heal(request, remote.url, metrics_file)
    elif metrics_file:
        raise typer.BadParameter("--metrics-file needs --os-cloud; a reconciler has /metrics")
    else:
        report = run_heal(remote.client, request)
    if kinds and not report.findings:
        note = f"No finding matches --kind {', '.join(kinds)}; there may be drift of other kinds."
        report = replace(report, notes=(*report.notes, note))
    raise typer.Exit(show_report(report, as_json=remote.as_json, verbose=verbose))


@command("moorage history     find the run", "moorage undo 3f9c1e0a77b2")
def undo(
    remote: Remote,
    run: str = argument("RUN", "The ID of a heal run."),
    dry_run: bool = flag("--dry-run", "Only preview."),
    verbose: bool = flag("--verbose -v", "Show every changed row."),
    os_cloud: OsCloud = None,
    state_dir: CloudStateDir = None,
) -> None:
    """Reverse a heal run, and hold what it restores back from healing.

    Exits 0 when all is restored, and 3 when something could not be.
    """
    request = wire.UndoRequest(apply=not dry_run)
    if cloud := chosen_cloud(os_cloud, state_dir):
        report = cloud.undo(run, request)
    else:
        report = run_heal(remote.client, request, f"/v1/heal/runs/{segment(run)}/undo")
    raise typer.Exit(show_report(report, as_json=remote.as_json, verbose=verbose))


holds = Commands(
    "holds",
    "List the consumers that an undo has held back from healing.",
    "moorage holds",
    "moorage holds lift --run 3f9c1e0a77b2",
)


@holds.add("moorage holds list --json", bare=True)
def list_(remote: Remote, os_cloud: OsCloud = None, state_dir: CloudStateDir = None) -> None:
    """List the holds, as `moorage holds` does."""
    if cloud := chosen_cloud(os_cloud, state_dir):
        found = cloud.holds()
    else:
        found = remote.client.call("GET", "/v1/holds", wire.HoldList)
    remote.exit_if_json(found)
    rows = ([e.consumer, e.name, e.run, e.who, e.since] for e in found.holds)
    headings = ["CONSUMER", "GUEST", "UNDONE RUN", "WHO", "SINCE"]
    print_table(headings, rows, "No consumer is on hold.")


@holds.add("moorage holds lift --run 3f9c1e0a77b2", "moorage holds lift --all --os-cloud prod")
def lift(
    remote: Remote,
    consumers: list[str] | None = argument("UUID|NAME", "The consumers.", None),
    run: str | None = option("--run RUN", "All that undoing this run left."),
    everything: bool = flag("--all", "Every hold."),
    os_cloud: OsCloud = None,
    state_dir: CloudStateDir = None,
) -> None:
    """Let heal repair these consumers again."""
    if not (consumers or run or everything):
        raise typer.BadParameter("give consumers, --run or --all")
    request = wire.LiftHolds(tuple(consumers or ()), run, everything)
    if cloud := chosen_cloud(os_cloud, state_dir):
        lifted = cloud.lift(request)
    else:
        lifted = remote.client.call("POST", "/v1/holds/lift", wire.HoldList, body=request)
    remote.exit_if_json(lifted)
    say(f"Lifted {len(lifted.holds)} hold{'' if len(lifted.holds) == 1 else 's'}.")


def run_heal(
    client: Client, body: wire.HealRequest | wire.UndoRequest, path: str = "/v1/heal"
) -> wire.HealReport:
    """Ask for a heal run or an undo, with a progress bar while the reconciler works."""
    with _following(client) if sys.stderr.isatty() else contextlib.nullcontext():
        return client.call("POST", path, wire.HealReport, body=body, timeout=_LONGEST_RUN_SECONDS)


@contextlib.contextmanager
def _following(client: Client) -> Iterator[None]:
    ended = threading.Event()

    def follow(show: ShowProgress) -> None:
        while not ended.wait(_POLL_SECONDS):
            with contextlib.suppress(MoorageError):
                now = client.call("GET", "/v1/heal/progress", wire.HealProgress, timeout=2)
                if now.phase != "idle":
                    show(now.phase, now.done, now.total)

    with progress_bar() as show:
        follower = threading.Thread(target=follow, args=[show], daemon=True)
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()
