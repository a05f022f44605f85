"""Attempts in place of builds, the hosts in service, and what guards devices and doubted guests.

The one new table is the log that standbys follow. The revision also keeps an older release out,
since it would ignore the new records and hand out or release what they protect.
"""

import json
from collections.abc import Iterator
from typing import Any

from alembic import op

from moorage_reconciler.store import records
from moorage_reconciler.store.schema import tables_of

revision = "0002"
down_revision = "0001"

_Body = dict[str, Any]
_ON_THE_ATTEMPT = ("attempt", "step", "ports")


def upgrade() -> None:
    connection = op.get_bind()
    tables_of(connection).commit_log.create(connection, checkfirst=True)
    records.fold(connection)  # Recent changes would hide what is written in place.
    kinds = ("instance", "build", "notice", "host")
    old = ([json.loads(body) for body in records.load(connection, kind)] for kind in kinds)
    new = {(kind, key): json.dumps(body) if body else None for kind, key, body in _converted(*old)}
    records.write_in_place(connection, new)


def _converted(
    instances: list[_Body], builds: list[_Body], notices: list[_Body], hosts: list[_Body]
) -> Iterator[tuple[str, str, _Body | None]]:
    attempts = {}
    for build in builds:
        build["id"], build["order"] = build.pop("attempt"), build.pop("want")
        attempts[key := f"{build['host']}/{build['id']}"] = build
        yield "build", key, None
    for instance in instances:
        if (host := instance.get("host")) and (id := instance.get("attempt")):
            present = {"instance": instance["id"], "host": host, "id": id, "may_start": True}
            attempt = attempts.setdefault(f"{host}/{id}", present)
            attempt |= {name: instance[name] for name in ("step", "ports") if name in instance}
            attempt["owns_claim"] = True
        yield "instance", instance["id"], _instance(instance)
    yield from (("attempt", key, attempt) for key, attempt in attempts.items())
    for notice in notices:
        yield "notice", notice["id"], notice | {"instance": _instance(notice["instance"])}
    for host in hosts:
        if host["tree"].get("launches") and not host.get("disabled"):
            yield "in_service", host["id"], {"host": host["id"]}


def _instance(old: _Body) -> _Body:
    kept = {name: value for name, value in old.items() if name not in _ON_THE_ATTEMPT}
    return kept | {"delete_ordered": True} if old.get("deleting") else kept
