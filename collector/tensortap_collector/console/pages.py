"""What all pages share: their templates, static files, links, paging and errors."""

import difflib
import functools
import math
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import PurePath
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode

import jinja2
import xxhash
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from tensortap_collector import formats
from tensortap_collector.access import Gate
from tensortap_collector.access.http import STATIC, Visit
from tensortap_collector.access.tokens import Permission
from tensortap_collector.query.params import BadParameter, NotFound, Parameters, short_body
from tensortap_collector.settings import Settings
from tensortap_collector.store import Store, StoreError

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MAX_UNKNOWN = 10  # parameters that are checked for a slip of the finger
# Controls that would be invisible, and those that turn the text around them backwards.
_HIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def assets_route() -> Route:
    return Route(STATIC + "{name}", _serve_asset)


def _asset_path(name: str) -> str:
    return f"{STATIC[1:]}{name}?v={_version(name)}"


async def _serve_asset(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in _assets():
        return Response(status_code=404)
    # During an upgrade, another collector's page may ask for another version.
    current = request.query_params.get("v") == _version(name)
    headers = {"cache-control": "max-age=31536000, immutable"} if current else {}
    return Response(_assets()[name], headers=headers, media_type=_TYPES[PurePath(name).suffix])


@functools.cache
def _assets() -> dict[str, bytes]:
    folder = resources.files(__package__) / "static"
    return {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in _TYPES}


@functools.cache
def _version(name: str) -> str:
    return xxhash.xxh32_hexdigest(_assets()[name])


T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class NumberedPage(Generic[T]):
    """One page of a list that is held in memory."""

    items: Sequence[T]
    number: int
    pages: int
    skipped: int
    total: int


def page_of(
    items: Sequence[T], given: Parameters, *, size: int, holding: int = 0, name: str = "page"
) -> NumberedPage[T]:
    """The page that was asked for, or else the one with the item at `holding`."""
    wanted = given.text(name) or str(holding // size + 1)
    if not wanted.isdecimal() or int(wanted) < 1:
        raise BadParameter(f"{name} must be a whole number from 1")
    pages = max(math.ceil(len(items) / size), 1)
    number = min(int(wanted), pages)  # the list may have shrunk since the link was made
    skipped = (number - 1) * size
    return NumberedPage(items[skipped : skipped + size], number, pages, skipped, len(items))


@dataclass(frozen=True, slots=True)
class Site:
    """What a page's handler gets of the collector."""

    store: Store
    settings: Settings
    gate: Gate


@dataclass(frozen=True, slots=True)
class View:
    """What a handler returns: a template, and the values to render it with."""

    template: str
    values: Mapping[str, Any] = field(default_factory=dict)
    status: int = 200


Handler = Callable[[Site, Request], Awaitable[View | Response]]


def page(site: Site, path: str, handler: Handler, *, method: str = "GET") -> Route:
    """`handler` may raise `BadParameter`, `NotFound` or `StoreError`."""
    return Route(path, functools.partial(_answer, handler, site), name=path, methods=[method])


async def form_of(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await short_body(request)).decode(errors="replace")))


def go_to(request: Request, place: str) -> Response:
    """`place` starts at the console's root, and cannot lead out of it."""
    path, mark, query = place.partition("?")
    inside = "/".join(part for part in path.split("/") if part.replace("-", "").isalnum())
    section, _, request_id = path.partition("/")
    if section == "requests" and unquote(request_id).strip("."):  # Its id may be any text.
        inside = f"requests/{quote(unquote(request_id), safe='')}"
    return RedirectResponse(f"{request.state.visit.root}{inside}{mark}{query}", 303)


async def _answer(handler: Handler, site: Site, request: Request) -> Response:
    try:
        view = await handler(site, request)
    except BadParameter as error:
        view = _problem("That address is not valid", error, 400)
    except NotFound as error:
        view = _problem("Not found", error, 404)
    except StoreError as error:
        view = _problem("The store is unavailable", error, 503)
    if isinstance(view, Response):
        return view
    template = _templates().get_template(view.template)
    return HTMLResponse(template.render({**_shared(site, request), **view.values}), view.status)


def _problem(heading: str, error: Exception, status: int) -> View:
    return View("problem.html", {"heading": heading, "reason": str(error)}, status)


def _shared(site: Site, request: Request) -> dict[str, Any]:
    visit: Visit = request.state.visit
    known = getattr(request.state, "known_parameters", request.query_params)
    given = {name: value for name, value in request.query_params.items() if name in known}

    def url(*path: str, **query: object) -> str:
        tail = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return visit.root + "/".join(quote(part, safe="") for part in path) + (tail and f"?{tail}")

    @functools.cache  # the rows of a list repeat a few links
    def here(**changes: object) -> str:
        query = {**given, "cursor": None, "changed": None, **changes}
        return url(*request.scope["path"].split("/")[1:], **query)

    return {
        "visit": visit,
        "query": given,
        "misspelt": _misspelt([one for one in request.query_params if one not in known], known),
        "url": url,
        "here": here,
        "static": lambda name: visit.root + _asset_path(name),
        "endpoint": _endpoint(site.settings, site.settings.grpc, request),
        "http_endpoint": _http_endpoint(site.settings, request),
        "sending_needs_token": site.gate.guards(Permission.INGEST),
    }


def _misspelt(unknown: Sequence[str], known: Iterable[str]) -> tuple[str, str] | None:
    """An ignored parameter and the one that it resembles, lest it pass for an applied filter."""
    for name in unknown[:_MAX_UNKNOWN]:
        if near := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.75):
            return name, near[0]
    return None


def _endpoint(settings: Settings, listening: str, request: Request) -> str:
    """Where a worker would send to, as far as this process can tell."""
    if listening.startswith("unix:"):
        return listening
    host, _, port = listening.rpartition(":")
    if host in ("0.0.0.0", "[::]"):
        host = re.sub(r":\d*$", "", request.headers.get("host", "")) or "HOST"
    return f"{'https' if settings.tls_cert_file else 'http'}://{host}:{port}"


def _http_endpoint(settings: Settings, request: Request) -> str:
    """The console's own address is that of OTLP/HTTP too."""
    return settings.public_url or _endpoint(settings, settings.http, request)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared = ("number", "counted", "percent", "size", "stamp", "clock", "seconds", "period")
    templates.filters.update({name: getattr(formats, name) for name in (*shared, "gpu_reading")})
    templates.filters.update(memory_facts=formats.memory_facts, step_columns=formats.step_columns)
    templates.filters.update(rate=formats.rate, shell_argument=formats.shell_argument)
    templates.filters.update(ago=_ago, version=formats.short_version, shell_quoted=shlex.quote)
    return templates


def _ago(when: str | int | None) -> str:
    if not when:
        return formats.UNKNOWN
    # Nothing here is a user's text, and Markup.format would take a fifth of a list's rendering.
    exact, stamp = formats.moment(when).isoformat(timespec="seconds"), formats.stamp(when)
    return Markup(f'<time datetime="{exact}" title="{stamp}">{formats.age(when)}</time>')


def _visible(value: object) -> object:
    """Applied to all that a template prints."""
    if value is None:
        return formats.UNKNOWN
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], value)
    return value
