"""CPU per record of a collector with its Redis, beside two peers, and Redis's bytes per span.

The peers are Rotel and the OpenTelemetry Collector, with its batch processor and without its own
metrics. `make bench` builds the latter if Go is installed; without it, its rows are left out.

All get the same uncompressed requests from 8 gRPC senders, in rotating turns, and export over
gRPC. The peers use gzip by default, and the collector does not. So the first workload has each at
its defaults, and in the others all use gzip; the destinations check it. A turn ends when every
record has reached the destination. CPU is user and system time from the end of a first, uncounted
turn to the end of the last, idle time included.

The peers only forward. The collector also redacts, indexes, counts, and stores in its own Redis,
which syncs its log before each acknowledgement. Retention is 2 seconds, so that trimming is paid
for too. Small batches that come together share a call to Redis, so they are measured from one
sender as well.

Bytes are the growth of Redis's `used_memory`, in a collector that trims nothing.
"""

import contextlib
import gzip
import random
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import psutil
import redis

from benchmarks import traffic
from benchmarks.report import Result, print_table
from tensortap_collector.otlp.batch import SERVICES, Signal, records_by_scope
from tests.peers.servers import PEERS, OtelCollector
from tests.support.collector import running_collector, wait_for
from tests.support.rotel import running_rotel

SENDERS, TURNS = 8, 12
OTEL_COLLECTOR = "OpenTelemetry Collector"


@dataclass(frozen=True, slots=True)
class Workload:
    what: str
    signal: Signal
    build: Callable[[int, random.Random], bytes]
    records: int  # in a request
    requests: int  # in a turn
    most: float | None = None  # times Rotel's cost
    uses_gzip: bool = True  # the collector
    senders: int = SENDERS


_FAILING = partial(traffic.spans, failed=0.01)
WORKLOADS = (
    Workload("span, 512 a batch, defaults", Signal.TRACES, traffic.spans, 512, 200, 2, False),
    Workload("span, 512 a batch, all with gzip", Signal.TRACES, traffic.spans, 512, 200, 2),
    Workload("span, 512 a batch, 1% failed", Signal.TRACES, _FAILING, 512, 60),
    Workload("span, 10 a batch", Signal.TRACES, traffic.spans, 10, 500, 5),
    Workload("span, 10 a batch, one sender", Signal.TRACES, traffic.spans, 10, 200, senders=1),
    Workload("error log, 512 a batch", Signal.LOGS, traffic.error_logs, 512, 12, 10),
)


class Destination:
    """Counts the records that are exported to it, and refuses those in another encoding."""

    def __init__(self, signal: Signal, *, uses_gzip: bool = True) -> None:
        self._signal = signal
        self._decompress: Callable[[bytes], bytes] = gzip.decompress if uses_gzip else bytes
        self._counts: list[int] = []
        method: grpc.RpcMethodHandler[bytes, bytes]
        method = grpc.unary_unary_rpc_method_handler(self._export)
        self.server = grpc.server(
            ThreadPoolExecutor(2),
            [grpc.method_handlers_generic_handler(SERVICES[signal].name, {"Export": method})],
            options=[("grpc.per_message_decompression", 0)],
        )
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def wait_for(self, records: int) -> None:
        wait_for(lambda: sum(self._counts) >= records, timeout=60)
        if sum(self._counts) != records:
            raise RuntimeError(f"{sum(self._counts)} records were exported, of {records}")

    def _export(self, payload: bytes, _context: object) -> bytes:
        request = self._signal.request_type.FromString(self._decompress(payload))
        self._counts.append(sum(map(len, records_by_scope(self._signal, request))))
        return b""


def send(address: str, signal: Signal, requests: Sequence[bytes], senders: int = SENDERS) -> None:
    with grpc.insecure_channel(address) as channel, ThreadPoolExecutor(senders) as pool:
        export: Any = channel.unary_unary(f"/{SERVICES[signal].name}/Export")
        list(pool.map(partial(export, timeout=60), requests))


def cpu_seconds(processes: Sequence[Any]) -> float:
    return float(sum(sum(process.cpu_times()[:4]) for process in processes))


@dataclass(frozen=True, slots=True)
class Side:
    address: str
    destination: Destination
    pid: int


def _has_otel_collector() -> bool:
    return bool((PEERS / "bin/otelcol").exists())


def _start_peers(stack: contextlib.ExitStack, signal: Signal) -> dict[str, Side]:
    destination = _start_destination(stack, signal)
    rotel = stack.enter_context(
        running_rotel(destination.address, "--otlp-exporter-compression", "gzip")
    )
    peers = {"Rotel": Side(rotel.grpc, destination, rotel.process.pid)}
    if _has_otel_collector():
        destination = _start_destination(stack, signal)
        exporters = {"otlp_grpc": {"endpoint": destination.address, "tls": {"insecure": True}}}
        otel = stack.enter_context(OtelCollector(exporters, batch={"timeout": "200ms"}))
        peers[OTEL_COLLECTOR] = Side(otel.grpc, destination, otel.process.pid)
    return peers


def _start_destination(
    stack: contextlib.ExitStack, signal: Signal, *, uses_gzip: bool = True
) -> Destination:
    destination = Destination(signal, uses_gzip=uses_gzip)
    stack.callback(destination.server.stop, 0)
    return destination


def cpu(workload: Workload) -> list[Result]:
    rng, signal = random.Random(1), workload.signal
    per_turn = workload.requests * workload.records
    with contextlib.ExitStack() as stack:
        ours = _start_destination(stack, signal, uses_gzip=workload.uses_gzip)
        export = f'endpoint = "grpc://{ours.address}"'
        export += '\ncompression = "gzip"' if workload.uses_gzip else ""
        config = f"retention_seconds = 2\n[[export]]\n{export}"
        collector = stack.enter_context(running_collector(config=config))
        peers = _start_peers(stack, signal)
        process = psutil.Process(collector.process.pid)
        parts = [[process], process.children(), *([psutil.Process(p.pid)] for p in peers.values())]
        sides = deque([Side(collector.grpc, ours, process.pid), *peers.values()])
        clocks = []
        for turn in range(1, TURNS + 2):
            requests = [workload.build(workload.records, rng) for _ in range(workload.requests)]
            for side in sides:
                send(side.address, signal, requests, workload.senders)
                side.destination.wait_for(turn * per_turn)
            sides.rotate()
            clocks.append([cpu_seconds(part) for part in parts])
        _check_stored(collector, (TURNS + 1) * per_turn)
        counted = sum(issue["count"] for issue in collector.api("issues")["issues"])
        if signal is Signal.LOGS and counted != (TURNS + 1) * per_turn:
            raise RuntimeError(f"the issues count {counted} errors, of {(TURNS + 1) * per_turn}")
    own, store, *theirs = (
        (last - first) / (TURNS * per_turn) * 1e6
        for first, last in zip(clocks[0], clocks[-1], strict=True)
    )
    return [
        Result.multiple(
            *(f"collector and Redis CPU per {workload.what}", "µs", own + store, name, cost),
            most=workload.most if name == "Rotel" else None,
            note=f"Redis has {store:.1f} µs of it.",
        )
        for name, cost in zip(peers, theirs, strict=True)
    ]


def memory() -> list[Result]:
    rng, count = random.Random(2), 400 * 512
    requests = [traffic.spans(512, rng) for _ in range(count // 512)]
    with tempfile.TemporaryDirectory() as folder, running_collector(data_dir=folder) as collector:
        socket = next(path for path in Path(folder).rglob("*") if path.is_socket())
        with redis.Redis(unix_socket_path=str(socket)) as client:
            before = client.info("memory")["used_memory"]
            send(collector.grpc, Signal.TRACES, requests)
            grown = client.info("memory")["used_memory"] - before
        _check_stored(collector, count)
        last = Signal.TRACES.request_type.FromString(requests[-1])
        collector.api(f"traces/{records_by_scope(Signal.TRACES, last)[0][0].trace_id.hex()}")
    sent = sum(map(len, requests))
    what = "Redis memory per span, indexes included"
    ours, theirs = grown / count, sent / count
    return [Result.multiple(what, "bytes", ours, "its OTLP size", theirs, most=1 / 3)]


def _check_stored(collector: Any, records: int) -> None:
    if (stored := collector.metric("tensortap_receive_items_total", outcome="stored")) != records:
        raise RuntimeError(f"{stored} records were stored, of {records}")
    if failures := collector.api("status")["index_errors"]:
        raise RuntimeError(f"{failures} batches were not indexed")


def run() -> Iterator[Result]:
    if not _has_otel_collector():
        print(f"Skipped the {OTEL_COLLECTOR}, which `make bench` builds with Go.", file=sys.stderr)
    measures: list[Callable[[], list[Result]]] = [partial(cpu, each) for each in WORKLOADS]
    for measure in (*measures, memory):
        with contextlib.redirect_stdout(sys.stderr):  # where the servers' logs are printed
            results = measure()
        yield from results


if __name__ == "__main__":
    print_table(run())
