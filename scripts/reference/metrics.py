"""The Prometheus series with their HELP, the alerts, and the agent's counters."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import Mock

import tensortap
from scripts.reference.markdown import code, sentence, table
from scripts.reference.source import ROOT, comment_on, parse, tree
from tensortap_collector.metrics import fleet, replicas

_KINDS = re.compile("(Counter|Gauge|Histogram)(MetricFamily)?")
_OF_GPU = ("gpu", "gpu_model", "host")  # The names of the gauges with these labels say it all.


class Series(NamedTuple):
    name: str
    kind: str
    labels: tuple[str, ...]
    help: str

    @property
    def row(self) -> tuple[str, ...]:
        suffix = "_total" if self.kind == "counter" else ""
        return code(self.name + suffix), self.kind, ",".join(map(code, self.labels)), self.help


def page() -> Iterator[str]:
    columns = ["series", "type", "labels", "meaning"]
    yield "# Metrics"
    yield "Collectors and relays serve Prometheus metrics at `/metrics` on their HTTP port."
    yield "## The fleet"
    yield (
        "One collector at a time reports these, so a plain `sum` is right. Past the limit on label"
        " sets, totals count under `(other)`, so keep ids out of event names."
    )
    yield table(columns, (each.row for each in _of_fleet() if each.labels != _OF_GPU))
    of_gpu = (each.name for each in _of_fleet() if each.labels == _OF_GPU)
    yield f"Each GPU has these gauges, with the labels {code(*_OF_GPU)}: {code(*of_gpu)}."
    yield "## Each collector and relay"
    yield table(columns, (each.row for each in sorted(_declared())))
    yield "## Alerts"
    yield "The rules are in [alerts.yml](../../deploy/prometheus/alerts.yml)."
    yield table(["alert", "fires when", "for"], _alerts())
    yield "## Counters"
    doc = parse(tensortap.counters.__doc__)
    yield "`tap.counters()` and `tensortap workers WORKER` show what a worker dropped or skipped."
    yield from doc.paragraphs[1:]
    yield table(["counter", "counts"], ((code(*e.names), sentence(e.text)) for e in doc.entries))


def _of_fleet() -> Iterator[Series]:
    """The families of an empty fleet."""
    status = Mock(stored={}, destinations=[], index_errors=0)
    families: Iterator[Any] = itertools.chain(
        fleet.of_series({}),
        fleet.of_issues({}, None),
        replicas.of_replicas([]),
        fleet.of_workers([], []),
        fleet.of_xids([]),
        fleet.of_status(status),
    )
    for each in families:
        yield Series(each.name, each.type, tuple(each._labelnames), each.documentation)


def _declared() -> Iterator[Series]:
    """A process's own series belong to running servers, so they are read from the source."""
    of_fleet = {each.name for each in _of_fleet()}
    for path in (ROOT / "collector").rglob("*.py"):
        if '"tensortap_' not in path.read_text(encoding="utf-8"):
            continue
        for call in ast.walk(tree(path)):
            match call:
                case ast.Call(
                    ast.Name(maker), [ast.Constant(str(name)), ast.Constant(str(text)), *rest]
                ) if (kind := _KINDS.fullmatch(maker)) and name not in of_fleet:
                    given = [*rest, *(keyword.value for keyword in call.keywords)]
                    lists = [ast.literal_eval(each) for each in given if isinstance(each, ast.List)]
                    yield Series(name, kind[1].lower(), tuple(*lists), text)


def _alerts() -> Iterator[tuple[str, str, str]]:
    rules = (ROOT / "deploy/prometheus/alerts.yml").read_text(encoding="utf-8")
    for rule in rules.split("- alert: ")[1:]:
        name, text = rule.split()[0], comment_on(rule.splitlines()[0])
        if not text:
            raise ValueError(f"the alert {name} needs a comment beside its name")
        wait = re.search(r"^ +for: (\w+)", rule, re.MULTILINE)
        yield code(name), text, wait[1] if wait else ""
