"""Sending each request to the API that it is for."""

from starlette.types import ASGIApp, Receive, Scope, Send

from moorage_reconciler.api.v1.server import PREFIX


class Front:
    def __init__(self, placement: ASGIApp, v1: ASGIApp) -> None:
        self._placement = placement
        self._v1 = v1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path: str = scope["path"]
        ours = path == PREFIX or path.startswith(f"{PREFIX}/")
        await (self._v1 if ours else self._placement)(scope, receive, send)
