"""Every route of the Placement API."""

from moorage_reconciler.api.placement.routing import Route

ROUTES: list[Route] = []
