"""The routes of the chat page, whose files are in the folder `page`."""

from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

# Not from `mimetypes`: some systems' tables call a script text/plain, and a browser then refuses to run it.
CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}

# The page never parses a model's text as HTML. If a mistake made it try, this has the browser refuse.
CONTENT_SECURITY_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",  # the icon
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]

HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
    "X-DNS-Prefetch-Control": "off",  # looking up the host of a link that a model wrote is an outside request too
}


def page_routes() -> list[BaseRoute]:
    """The page at `/`, and each file that it loads at `/page/<name>`."""
    routes: list[BaseRoute] = []
    for file in (files("einloom._server") / "page").iterdir():
        content_type = CONTENT_TYPES.get(PurePath(file.name).suffix)
        if content_type is not None:
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            routes.append(_file_route(path, file.read_bytes(), content_type))
    return routes


def _file_route(path: str, content: bytes, content_type: str) -> Route:
    async def send_file(request: Request) -> Response:
        return Response(content, media_type=content_type, headers=HEADERS)

    return Route(path, send_file, methods=["GET"])
