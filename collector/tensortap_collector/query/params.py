"""What all routes share: their prefix, query parameters, errors and the envelope of a list.

With tokens, send `Authorization: Bearer TOKEN`: the read token for GET, and the admin token for the
rest. A body needs `Content-Type: application/json`.

`limit` is from 1 to 1000, and 100 by default. For the next page, pass an answer's `next_cursor` as
`cursor`, until it is null. A page can be empty and still have one. `since` and `until` take an
RFC 3339 time or an age such as `15m`. Commas separate several values of a filter.

What is unknown is null. Numbers that are not finite are `"NaN"`, `"Infinity"` and `"-Infinity"`.
A failure has an `error`, and status 400 (a bad or unknown parameter), 401 or 403 (the token), 404,
405, 501 (the collector lacks the `query` role) or 503 (Redis is away; try again).
"""

import base64
import functools
import json
import re
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Match, Route

from tensortap_collector.analyze.values import MAX_SEVERITY, SEVERITIES
from tensortap_collector.store import Store, StoreError
from tensortap_collector.store.shard import Page

_DEFAULT_LIMIT = 100
_MAX_LIMIT = 1000
_MAX_TEXT = 1000
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class BadParameter(ValueError):
    """A mistake in a request, which is answered with status 400."""

    pass


class Parameters:
    """Reads and checks a request's query parameters. An empty value is the same as none."""

    def __init__(self, request: Request, *known: str) -> None:
        self._values = request.query_params
        unknown = sorted(set(self._values) - set(known))
        if hasattr(request.state, "visit"):  # Chat and mail programs add to a page's links.
            request.state.known_parameters = known
        elif unknown:  # A misspelt filter would pass for one that matches everything.
            raise BadParameter(
                f"unknown parameter {unknown[0]!r}; this route takes {', '.join(known) or 'none'}"
            )
        # Only the last value would count.
        if repeated := [name for name in known if len(self._values.getlist(name)) > 1]:
            raise BadParameter(f"{repeated[0]} must be given only once")

    def text(self, name: str) -> str | None:
        value = self._values.get(name)
        if value and len(value) > _MAX_TEXT:
            raise BadParameter(f"{name} must be at most {_MAX_TEXT} characters long")
        return value or None

    def choices(self, name: str, allowed: Sequence[str]) -> frozenset[str]:
        """Of a list with commas between its values."""
        chosen = frozenset((self.text(name) or "").lower().replace(",", " ").split())
        if not chosen <= set(allowed):
            raise BadParameter(f"{name} must be one or more of {', '.join(allowed)}")
        return chosen

    def limit(self) -> int:
        value = self.text("limit") or str(_DEFAULT_LIMIT)
        if not (value.isdecimal() and 1 <= int(value) <= _MAX_LIMIT):
            raise BadParameter(f"limit must be a whole number from 1 to {_MAX_LIMIT}")
        return int(value)

    def cursor(self) -> bytes | None:
        if not (value := self._values.get("cursor")):
            return None
        try:
            position = base64.urlsafe_b64decode(value + "==")[:-4]
        except ValueError:
            position = None
        if cursor_for(position) != value:
            raise BadParameter("cursor must be the next_cursor of an earlier answer")
        return position

    def severity(self) -> int:
        if not (value := self.text("severity")):
            return 0
        number = int(value) if value.isdecimal() else SEVERITIES.get(value.lower(), 0)
        if not 1 <= number <= MAX_SEVERITY:
            raise BadParameter(
                "severity must be verbose, debug, info, warning, error, fatal,"
                f" or a number from 1 to {MAX_SEVERITY}"
            )
        return number

    def since(self, name: str = "since") -> int:
        """In Unix microseconds."""
        if not (value := self.text(name)):
            return 0
        if age := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd])", value):
            seconds = time.time() - float(age[1]) * _SECONDS[age[2]]
        else:
            try:
                # In a URL, an offset's + reads as a space unless it was escaped.
                moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? ", r"\1+", value))
            except ValueError:
                raise BadParameter(
                    f"{name} must be an age such as 15m, or a time such as 2026-03-01T10:00:00Z"
                ) from None
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return max(0, round(seconds * 1e6))

    def trace(self) -> bytes | None:
        value = self.text("trace")
        return trace_id(value) if value else None


def trace_id(value: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{32}", value):
        raise BadParameter("a trace id must be 32 hex digits")
    return bytes.fromhex(value)


def cursor_for(position: bytes | None) -> str | None:
    """With a checksum, so that a cursor which was cut short is refused instead of misread."""
    if position is None:
        return None
    checked = position + zlib.crc32(position).to_bytes(4)
    return base64.urlsafe_b64encode(checked).decode().rstrip("=")


T = TypeVar("T")
Json = dict[str, Any]
Handler = Callable[[Store, Request], Awaitable[Json]]

PAGING = ("limit", "cursor")
_MAX_BODY = 16_384
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


class NotFound(LookupError):
    """Is answered with status 404. `details` become fields of the answer."""

    def __init__(self, message: str, **details: str) -> None:
        super().__init__(message)
        self.details = details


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

    paths = (
        "/api/v1/{path:path}",
        "/",
        "/issues/{id}",
        "/requests",
        "/requests/{id:path}",
        "/sign-in",
    )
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
        return JSONResponse({"error": str(error), **error.details}, 404)
    except StoreError as error:
        return JSONResponse({"error": str(error)}, 503, {"Retry-After": "1"})
