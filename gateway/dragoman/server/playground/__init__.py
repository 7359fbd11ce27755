"""`/playground`: serves this package's static files, a web page for trying requests."""

from importlib.resources import files
from pathlib import PurePath

from dragoman.contract.errors import NotFound
from dragoman.server.request_context import RequestContext
from dragoman.server.state import AppState

_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}
_FILES = {
    file.name: (file.read_bytes(), content_type)
    for file in files(__name__).iterdir()
    if (content_type := _CONTENT_TYPES.get(PurePath(file.name).suffix))
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # With no Trusted Types policy allowed, the browser rejects any string passed as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def serve_playground(state: AppState, context: RequestContext) -> None:
    """Serve the playground and its files. The page prompts for an API key if one is required."""
    name = context.scope["path_params"].get("name", "index.html")
    if not name:
        # A trailing slash breaks the page's URLs, which are relative to support proxy prefixes.
        context.add_headers({"location": "../playground"})
        return await context.send_response(b"", "text/plain", 308)
    if name not in _FILES:
        raise NotFound(f"the playground has no file {name[:100]!r}")
    context.add_headers(_HEADERS)
    return await context.send_response(*_FILES[name])
