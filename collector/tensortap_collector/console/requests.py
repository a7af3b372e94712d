"""The list of requests, and one request's page."""

import math

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector import formats
from tensortap_collector.console.pages import Site, View, page
from tensortap_collector.query import requests
from tensortap_collector.query.params import Parameters
from tensortap_collector.query.request_outcomes import Outcome

_LISTED = 100
_LANES = 64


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
            "outcomes": [outcome.value for outcome in Outcome],
            "filtered": any(given.text(name) for name in requests.FILTERS if name != "sort"),
        },
    )


async def _show(site: Site, request: Request) -> View:
    Parameters(request)
    found = await requests.describe(site.store, request.path_params["id"])
    return View(
        "request.html",
        {
            "request": found,
            "answer_facts": formats.answer_facts(found["answer"]),
            "titles": {one["id"]: one["title"] for one in found["issues"]},
            "ticks": _ticks(found["duration_seconds"] or 0),
            "phase_totals": formats.phase_totals,
            "most_lanes": _LANES,
        },
    )


def _ticks(seconds: float) -> list[float]:
    """At most five round times, which leave room for the last label."""
    if not seconds:
        return []
    power = 10 ** math.floor(math.log10(seconds / 5))
    step = next(n * power for n in (1, 2, 5, 10, 20) if 5 * n * power >= seconds)
    return [n * step for n in range(5) if n * step <= 0.85 * seconds]
