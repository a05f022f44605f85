"""`moorage history`."""

from collections.abc import Callable

from msgspec.structs import asdict, replace

from moorage_common.printing import abridged
from moorage_common.wire.journal import MOST_ENTRIES_PER_PAGE, History, HistoryEntry, HistoryQuery
from moorage_reconciler.cli.declaring import command, flag, option
from moorage_reconciler.cli.options.cloud import CloudStateDir, OsCloud, chosen_cloud
from moorage_reconciler.cli.output.plans import print_plan
from moorage_reconciler.cli.output.text import print_table, say
from moorage_reconciler.cli.remote import Remote

_MOST_NAMED = 2


@command("moorage history --host h1", "moorage history --run 3f9c1e0a77b2")
def history(
    remote: Remote,
    host: str | None = option("NAME", "Only this host."),
    consumer: str | None = option("UUID|NAME", "Only this guest."),
    run: str | None = option("--run RUN", "Only this run."),
    limit: int = option("N", "At most this many.", 100, min=1),
    verbose: bool = flag("--verbose -v", "Show before and after."),
    os_cloud: OsCloud = None,
    state_dir: CloudStateDir = None,
) -> None:
    """Show the journal of reshapes and repairs, newest first."""
    cloud = chosen_cloud(os_cloud, state_dir)

    def ask(query: HistoryQuery) -> History:
        return remote.client.call("GET", "/v1/journal", History, params=asdict(query))

    found = _newest(cloud.history if cloud else ask, HistoryQuery(host, consumer, run), limit)
    remote.exit_if_json(found)
    if not found.entries:
        say("No journal entry matches." if host or consumer or run else "The journal is empty.")
    elif verbose:
        _print_in_full(found.entries)
    else:
        headings = ["WHEN", "RUN", "ACTION", "WHO", "HOST", "CONSUMER", "GUEST", "WHY"]
        print_table(headings, map(_row, found.entries))
    if found.next:
        say(f"These are the newest {limit}; --limit shows more.")


def _newest(read: Callable[[HistoryQuery], History], query: HistoryQuery, limit: int) -> History:
    entries: list[HistoryEntry] = []
    while True:
        page = read(replace(query, limit=min(limit - len(entries), MOST_ENTRIES_PER_PAGE)))
        entries += page.entries
        if page.next is None or len(entries) >= limit:
            return History(tuple(entries), page.next)
        query = replace(query, before=page.next)


def _row(entry: HistoryEntry) -> list[object]:
    guests = {each.uuid: each.name for each in entry.plan.consumers} | entry.guests
    names = abridged([name for name in guests.values() if name], _MOST_NAMED) or None
    consumer = next(iter(guests)) if len(guests) == 1 else len(guests) or None
    hosts = ", ".join(entry.hosts) or None
    return [entry.at, entry.run, entry.action, entry.who, hosts, consumer, names, entry.why]


def _print_in_full(entries: tuple[HistoryEntry, ...]) -> None:
    for entry in entries:
        where = f" on {', '.join(entry.hosts)}" if entry.hosts else ""
        say(f"{entry.at}  {entry.action}{where} by {entry.who}, run {entry.run}", "bold")
        say(f"  {entry.why}")
        print_plan(entry.plan, "  ")
        say()
