"""What a request's record costs in Redis, and how long a lookup takes among many.

Two collectors, each with its own Redis, get agents' records over OTLP: one 2 million, the other a
tenth. Each record has vLLM's kind of id with 32 random hex digits, a trace id of its own, steps,
times and token counts, and 200 of one worker travel together. One in a hundred has failed.
One client then asks both in alternating turns, for requests drawn at random from all that they
hold. A time is the 95th percentile of 200, each until the whole body has arrived. Bytes are the
fall in Redis's `used_memory` when the records and their indexes are deleted. The batches that
carried them are trimmed like any spans, so they are only in the second figure.
"""

import contextlib
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx

from benchmarks.report import Result, print_table
from tensortap_proto import attributes as names
from tensortap_proto.request_records import FAILED, ROW, Quality, Shape
from tests.support.batches import batch, span
from tests.support.collector import running_collector
from tests.support.redis_server import RedisServer

REQUESTS = 2_000_000

_CONFIG = 'retention_bytes = "1GiB"'
_IN_A_BATCH, _WORKERS = 200, 200
_WARM_UP, _ROUNDS, _LIST_ROUNDS = 5, 200, 20
_LIMIT_BYTES, _LIMIT_MS, _MOST = 150, 100, 2
_SMALLER = "a tenth of the data"
_LOOKUPS = {"API": "/api/v1/requests/{}", "console": "/requests/{}"}
_LISTS = {"recent": "sort=recent", "slowest": "sort=slowest", "failed": "outcome=failed"}


@dataclass(frozen=True, slots=True)
class Filled:
    client: httpx.Client
    redis: RedisServer
    empty_bytes: int
    ids: Sequence[str]  # one of each batch


def _batch(number: int, end_ns: int) -> tuple[str, bytes]:
    """One of its requests' ids, and the batch."""
    chance = random.Random(number)
    bits = chance.getrandbits
    ids = [f"chatcmpl-{bits(128):032x}" for _ in range(_IN_A_BATCH)]
    rows = []
    for _ in ids:
        end, steps = end_ns - bits(31), 1 + bits(9)
        times = (end - steps * 20_000_000 - bits(28), end)
        sizes = (steps, steps * 40 + bits(12), 64 + bits(5))
        usage = (bits(17), bits(19), bits(12), steps, 16 * bits(6), 0)
        flags = FAILED * (chance.random() < 0.01)
        quality = Quality(Shape.VARIED, False, 0, 0, steps // 8 * (500 + bits(11)), steps // 8)
        rows.append(ROW.pack(*times, chance.randbytes(16), *sizes, *usage, 1, 2, flags, *quality))
    attributes = {
        names.REQUESTS_IDS: ids,
        names.REQUESTS_ROWS: b"".join(rows),
        names.REQUESTS_LABELS: ["stop", "llama-3.1-8b"],
    }
    summary = span(names.REQUESTS_SPAN, trace=number + 1, at=end_ns, attributes=attributes)
    return chance.choice(ids), batch(summary, worker=f"gpu-{number % _WORKERS}:4242").data


def _used(redis: RedisServer) -> int:
    return int(redis.client.info("memory")["used_memory"])


@contextlib.contextmanager
def _filled(requests: int) -> Iterator[Filled]:
    with RedisServer() as redis, running_collector(redis=redis.url, config=_CONFIG) as collector:
        empty, batches, now = _used(redis), requests // _IN_A_BATCH, time.time_ns()
        headers = {"content-type": "application/x-protobuf"}

        def send(number: int) -> str:
            request_id, data = _batch(number, now - (batches - number) * 10**7)
            collector.client.post("/v1/traces", content=data, headers=headers).raise_for_status()
            return request_id

        with ThreadPoolExecutor(3) as senders:
            ids = list(senders.map(send, range(batches)))
        yield Filled(collector.client, redis, empty, ids)


def _ask(store: Filled, path: str, mark: str, times: int = 1) -> float:
    """Returns milliseconds."""
    began = time.perf_counter()
    answer = store.client.get(path.format(random.choice(store.ids)))
    took = time.perf_counter() - began
    if answer.raise_for_status().text.count(mark) < times:
        raise RuntimeError(f"the answer to {path} lacks {mark}")
    return took * 1000


def _p95s(stores: Sequence[Filled], rounds: int, path: str, times: int = 1) -> list[float]:
    turns = [[_ask(one, path, "llama", times) for one in stores] for _ in range(_WARM_UP + rounds)]
    return [statistics.quantiles(own, n=20)[-1] for own in zip(*turns[_WARM_UP:], strict=True)]


def run() -> Iterator[Result]:
    with _filled(REQUESTS) as large, _filled(REQUESTS // 10) as small:
        for store in (large, small):  # The oldest would be the first to expire.
            store.client.get(_LOOKUPS["API"].format(store.ids[0])).raise_for_status()
        for where, path in _LOOKUPS.items():
            ours, tenth = _p95s((large, small), _ROUNDS, path)
            what = f"request lookup, {where}, p95"
            yield Result.multiple(what, "ms", ours, _SMALLER, tenth, most=_MOST, limit=_LIMIT_MS)
        for which, query in _LISTS.items():
            ours, tenth = _p95s((large, small), _LIST_ROUNDS, f"/api/v1/requests?{query}", 100)
            yield Result.multiple(f"100 {which} requests, p95", "ms", ours, _SMALLER, tenth)
        full = _used(large.redis)
        large.redis.client.delete(*large.redis.client.keys("*requests:*"))
        own = (full - _used(large.redis)) / REQUESTS
        yield Result("a request in Redis, with indexes", "B", own, limit=_LIMIT_BYTES)
        yield Result(
            "and with its batch, until trimmed", "B", (full - large.empty_bytes) / REQUESTS
        )


if __name__ == "__main__":
    print_table(run())
