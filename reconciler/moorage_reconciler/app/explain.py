"""Wiring for explain and capacity."""

from moorage_reconciler.api.v1.explain import ExplainRoutes, query_from
from moorage_reconciler.app.parts import Parts
from moorage_reconciler.services.explain import Explainer


def add_explain(parts: Parts) -> None:
    explainer = Explainer(query_from, parts.evidence, parts.ledger.clock)
    parts.routes.append(ExplainRoutes(parts.ledger, explainer))
