"""The routes, with the parameters that they accept and their handlers' docstrings."""

import asyncio
import functools
import itertools
import json
import re
from collections.abc import Iterator
from unittest.mock import Mock

from starlette.requests import Request
from starlette.routing import Route

from scripts.reference.markdown import code, sentence, table
from scripts.reference.source import ROOT, parse
from tensortap_collector import query
from tensortap_collector.export import webhook
from tensortap_collector.query import params
from tensortap_proto.gpu_readings import THROTTLE_REASONS
from tensortap_proto.request_records import Shape


def page() -> Iterator[str]:
    yield "# JSON API"
    yield "A collector serves these routes on its HTTP port."
    yield from parse(params.__doc__).paragraphs[1:]
    for handler, run in itertools.groupby(routes(), key=_handler):
        alike = list(run)
        route, doc = alike[0], parse(handler.__doc__)
        (method,) = (route.methods or set()) - {"HEAD"}
        if not doc.paragraphs:
            raise ValueError(f"the handler of {route.path} needs a docstring")
        yield f"## {method} {', '.join(re.sub(r':[a-z_]+', '', each.path) for each in alike)}"
        taken = _parameters(route)
        yield " ".join(doc.paragraphs) + (f" Takes {code(*taken)}." if taken else "")
        yield table(["field", "holds"], ((code(*e.names), sentence(e.text)) for e in doc.entries))
    yield "## Values"
    yield f"An answer's `shape` is one of {code(*(each.name.lower() for each in Shape if each))}."
    yield f"A GPU's `throttle_reasons` are among {code(*THROTTLE_REASONS)}."
    yield f"An engine's `checks` include {code(*_engine_checks())}."
    yield "## Webhooks"
    yield parse(webhook.__doc__).paragraphs[1]


def _engine_checks() -> list[str]:
    sources = (each.read_text("utf-8") for each in (ROOT / "agent/tensortap/engines").rglob("*.py"))
    return sorted(set(re.findall(r'Feature\([^,()]+, "(\w+)"', "".join(sources))))


def routes() -> list[Route]:
    *known, _fallback = query.routes(Mock())
    return known


def _handler(route: Route) -> object:
    assert isinstance(route.endpoint, functools.partial)
    handler = route.endpoint.args[0]
    return handler.func if isinstance(handler, functools.partial) else handler


def _parameters(route: Route) -> list[str]:
    """A route names them when it refuses an unknown one, before it touches the store."""
    request = Request({"type": "http", "query_string": b"-=1", "headers": []})
    refusal = json.loads(asyncio.run(route.endpoint(request)).body)["error"]
    _, listed = refusal.split("this route takes ")
    return [] if listed == "none" else str(listed).split(", ")
