"""Serving the page's files. They hold no fleet data, so they need no token."""

import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable

from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

PAGE_PATH = "/ui"

_MEDIA_TYPES = {
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class _File:
    def __init__(self, content: bytes, media_type: str) -> None:
        self._tag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
        self._content = content
        self._media_type = media_type

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = _HEADERS | {"ETag": self._tag}
        response: Response
        if scope["method"] not in ("GET", "HEAD"):
            response = PlainTextResponse(
                "The page's files are read-only.\n", 405, {"Allow": "GET, HEAD"}
            )
        elif (b"if-none-match", self._tag.encode()) in scope["headers"]:
            response = Response(None, 304, headers)
        else:
            response = Response(self._content, 200, headers, self._media_type)
        await response(scope, receive, send)


@functools.cache
def page_files() -> dict[str, ASGIApp]:
    """By exact path, so that no request ever names a file on disk."""
    static = resources.files(__package__) / "static"
    files = dict(_files_in(static, PAGE_PATH))
    # Its links are relative, so that a proxy may put any prefix before them.
    index = (static / "index.html").read_bytes()
    files[PAGE_PATH] = _File(index, "text/html")
    files[f"{PAGE_PATH}/"] = _File(index.replace(b'"ui/', b'"'), "text/html")
    return files


def _files_in(directory: Traversable, path: str) -> Iterator[tuple[str, ASGIApp]]:
    for file in directory.iterdir():
        if file.is_dir():
            yield from _files_in(file, f"{path}/{file.name}")
        elif media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            yield f"{path}/{file.name}", _File(file.read_bytes(), media_type)
