"""A project's SSH keys, and the seed that a request makes of keys and user data."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from moorage_common.first_boot import plain_user_data, public_keys
from moorage_common.typed import name_meant
from moorage_common.validation import did_you_mean
from moorage_common.wire.base import FieldProblem
from moorage_common.wire.first_boot import MOST_KEYS, Seed
from moorage_common.wire.instances import NewInstance
from moorage_common.wire.ssh_keys import NewSshKey
from moorage_reconciler.access.permissions import require
from moorage_reconciler.instances.quotas import check_project
from moorage_reconciler.ledger.draft import Draft
from moorage_reconciler.model.errors import Conflict, Invalid, NotFound
from moorage_reconciler.model.first_boot import SSH_KEYS, SSH_KEYS_BY_PROJECT, SshKey
from moorage_reconciler.model.fleet import FleetView
from moorage_reconciler.model.lookup import new_name
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller

T = TypeVar("T")
U = TypeVar("U")

MOST_KEYS_IN_A_PROJECT = 1000


def find_key(fleet: FleetView, project: str, typed: str, *, any_case: bool = True) -> SshKey:
    own = {each.name: each for each in fleet.find(SSH_KEYS_BY_PROJECT, project)}
    if (name := name_meant(typed, own, any_case=any_case)) is None:
        raise NotFound(f"there is no SSH key {typed[:255]!r}{did_you_mean(typed[:255], own)}")
    return own[name]


def add_key(draft: Draft, caller: Caller, project: str, wanted: NewSshKey) -> SshKey:
    """The same keys under the same name again change nothing."""
    check_project(project)
    try:
        lines = public_keys("\n".join(wanted.public_keys))
    except ValueError as error:
        problem = FieldProblem("publicKeys", str(error))
        raise Invalid(f"{problem.field}: {error}", fields=[problem]) from None
    key = SshKey(project, new_name(wanted.name), lines, draft.now)
    require(caller, Action.CREATE_SSH_KEY, key.name)
    if old := draft.get(SSH_KEYS, SSH_KEYS.key(key)):
        if old.public_keys != lines:
            message = f"the project has another SSH key named {key.name!r}; delete that first"
            raise Conflict(message, code="ALREADY_EXISTS")
        return old
    if len(draft.find(SSH_KEYS_BY_PROJECT, project)) >= MOST_KEYS_IN_A_PROJECT:
        raise Conflict(f"a project keeps at most {MOST_KEYS_IN_A_PROJECT} SSH keys")
    draft.put(SSH_KEYS, key)
    return key


def delete_key(draft: Draft, caller: Caller, project: str, typed: str) -> None:
    key = find_key(draft, project, typed, any_case=False)
    require(caller, Action.DELETE_SSH_KEY, key.name)
    draft.delete(SSH_KEYS, SSH_KEYS.key(key))


def seed_for(
    fleet: FleetView, project: str, wanted: NewInstance, problems: list[FieldProblem]
) -> Seed:
    """What is wrong with it is added to `problems`."""
    if not (wanted.ssh_key_names or wanted.ssh_keys or wanted.user_data):
        return Seed()

    def checked(field: str, read: Callable[[], T], otherwise: U) -> T | U:
        try:
            return read()
        except (ValueError, NotFound) as error:
            problems.append(FieldProblem(field, f"{field}: {error}"))
            return otherwise

    keys: list[str] = []
    for position, name in enumerate(wanted.ssh_key_names):
        key = checked(f"sshKeyNames[{position}]", partial(find_key, fleet, project, name), None)
        keys += key.public_keys if key else ()
    if wanted.ssh_keys:
        keys += checked("sshKeys", partial(public_keys, "\n".join(wanted.ssh_keys)), ())
    user_data = checked("userData", partial(plain_user_data, wanted.user_data), "")
    seed = Seed(tuple(dict.fromkeys(keys)), user_data)
    if len(seed.ssh_keys) > MOST_KEYS:
        problems.append(FieldProblem("sshKeys", f"a guest takes at most {MOST_KEYS} SSH keys"))
    if seed != Seed() and wanted.launcher == "external":
        problem = "an external launcher gives the guest its SSH keys and user data itself"
        problems.append(FieldProblem("launcher", problem))
    return seed
