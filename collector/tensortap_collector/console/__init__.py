"""The web console: pages that the collector renders from the store.

Pages load nothing from other hosts, and need a browser from mid-2024 or later. Links are relative,
so a proxy may remove a path prefix, if it redirects /PREFIX to /PREFIX/. For one that passes the
prefix on, put it in `public_url`: every route then answers with and without it, so it must not be
one of the collector's own paths.
"""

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
