"""Who may call a route, besides `routing.admins`."""

from collections.abc import Mapping

from moorage_reconciler.api.v1.routing import Access
from moorage_reconciler.model.policy import Action
from moorage_reconciler.model.token import Caller
from moorage_reconciler.services.permissions import enter_project, require_some


def anyone(_caller: Caller, _path: Mapping[str, str]) -> None:
    """Any valid token."""


def tenants(action: Action) -> Access:
    """Those of the path's project whose policy has the action. The service checks the resource."""

    def check(caller: Caller, path: Mapping[str, str]) -> None:
        if "project" in path:
            enter_project(caller, path["project"])
        require_some(caller, action)

    return check
