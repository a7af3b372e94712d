"""The list of requests, and one request's page."""

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector import formats
from tensortap_collector.console.pages import Site, View, page
from tensortap_collector.query import requests
from tensortap_collector.query.params import Parameters

_LISTED = 100


def routes(site: Site) -> list[Route]:
    return [page(site, "/requests", _list), page(site, f"/requests/{requests.ID_IN_PATH}", _show)]


async def _list(site: Site, request: Request) -> View:
    given = Parameters(request, *requests.FILTERS)
    return View(
        "requests.html",
        {
            **await requests.listing(site.store, given, _LISTED),
            "most": _LISTED,
            "services": await site.store.services(),
            "outcomes": [outcome.value for outcome in requests.Outcome],
            "filtered": any(given.text(name) for name in requests.FILTERS if name != "sort"),
        },
    )


async def _show(site: Site, request: Request) -> View:
    Parameters(request)
    found = await requests.describe(site.store, request.path_params["id"])
    facts = formats.answer_facts(found["answer"])
    return View("request.html", {"request": found, "answer_facts": facts})
