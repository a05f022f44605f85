"""Putting a reconciler together around a ledger."""

from starlette.types import ASGIApp

from moorage_reconciler.api.front import Front
from moorage_reconciler.api.placement.server import PlacementApi
from moorage_reconciler.api.v1.server import V1Api
from moorage_reconciler.app.heal import add_heal
from moorage_reconciler.app.hosts import add_hosts
from moorage_reconciler.app.parts import Parts
from moorage_reconciler.services.auth import Authenticator


def build(parts: Parts, authenticator: Authenticator) -> ASGIApp:
    add_hosts(parts)
    add_heal(parts)
    return Front(PlacementApi(parts.ledger, authenticator), V1Api(parts.routes, authenticator))
