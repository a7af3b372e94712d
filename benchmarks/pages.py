"""How long each page of the console takes on a busy fleet that keeps sending.

One collector process holds the fleet of tests/support/busy_fleet.py: first 500 workers and 300
issues, then 5,000 and 3,000. Its detectors run, and its one destination is dead. In each interval
every worker sends a heartbeat, a tensor window, and a request with its log. The interval is the
default 10 s for 500 workers, and 100 s for 5,000: at 10 s those need several collector processes,
and more cores than a small machine has.

A client in another process asks for all pages in turn over loopback, one at a time, for 40 rounds.
A time is wall-clock, until the whole body has arrived. Some of what pages read is kept for seconds,
which a percentile of such frequent visits hides, so each page's slowest answer is given too.
The run fails unless each page shows what was planted.

`--cpu` is for a machine that has other work. Nothing is sent meanwhile, and a figure is the CPU
time of the collector and Redis: the mean of three visits in a row, beside that of the visit before.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Any

import httpx
import psutil

from benchmarks.report import Result, print_table
from tests.support.busy_fleet import BusyFleet, busy_collector

WORKERS, ISSUES, ROUNDS = 500, 300, 40
_LIMITS_MS = {1: 200, 10: 400}  # by scale
_INTERVAL = 10  # seconds, at scale 1
_TICK = 0.1
_UNSENT = 10  # percent; with more, the pages have had less to compete with than they should

Pages = Mapping[str, tuple[str, str]]  # by name: the path, and a text that a right answer holds


def paths_of(busy: Any) -> Pages:
    planted, fleet = busy.planted, busy.fleet
    storm, nan, rank = planted["storm"], planted["nan"].workers[0], planted["stuck"].workers[0]
    slowest, failed = fleet.slow_requests[0], fleet.failed_requests[0]
    trace = busy.api(f"requests/{slowest}")["trace_ids"][0]
    return {
        "issue list": ("/", storm.title),
        "issue search": ("/?q=block", "could not"),
        "issue at 3,000 a minute": (f"/issues/{storm.id}", storm.title),
        "issue on 29% of the workers": (f"/issues/{planted['widespread'].id}", "feature store"),
        "issue of a stuck replica": (f"/issues/{planted['stuck'].id}", rank.replica),
        "fleet": ("/fleet", rank.replica),
        "fleet search": (f"/fleet?q={fleet.hot.host}", fleet.hot.id),
        "worker": (f"/fleet?service={nan.service}&worker={nan.id}", nan.gpu),
        "recent requests": ("/requests", "req-"),
        "slowest requests": ("/requests?sort=slowest", slowest),
        "failed requests": ("/requests?outcome=failed", failed),
        "request": (f"/requests/{failed}", planted["failed_requests"].title),
        "trace": (f"/traces/{trace}", "decode"),
        "tensors": ("/tensors", "transformer.h.3"),
        "tensors of a worker": (f"/tensors?service={nan.service}&worker={nan.id}", "mlp.c_fc"),
        "comparison of versions": ("/compare?service=llm&model=gpt2", "gpt2"),
        "top box, a worker's id": (f"/find?id={fleet.sound.id}", fleet.sound.id),
    }


def ask(url: str, pages: Pages, rounds: int) -> dict[str, list[float]]:
    """Milliseconds, by page."""
    times: dict[str, list[float]] = {name: [] for name in pages}
    with httpx.Client(base_url=url, trust_env=False, timeout=120, follow_redirects=True) as client:
        for _ in range(rounds):
            for name, (path, mark) in pages.items():
                began = time.perf_counter()
                answer = client.get(path)
                times[name].append((time.perf_counter() - began) * 1000)
                if answer.status_code != 200 or mark not in answer.text:
                    raise RuntimeError(f"{path} answers {answer.status_code}, and lacks {mark}")
    return times


def send_until(done: Future[Any], fleet: BusyFleet, interval: float) -> float:
    """Returns the share of the workers' due turns that they took."""
    rate, began, turns = len(fleet.workers) / interval, time.monotonic(), 0
    while wait([done], _TICK).not_done:
        due = min(int((time.monotonic() - began) * rate) - turns, int(rate))
        fleet.work(due)
        turns += due
    return turns / ((time.monotonic() - began) * rate)


def measure(scale: int, rounds: int) -> Iterator[Result]:
    size, interval = WORKERS * scale, _INTERVAL * scale
    with (
        contextlib.redirect_stdout(sys.stderr),  # the collector's log
        # So that the fleet's work does not keep the client from the GIL.
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
        busy_collector(size=size, issues=ISSUES * scale, heartbeat_seconds=interval) as busy,
    ):
        asked = client.submit(ask, busy.url, paths_of(busy), rounds)
        sent = send_until(asked, busy.fleet, interval)
        times = asked.result()
    note = f"The load average was {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores."
    unsent = round(100 * (1 - sent))
    yield Result(f"{size:,} workers: due, and not sent", "%", unsent, limit=_UNSENT, note=note)
    for name, own in times.items():
        p95 = statistics.quantiles(own, n=20, method="inclusive")[-1]
        what = f"{size:,} workers: {name}, p95"
        yield Result(what, "ms", p95, "its slowest", max(own), limit=_LIMITS_MS[scale], note=note)


def measure_cpu(scale: int) -> Iterator[Result]:
    size = WORKERS * scale
    with (
        contextlib.redirect_stdout(sys.stderr),
        busy_collector(size=size, issues=ISSUES * scale, ticking=False) as busy,
    ):
        processes = psutil.Process(busy.process.pid), psutil.Process(busy.redis.pid)

        def spent(path: str, visits: int) -> float:
            before = sum(sum(one.cpu_times()[:2]) for one in processes)
            for _ in range(visits):
                busy.client.get(path, follow_redirects=True).raise_for_status()
            return (sum(sum(one.cpu_times()[:2]) for one in processes) - before) * 1000 / visits

        costs = {
            name: (spent(path, 1), spent(path, 3)) for name, (path, _) in paths_of(busy).items()
        }
    for name, (first, again) in costs.items():
        yield Result(f"{size:,} workers: {name}, CPU", "ms", again, "the first visit", first)


def run(*, rounds: int = ROUNDS, scale: int | None = None, cpu: bool = False) -> Iterator[Result]:
    for one in [scale] if scale else _LIMITS_MS:
        yield from measure_cpu(one) if cpu else measure(one, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--scale", type=int, choices=list(_LIMITS_MS), help="only this one")
    parser.add_argument("--cpu", action="store_true", help="CPU time, with nothing sent")
    print_table(run(**vars(parser.parse_args())))
