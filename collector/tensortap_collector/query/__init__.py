"""The JSON API of docs/reference/api.md."""

from tensortap_collector.query.answers import absent
from tensortap_collector.query.api import routes

__all__ = ["absent", "routes"]
