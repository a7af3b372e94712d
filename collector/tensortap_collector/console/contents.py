"""Every route of the console."""

from starlette.routing import Route

from tensortap_collector.console import assets, issues, sign_in
from tensortap_collector.console.pages import Site


def routes(site: Site) -> list[Route]:
    return [
        *issues.routes(site),
        *sign_in.routes(site),
        assets.route(),
    ]
