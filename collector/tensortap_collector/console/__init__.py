"""The web console of docs/reference/console.md: pages that the collector renders from the store."""

from tensortap_collector.console.contents import routes
from tensortap_collector.console.pages import Site

__all__ = ["Site", "routes"]
