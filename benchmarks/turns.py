"""Worker processes that take short turns, so that a noisy machine slows them all alike."""

import argparse
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from subprocess import PIPE, Popen
from typing import TYPE_CHECKING

from benchmarks.receiver import Receiver, receiving
from benchmarks.report import Result, print_table

if TYPE_CHECKING:
    from opentelemetry.logs import Logger

Flush = Callable[[], object]
Turn = Callable[[], None]  # records and delivers one turn's records


def main(
    description: str | None,
    run: Callable[..., Iterable[Result]],
    start_worker: Callable[[str, str, str], Turn],
) -> None:
    """Print a benchmark's table, or be one of the workers that `cpu_per_record` starts for it."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--turns", type=int, help="turns that each library takes")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        take_turn = start_worker(*arguments.worker)
        for _ in sys.stdin:
            take_turn()
            print(time.process_time(), flush=True)
    else:
        print_table(run() if arguments.turns is None else run(turns=arguments.turns))


def stock_logger(endpoint: str) -> tuple["Logger", Flush]:
    """Start the OpenTelemetry SDK's logs, with its gRPC exporter."""
    from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

    provider = LoggerProvider()
    exporter = OTLPLogExporter(f"http://{endpoint}")
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    return provider.get_logger("scheduler"), provider.force_flush


def cpu_per_record(
    module: str,
    workload: str,
    records_per_turn: Mapping[str, int],
    turns: int,
    identities: Callable[[Receiver], Iterable[Hashable]],
) -> dict[str, float]:
    """Return each library's CPU microseconds per record. Fail unless each record arrived once.

    A worker is `module --worker LIBRARY WORKLOAD ENDPOINT`. For each line of its input it delivers
    one turn's records, and prints its CPU time so far.
    """
    clocks: dict[str, list[float]] = {library: [] for library in records_per_turn}
    with ExitStack() as stack:
        receivers = {name: stack.enter_context(receiving(as_collector=True)) for name in clocks}
        workers = {}
        for library, receiver in receivers.items():
            command = [sys.executable, "-m", module, "--worker", library, workload]
            worker = Popen([*command, receiver.endpoint], stdin=PIPE, stdout=PIPE, bufsize=0)
            workers[library] = stack.enter_context(worker)
        for _ in range(turns + 1):  # The first turn warms up.
            for library, worker in workers.items():
                assert worker.stdin is not None
                assert worker.stdout is not None
                worker.stdin.write(b"\n")
                clocks[library].append(float(worker.stdout.readline()))
    for library, receiver in receivers.items():
        found, expected = list(identities(receiver)), (turns + 1) * records_per_turn[library]
        if not len(found) == len(set(found)) == expected:
            raise RuntimeError(f"{len(found)} arrived, {len(set(found))} distinct, of {expected}")
    return {
        library: (clock[-1] - clock[0]) / (turns * records_per_turn[library]) * 1e6
        for library, clock in clocks.items()
    }
