"""The list of issues, and an issue's page."""

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.console.pages import Site, View, page


def routes(site: Site) -> list[Route]:
    return [page(site, "/", _list)]


async def _list(site: Site, request: Request) -> View:
    return View("issues.html")
