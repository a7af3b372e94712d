"""The list of issues."""

import functools

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.console.pages import Site, View, go_to, page
from tensortap_collector.console.trend import TrendChart
from tensortap_collector.query import issues
from tensortap_collector.query.params import Parameters, cursor_for
from tensortap_collector.store.issue_cursors import UnknownCursor
from tensortap_collector.store.issue_list import Order
from tensortap_collector.store.issue_parts import RATE_MINUTES, IssueStatus
from tensortap_collector.store.issue_workers import UNRESOLVED

_PAGE = 50
_PERIODS = {"1h": "In the last hour", "24h": "In the last 24 hours", "30d": "In the last 30 days"}


def routes(site: Site) -> list[Route]:
    return [
        page(site, "/", _list),
        page(site, "/issues", _to_list),
    ]


async def _list(site: Site, request: Request) -> View:
    store = site.store.issues
    given = Parameters(request, *issues.FILTERS, "sort", "trend", "cursor", "changed")
    chosen = given.choices("status", ["all", *IssueStatus])
    # Why a request failed does not depend on what has been done about it since.
    everything = "all" in chosen or (not chosen and given.text("request_id"))
    wanted = issues.filter_of(given, frozenset() if everything else chosen or UNRESOLVED)
    period, order = issues.period_of(given), issues.order_of(given, Order.WORST)
    read = functools.partial(store.page, wanted, limit=_PAGE, period=period, order=order)
    try:
        found, restarted = await read(after=given.cursor()), False
    except UnknownCursor:
        found, restarted = await read(after=None), True
    changed = given.text("changed") or ""
    just_changed = await store.get(changed) if changed.isalnum() else None
    return View(
        "issues.html",
        {
            "rows": [
                (issues.row_shape(one, found, order), TrendChart(one.trend)) for one in found.items
            ],
            "found": found,
            "highest": max((max(one.trend.counts) for one in found.items), default=0),
            "restarted": restarted,
            "order": order,
            "rate_minutes": RATE_MINUTES,
            "period_name": _PERIODS[period],
            "services": await site.store.services(),
            "next_cursor": cursor_for(found.next),
            "tab": "all" if everything else ",".join(sorted(chosen)),
            "period": period,
            "kinds": issues.KINDS,
            "filtered": any(given.text(name) for name in issues.FILTERS if name != "status"),
            "changed": just_changed and issues.issue_shape(just_changed),
            "evicted": (await store.overflow())[0],
            "has_data": bool(found.total) or await _has_data(site),
        },
    )


async def _has_data(site: Site) -> bool:
    return any((await site.store.status()).stored.values())


async def _to_list(site: Site, request: Request) -> Response:
    return go_to(request, f"?{request.query_params}")
