"""What a log call costs a worker, disabled and delivered: `python -m benchmarks.logs`.

A disabled call is timed beside a disabled call of standard `logging`. A delivered record is timed
beside the stock OpenTelemetry SDK's `emit`: each library has a worker process, which logs and
flushes over gRPC. They take short turns, so that a noisy machine slows all alike. That cost is the
CPU time of all a worker's threads. The run fails unless each record arrived exactly once.
"""

import argparse
import itertools
import logging
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from subprocess import PIPE, Popen
from typing import Any

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import tensortap as tap
from benchmarks.report import Result, print_table
from tensortap_proto import attributes as names

# Records in a turn: whole batches, and roughly equal times.
TURN = {"tensortap": 8192, "bridged": 4096, "stock": 1024}
JOBS = itertools.count()

Log = Callable[[str, int], object]
Flush = Callable[[], object]


def _tensortap(endpoint: str, level: str) -> tuple[Log, Flush]:
    tap.init(service="benchmark", endpoint=endpoint, log_level="info")
    log = getattr(tap.logger("scheduler"), level)
    return lambda message, n: log(message, n, pool="decode", batch=8), lambda: tap.flush(60)


def _bridged(endpoint: str, level: str) -> tuple[Log, Flush]:
    _, flush = _tensortap(endpoint, level)
    logger = logging.getLogger("scheduler")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.NullHandler())
    log = getattr(logger, level)
    return lambda message, n: log(message, n, extra={"pool": "decode", "batch": 8}), flush


def _stock(endpoint: str, level: str) -> tuple[Log, Flush]:
    from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
    from opentelemetry.logs import SeverityNumber
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

    provider = LoggerProvider()
    exporter = OTLPLogExporter(f"http://{endpoint}")
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    emit = provider.get_logger("scheduler").emit
    severity = SeverityNumber.INFO if level == "info" else SeverityNumber.WARN
    attributes: dict[str, Any] = {"pool": "decode", "batch": 8}
    if level == "warning":  # Ours has its location, and the SDK gets one for free.
        attributes |= {names.CODE_FILE: "logs.py", names.CODE_LINE: 1, names.CODE_FUNCTION: "log"}

    def log(message: str, n: int) -> None:
        emit(body=message % n, severity_number=severity, severity_text=level, attributes=attributes)

    return log, provider.force_flush


def _work(library: str, level: str, endpoint: str) -> None:
    """For each line of input, deliver one turn's records and print the CPU time so far."""
    start = {"tensortap": _tensortap, "bridged": _bridged, "stock": _stock}[library]
    log, flush = start(endpoint, level)
    for _ in sys.stdin:
        for n in itertools.islice(JOBS, TURN[library]):
            log("job %d waits for a free block", n)
        flush()
        print(time.process_time(), flush=True)


@contextmanager
def _receiving() -> Iterator[tuple[str, list[bytes]]]:
    """Yield the endpoint of a receiver in this process, and the list that gets its requests."""
    payloads: list[bytes] = []

    def export(payload: bytes, context: object) -> bytes:
        payloads.append(payload)
        return b""

    handler = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.logs.v1.LogsService",
        {"Export": grpc.unary_unary_rpc_method_handler(export)},
    )
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", payloads
    finally:
        server.stop(0).wait()


def _messages(payloads: list[bytes]) -> list[str]:
    return [
        record.body.string_value
        for payload in payloads
        for resource in ExportLogsServiceRequest.FromString(payload).resource_logs
        for scope in resource.scope_logs
        for record in scope.log_records
    ]


def _delivered(level: str, turns: int) -> dict[str, float]:
    """Return each library's CPU microseconds per record."""
    clocks: dict[str, list[float]] = {library: [] for library in TURN}
    with ExitStack() as stack:
        receivers = {library: stack.enter_context(_receiving()) for library in TURN}
        workers = {}
        for library, (endpoint, _) in receivers.items():
            command = [sys.executable, "-m", "benchmarks.logs", "--worker"]
            workers[library] = stack.enter_context(
                Popen([*command, library, level, endpoint], stdin=PIPE, stdout=PIPE, bufsize=0)
            )
        for _turn in range(turns + 1):  # The first turn warms up.
            for library, worker in workers.items():
                assert worker.stdin is not None
                assert worker.stdout is not None
                worker.stdin.write(b"\n")
                clocks[library].append(float(worker.stdout.readline()))
    for library, (_, payloads) in receivers.items():
        found, expected = _messages(payloads), (turns + 1) * TURN[library]
        if not len(found) == len(set(found)) == expected:
            raise RuntimeError(f"{len(found)} records, {len(set(found))} distinct, of {expected}")
    return {
        library: (clock[-1] - clock[0]) / (turns * TURN[library]) * 1e6
        for library, clock in clocks.items()
    }


def _disabled(turns: int) -> Result:
    calls = 100_000
    loggers: list[Any] = [tap.logger("scheduler"), logging.getLogger("scheduler")]
    timers = [
        timeit.Timer('log.info("queue at %d", 90)', timer=time.thread_time, globals={"log": log})
        for log in loggers
    ]
    with _receiving() as (endpoint, _payloads):
        tap.init(service="benchmark", endpoint=endpoint)
        times = [[timer.timeit(calls) for timer in timers] for _ in range(turns)]
        tap.shutdown()
    ours, theirs = (min(column) / calls * 1e9 for column in zip(*times, strict=True))
    return Result("disabled log call", "ns", ours, "logging", theirs, 1)


def run(*, turns: int = 20) -> list[Result]:
    results = [_disabled(turns)]
    for level in ("info", "warning"):
        cost = _delivered(level, turns)
        what, stock = f"{level} record, 2 attributes", cost["stock"]
        results += [
            Result(what, "µs", cost["tensortap"], "OpenTelemetry SDK", stock, 5),
            Result(f"{what}, from logging", "µs", cost["bridged"], "OpenTelemetry SDK", stock),
        ]
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=20, help="turns that each library takes")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        _work(*arguments.worker)
    else:
        print_table(run(turns=arguments.turns))
