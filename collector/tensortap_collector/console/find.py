"""The box in the top bar: it goes to the one match of an id, or lists several."""

from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from tensortap_collector.console.pages import Site, View, page
from tensortap_collector.query import find
from tensortap_collector.query.params import BadParameter, Json, NotFound, Parameters


def routes(site: Site) -> list[Route]:
    return [page(site, "/find", _find)]


async def _find(site: Site, request: Request) -> View | Response:
    pasted = Parameters(request, "id").text("id") or ""
    try:
        found = await find.answer(site.store, pasted)
    except (BadParameter, NotFound) as error:
        values = {"id": (find.spellings(pasted) or [""])[-1], "rows": [], "reason": str(error)}
        return View("find.html", values, 404 if isinstance(error, NotFound) else 400)
    rows = [(one, request.state.visit.root + _place(one)) for one in found["matches"]]
    if len(rows) == 1:
        return RedirectResponse(rows[0][1], 303)
    return View("find.html", {**found, "rows": rows})


def _place(match: Json) -> str:
    kind, name = match["kind"], match["id"]
    if kind in ("request", "trace", "issue"):
        return f"{kind}s/{quote(name, safe='')}"
    if kind in ("worker", "replica"):
        return f"fleet?{urlencode({'service': match['service'], kind: name})}"
    return f"fleet?{urlencode({'q': name})}"
