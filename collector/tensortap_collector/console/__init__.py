"""The web console: pages that the collector renders from the store."""

from starlette.routing import Route

from tensortap_collector.console import (
    compare,
    find,
    fleet,
    issue,
    issues,
    pages,
    requests,
    sign_in,
    tensors,
    traces,
)
from tensortap_collector.console.pages import Site
from tensortap_collector.query.fleet import WorkerList

__all__ = ["Site", "routes"]


def routes(site: Site) -> list[Route]:
    workers = WorkerList(site.store)
    return [
        *issues.routes(site),
        *issue.routes(site),
        *requests.routes(site),
        *find.routes(site),
        *tensors.routes(site, workers),
        *fleet.routes(site, workers),
        *compare.routes(site),
        *traces.routes(site),
        *sign_in.routes(site),
        pages.assets_route(),
    ]
