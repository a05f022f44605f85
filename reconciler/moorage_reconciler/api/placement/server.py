"""The ASGI application."""

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from moorage_reconciler.ledger.ledger import Ledger
from moorage_reconciler.services.auth import Authenticator


class PlacementApi:
    def __init__(self, ledger: Ledger, authenticator: Authenticator) -> None:
        self._ledger = ledger
        self._authenticator = authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await JSONResponse({"errors": [{"status": 404}]}, 404)(scope, receive, send)
