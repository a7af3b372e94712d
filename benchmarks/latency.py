"""How long an error in a worker takes to show as an issue.

A worker with the default settings sends over gRPC to a collector with its own Redis, on loopback.
It records about 1,000 spans a second, and at random moments, about five times a second, it captures
an exception of a new type. A figure is the wall-clock time from just before that call until the
API's issue list, which is read every 5 ms, has the issue. The run fails unless all 100 show.
"""

import itertools
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx

import tensortap as tap
from benchmarks.report import Result, print_table
from tests.support.collector import running_collector

_ERRORS = 100
_LONGEST_PAUSE, _POLL, _PATIENCE = 0.4, 0.005, 30.0
_STEP, _SPANS_IN_A_STEP = 0.01, 10


def _serve(stopped: threading.Event) -> None:
    while not stopped.wait(_STEP):
        with tap.event("session", "step"):
            for _ in range(_SPANS_IN_A_STEP - 1):
                with tap.event("node", "layer"):
                    pass


def _until_shown(client: httpx.Client, error_type: type[Exception]) -> float:
    """Returns milliseconds."""
    began = time.perf_counter()
    try:
        raise error_type("no free block")
    except error_type as error:
        tap.capture_exception(error)
    while time.perf_counter() - began < _PATIENCE:
        newest = client.get("/api/v1/issues?limit=1").raise_for_status().json()["issues"]
        if newest and error_type.__name__ in newest[0]["title"]:
            return (time.perf_counter() - began) * 1000
        time.sleep(_POLL)
    raise RuntimeError(f"{error_type.__name__} did not show within {_PATIENCE:.0f} s")


def run() -> Iterator[Result]:
    spellings = itertools.islice(itertools.product("klmnpqrstv", repeat=3), _ERRORS)
    error_types = [type(f"Block{''.join(each)}Error", (Exception,), {}) for each in spellings]
    stopped = threading.Event()
    times = []
    with running_collector() as collector, ThreadPoolExecutor(1) as thread:
        tap.init(service="benchmark", endpoint=collector.grpc)
        serving = thread.submit(_serve, stopped)
        try:
            for error_type in error_types:
                time.sleep(random.uniform(0, _LONGEST_PAUSE))
                times.append(_until_shown(collector.client, error_type))
        finally:
            stopped.set()
            serving.result()
            tap.shutdown()
    what = "an error in a worker until its issue shows"
    yield Result(f"{what}, p95", "ms", statistics.quantiles(times, n=20)[-1], limit=1000)
    yield Result(f"{what}, the slowest of {_ERRORS}", "ms", max(times))


if __name__ == "__main__":
    print_table(run())
