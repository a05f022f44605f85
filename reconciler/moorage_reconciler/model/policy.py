"""What a token may do inside its project."""

import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice
from typing import Literal

from moorage_common.validation import closest, did_you_mean
from moorage_reconciler.model.errors import Invalid
from moorage_reconciler.model.fleet import Steps
from moorage_reconciler.model.table import Record

MOST_STATEMENTS = 100
MOST_PATTERNS = 100
LONGEST_PATTERN = 300
MOST_ISSUES = 100

_SERVICE = "compute:"
_WHOLE_DOCUMENT = -1
_STATEMENT_KEYS = ("effect", "actions", "resources")

Issue = dict[str, object]


class ResourceKind(StrEnum):
    INSTANCE = "instance"
    GROUP = "placement-group"
    CATALOGUE = "catalogue"
    SSH_KEY = "ssh-key"


class Action(StrEnum):
    CREATE_INSTANCE = "compute:CreateInstance"
    LIST_INSTANCES = "compute:ListInstances"
    GET_INSTANCE = "compute:GetInstance"
    DELETE_INSTANCE = "compute:DeleteInstance"
    START_INSTANCE = "compute:StartInstance"
    STOP_INSTANCE = "compute:StopInstance"
    REBOOT_INSTANCE = "compute:RebootInstance"
    RESIZE_INSTANCE = "compute:ResizeInstance"
    ATTACH_VOLUME = "compute:AttachInstanceVolume"
    DETACH_VOLUME = "compute:DetachInstanceVolume"
    OPEN_CONSOLE = "compute:OpenInstanceConsole"
    READ_LOG = "compute:ReadInstanceLog"
    """Not a `Get`, which every reader has: a guest may print its secrets."""
    ADOPT_INSTANCE = "compute:AdoptInstance"
    CREATE_GROUP = "compute:CreatePlacementGroup"
    LIST_GROUPS = "compute:ListPlacementGroups"
    GET_GROUP = "compute:GetPlacementGroup"
    UPDATE_GROUP = "compute:UpdatePlacementGroup"
    DELETE_GROUP = "compute:DeletePlacementGroup"
    USE_GROUP = "compute:UsePlacementGroup"
    CREATE_SSH_KEY = "compute:CreateSshKey"
    LIST_SSH_KEYS = "compute:ListSshKeys"
    DELETE_SSH_KEY = "compute:DeleteSshKey"
    GET_CATALOGUE = "compute:GetCatalogue"

    @property
    def applies_to(self) -> ResourceKind:
        if "Instance" in self:
            return ResourceKind.INSTANCE
        if "SshKey" in self:
            return ResourceKind.SSH_KEY
        return ResourceKind.GROUP if "PlacementGroup" in self else ResourceKind.CATALOGUE


class Statement(Record, frozen=True):
    effect: Literal["allow", "deny"]
    actions: tuple[str, ...]
    resources: tuple[str, ...]
    """`*`, or KIND/PATTERN, where the pattern matches a name or an ID."""

    def covers(self, action: Action, names: Iterable[str]) -> bool:
        resources = [f"{action.applies_to}/{name}" for name in names]
        return any(matches(pattern, action) for pattern in self.actions) and any(
            matches(pattern, resource) for pattern in self.resources for resource in resources
        )


Policy = tuple[Statement, ...]

MEMBER: Policy = (Statement("allow", ("compute:*",), ("*",)),)
READER: Policy = (Statement("allow", ("compute:Get*", "compute:List*"), ("*",)),)


def matches(pattern: str, text: str) -> bool:
    """Only `*` is special. The pieces are found left to right, so no pattern is slow."""
    if "*" not in pattern:
        return pattern == text
    first, *rest = pattern.split("*")
    position = len(first)
    for piece in filter(None, rest[:-1]):
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return text.startswith(first) and text[position:].endswith(rest[-1])


def allows(policy: Policy, action: Action, *names: str) -> bool:
    """Whether a resource known by these names may be acted on. A deny wins over any allow."""
    if policy == MEMBER and names:  # It is most callers', and covers everything.
        return True
    return {each.effect for each in policy if each.covers(action, names)} == {"allow"}


def allows_some(policy: Policy, action: Action) -> bool:
    """Whether the action may be allowed on anything. A list then shows only what it is."""
    if policy == MEMBER:
        return True
    everything = ("*", f"{action.applies_to}/*")
    named = [each for each in policy if any(matches(p, action) for p in each.actions)]
    denied = any(s.effect == "deny" and r in everything for s in named for r in s.resources)
    return not denied and any(each.effect == "allow" for each in named)


def parse_policy(document: object) -> Steps[Policy]:
    """Raises Invalid with the findings, up to MOST_ISSUES."""
    statements = document.get("statements") if isinstance(document, dict) else None
    issues = list(islice(_document_issues(document, statements), MOST_ISSUES))
    listed = statements[:MOST_STATEMENTS] if isinstance(statements, list) else []
    for index, statement in enumerate(listed):
        issues += islice(_statement_issues(index, statement), max(MOST_ISSUES - len(issues), 0))
        yield
    if issues:
        lines = (
            f"statement {i['statementIndex']}: {i['message']}".removeprefix("statement -1: ")
            for i in issues
        )
        message = "the policy is not valid: " + "; ".join(lines)
        raise Invalid(message, code="INVALID_POLICY", issues=issues)
    return tuple(Statement(s["effect"], tuple(s["actions"]), tuple(s["resources"])) for s in listed)


def _issue(code: str, index: int, message: str, action: str | None = None) -> Issue:
    return {"code": code, "statementIndex": index, "action": action, "message": message}


def _document_issues(document: object, statements: object) -> Iterator[Issue]:
    if not (isinstance(statements, list) and 0 < len(statements) <= MOST_STATEMENTS):
        message = f'expected {{"statements": [...]}} with 1 to {MOST_STATEMENTS} statements'
        yield _issue("INVALID_DOCUMENT", _WHOLE_DOCUMENT, message)
    if isinstance(document, dict):
        yield from _unknown_keys(_WHOLE_DOCUMENT, document, ("statements",))


def _unknown_keys(index: int, keys: Iterable[str], known: tuple[str, ...]) -> Iterator[Issue]:
    for key in (each for each in keys if each not in known):
        message = f"unknown key {key[:80]!r}{did_you_mean(key[:80], known)}"
        yield _issue("INVALID_DOCUMENT", index, message)


def _statement_issues(index: int, statement: object) -> Iterator[Issue]:
    if not isinstance(statement, dict):
        yield _issue("INVALID_DOCUMENT", index, "expected effect, actions and resources")
        return
    yield from _unknown_keys(index, statement, _STATEMENT_KEYS)
    if statement.get("effect") not in ("allow", "deny"):
        yield _issue("INVALID_DOCUMENT", index, 'effect must be "allow" or "deny"')
    actions, resources = _patterns(statement.get("actions")), _patterns(statement.get("resources"))
    for key, patterns in (("actions", actions), ("resources", resources)):
        if not patterns or patterns != statement[key]:
            yield _issue("INVALID_DOCUMENT", index, f"{key} must list 1 to {MOST_PATTERNS} names")
    kinds: set[ResourceKind] = set()
    for resource in resources:
        kinds.update(covered := _kinds_of(resource))
        if not covered:
            expected = ", ".join(f"{kind}/NAME" for kind in ResourceKind)
            yield _issue("INVALID_DOCUMENT", index, f"resource {resource!r} is not *, {expected}")
    for pattern in actions:
        yield from _action_issues(index, pattern, kinds)


def _action_issues(index: int, pattern: str, kinds: set[ResourceKind]) -> Iterator[Issue]:
    needed = {action.applies_to for action in Action if matches(pattern, action)}
    if not needed:
        # The prefix that they all share would make any action look close.
        meant = closest(pattern.removeprefix(_SERVICE), (a.removeprefix(_SERVICE) for a in Action))
        hint = f"; did you mean '{_SERVICE}{meant}'?" if meant else ""
        yield _issue("UNKNOWN_ACTION", index, f"unknown action {pattern!r}{hint}", pattern)
    elif kinds and not needed & kinds:
        message = f"{pattern} applies to {', '.join(sorted(needed))}, which no resource here names"
        yield _issue("ACTION_NOT_APPLICABLE", index, message, pattern)


def _patterns(value: object) -> list[str]:
    """Those that are well formed, so that a bad one hides no finding about the others."""
    listed = value[:MOST_PATTERNS] if isinstance(value, list) else []
    return [each for each in listed if isinstance(each, str) and len(each) <= LONGEST_PATTERN]


def _kinds_of(resource: str) -> list[ResourceKind]:
    return [kind for kind in ResourceKind if resource == "*" or re.match(f"{kind}/.", resource)]
