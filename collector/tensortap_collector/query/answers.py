"""What all the routes share: their prefix, their errors, and the envelope of a list."""

import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Match, Route

from tensortap_collector.query.parameters import BadParameter, cursor_for
from tensortap_collector.store import Store, StoreError
from tensortap_collector.store.page import Page

T = TypeVar("T")
Json = dict[str, Any]
Handler = Callable[[Store, Request], Awaitable[Json]]

PAGING = ("limit", "cursor")
_MAX_BODY = 16_384
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


class NotFound(LookupError):
    pass


def route(store: Store, path: str, handler: Handler, *, method: str = "GET") -> Route:
    answer = functools.partial(_answer, handler, store)
    return Route(f"/api/v1/{path}", answer, name=path, methods=[method])


def fallback(routes: Sequence[Route]) -> Route:
    """Answers for any other path or method in the API's own form. Mount it after `routes`."""

    async def refuse(request: Request) -> JSONResponse:
        near = [one for one in routes if one.matches(request.scope)[0] is Match.PARTIAL]
        if allowed := ", ".join(sorted({method for one in near for method in one.methods or ()})):
            return JSONResponse({"error": f"this route takes {allowed}"}, 405, {"Allow": allowed})
        return JSONResponse({"error": "there is no such route"}, 404)

    return Route("/api/v1/{path:path}", refuse, methods=_METHODS)


def absent() -> list[Route]:
    """Stands for the API and the console in a collector that does not serve them."""

    async def refuse(_: Request) -> JSONResponse:
        return JSONResponse({"error": "this collector lacks the query role; ask another"}, 501)

    paths = ("/api/v1/{path:path}", "/", "/issues/{id}", "/sign-in")
    return [Route(path, refuse, methods=_METHODS) for path in paths]


def listed(name: str, page: Page[T], shape: Callable[[T], Json]) -> Json:
    return {name: [shape(item) for item in page.items], "next_cursor": cursor_for(page.next)}


async def short_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY:
            raise BadParameter(f"the body must be at most {_MAX_BODY} bytes long")
    return body


async def json_body(request: Request) -> Json:
    # A page on another site cannot make a browser send this type without the collector's consent.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise BadParameter("the Content-Type must be application/json")
    body = await short_body(request)
    try:
        document = json.loads(body)
    except ValueError as error:
        raise BadParameter(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise BadParameter("the body is nested too deeply") from None
    if not isinstance(document, dict):
        raise BadParameter("the body must be a JSON object")
    return document


async def _answer(handler: Handler, store: Store, request: Request) -> JSONResponse:
    try:
        return JSONResponse(await handler(store, request))
    except BadParameter as error:
        return JSONResponse({"error": str(error)}, 400)
    except NotFound as error:
        return JSONResponse({"error": str(error)}, 404)
    except StoreError as error:
        return JSONResponse({"error": str(error)}, 503, {"Retry-After": "1"})
