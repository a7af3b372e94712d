"""Trades a token for a session."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.access import tokens
from tensortap_collector.access.http import SIGN_IN, SIGN_OUT, peer_of
from tensortap_collector.access.tokens import Denial, Permission
from tensortap_collector.console.pages import Site, View, form_of, go_to, page


def routes(site: Site) -> list[Route]:
    return [
        page(site, SIGN_IN, _ask),
        page(site, SIGN_IN, _sign_in, method="POST"),
        page(site, SIGN_OUT, _sign_out, method="POST"),
    ]


async def _ask(site: Site, request: Request) -> View | Response:
    if not site.gate.guards(Permission.READ):
        return go_to(request, request.query_params.get("next", ""))
    return View("sign_in.html", {"refusal": None})


async def _sign_in(site: Site, request: Request) -> View | Response:
    form = await form_of(request)
    try:
        session = await site.gate.sign_in(form.get("token", "").lstrip("\ufeff"))
    except Denial as denial:
        site.gate.record(denial, transport="http", peer=peer_of(request.scope))
        return View("sign_in.html", {"refusal": str(denial)}, denial.http_status)
    await _end_session(site, request)  # The browser is about to forget it.
    response = go_to(request, request.query_params.get("next", ""))
    return _with_session(response, request, session, tokens.SESSION_SECONDS)


async def _sign_out(site: Site, request: Request) -> Response:
    await _end_session(site, request)
    return _with_session(go_to(request, SIGN_IN), request, "", 0)


async def _end_session(site: Site, request: Request) -> None:
    await site.gate.sign_out(request.cookies.get(tokens.SESSION_COOKIE, ""))


def _with_session(response: Response, request: Request, session: str, seconds: int) -> Response:
    # The origin is the browser's view, so it also tells of TLS that ends at a proxy.
    secure = request.headers.get("origin", request.scope["scheme"]).startswith("https")
    response.set_cookie(
        tokens.SESSION_COOKIE,
        session,
        max_age=seconds,
        path=None,  # The browser then takes this page's folder, whatever the prefix.
        secure=secure,
        httponly=True,
        samesite="lax",  # or an alert's link would ask for the token each time
    )
    return response
