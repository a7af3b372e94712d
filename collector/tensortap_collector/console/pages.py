"""What all pages share: their templates, their links, and their errors."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from tensortap_collector.access import Gate
from tensortap_collector.access.gate import Permission
from tensortap_collector.access.visit import Visit
from tensortap_collector.console import assets, formats
from tensortap_collector.query.answers import NotFound, short_body
from tensortap_collector.query.parameters import BadParameter
from tensortap_collector.settings import Settings
from tensortap_collector.store import Store, StoreError


@dataclass(frozen=True, slots=True)
class Site:
    store: Store
    settings: Settings
    gate: Gate


@dataclass(frozen=True, slots=True)
class View:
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

    def url(*path: str, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return (
            visit.root + "/".join(quote(part, safe="") for part in path) + (given and f"?{given}")
        )

    @functools.cache  # the rows of a list repeat a few links
    def here(**changes: object) -> str:
        query = {**request.query_params, "cursor": None, "changed": None, **changes}
        return url(*request.scope["path"].split("/")[1:], **query)

    return {
        "visit": visit,
        "query": request.query_params,
        "url": url,
        "here": here,
        "static": lambda name: visit.root + assets.path(name),
        "endpoint": _endpoint(site.settings, request),
        "sending_needs_token": site.gate.guards(Permission.INGEST),
    }


def _endpoint(settings: Settings, request: Request) -> str:
    """Where a worker would send to, as far as this process can tell."""
    if settings.grpc.startswith("unix:"):
        return settings.grpc
    host, _, port = settings.grpc.rpartition(":")
    if host in ("0.0.0.0", "[::]"):
        host = request.headers.get("host", "").rsplit(":", 1)[0] or "HOST"
    return f"{'https' if settings.tls_cert_file else 'http'}://{host}:{port}"


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=formats.visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(formats.FILTERS)
    return templates
