"""The files of static/. A link names its file's contents, so browsers may keep it for good."""

import functools
from importlib import resources
from pathlib import PurePath

import xxhash
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.access.visit import STATIC

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def route() -> Route:
    return Route(STATIC + "{name}", _serve)


def path(name: str) -> str:
    return f"{STATIC[1:]}{name}?v={_version(name)}"


async def _serve(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in _files():
        return Response(status_code=404)
    # During an upgrade, another collector's page may ask for another version.
    current = request.query_params.get("v") == _version(name)
    headers = {"cache-control": "max-age=31536000, immutable"} if current else {}
    return Response(_files()[name], headers=headers, media_type=_TYPES[PurePath(name).suffix])


@functools.cache
def _files() -> dict[str, bytes]:
    folder = resources.files(__package__) / "static"
    return {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in _TYPES}


@functools.cache
def _version(name: str) -> str:
    return xxhash.xxh32_hexdigest(_files()[name])
