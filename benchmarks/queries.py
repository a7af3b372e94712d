"""How long the API and the console take to answer from a large store, and from a tenth of it.

Two collectors, each with its own Redis, are filled over OTLP: one with 5 million spans and 10,000
issues, the other with 500,000 and 1,000. One client then asks them in alternating turns over
loopback, one request at a time, for issues and traces drawn at random from all that they hold.
A figure is the 95th percentile of 200 wall-clock times, each until the whole body has arrived.
Nothing is sent meanwhile. A collector has built its index of the issues before the first turn.
The run fails unless the stores hold everything, and each answer has what was asked for.
"""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import httpx

from benchmarks.report import Result, print_table
from benchmarks.stored import TRACE_SPANS, Contents, fill
from tests.support.collector import running_collector

SPANS, ISSUES = 5_000_000, 10_000

_CONFIG = 'retention_bytes = "2GiB"'  # issues get a quarter of it, and none may be evicted
_WARM_UP, _ROUNDS = 5, 200
_LIMIT_MS, _MOST = 100, 2
_SMALLER = "a tenth of the data"


@dataclass(frozen=True, slots=True)
class Query:
    what: str
    path: str
    mark: str  # a right answer holds this text
    times: int = 1  # at least so often
    after_change: bool = False


QUERIES = (
    Query("issue list, API", "/api/v1/issues", '"title"', 100),
    Query("issue list, console", "/", 'class="row-link"', 50),
    Query("issue page, API", "/api/v1/issues/{issue}", "prefill done"),
    Query("issue page, console", "/issues/{issue}", "prefill done"),
    Query("trace lookup, API", "/api/v1/traces/{trace}", '"spanId"', TRACE_SPANS),
    Query("trace lookup, console", "/traces/{trace}", "h.31"),
    Query("issue search, console", "/?q=block+table", 'class="row-link"', 50),
    Query("issue search with no match, console", "/?q=nccl", "No issue matches"),
    Query("empty status tab, console", "/?status=regressed", "No regressed issues"),
    Query("no match after a status is set", "/?q=nccl", "No issue matches", after_change=True),
)


def ask(client: httpx.Client, contents: Contents, query: Query) -> float:
    """Returns milliseconds."""
    path = query.path.format(
        issue=random.choice(contents.issues), trace=random.choice(contents.traces)
    )
    if query.after_change:
        status = f"/api/v1/issues/{random.choice(contents.issues)}/status"
        client.post(status, json={"status": "open"}).raise_for_status()
    began = time.perf_counter()
    answer = client.get(path)
    took = time.perf_counter() - began
    if answer.raise_for_status().text.count(query.mark) < query.times:
        raise RuntimeError(f"the answer to {path} lacks {query.mark}")
    return took * 1000


def _p95(times: Sequence[float]) -> float:
    return statistics.quantiles(times[_WARM_UP:], n=20)[-1]


def run() -> Iterator[Result]:
    with running_collector(config=_CONFIG) as large, running_collector(config=_CONFIG) as small:
        stores = (
            (large.client, fill(large.client, spans=SPANS, issues=ISSUES)),
            (small.client, fill(small.client, spans=SPANS // 10, issues=ISSUES // 10)),
        )
        for query in QUERIES:
            turns = [[ask(*store, query) for store in stores] for _ in range(_WARM_UP + _ROUNDS)]
            ours, tenth = map(_p95, zip(*turns, strict=True))
            yield Result.multiple(
                f"{query.what}, p95",
                "ms",
                ours,
                _SMALLER,
                tenth,
                most=_MOST,
                limit=_LIMIT_MS,
            )


if __name__ == "__main__":
    print_table(run())
