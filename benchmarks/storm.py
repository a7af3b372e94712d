"""What an error costs a worker in a storm: `python -m benchmarks.storm`.

The peer is the stock OpenTelemetry SDK, which sends each error. The cost is the CPU time of all a
worker's threads. The run fails unless the counts that arrive add up exactly.
"""

import itertools
import traceback
from collections.abc import Callable, Iterator

import tensortap as tap
from benchmarks.receiver import Receiver
from benchmarks.report import Result
from benchmarks.turns import Flush, Turn, cpu_per_record, main, stock_logger
from tensortap_proto import attributes as names

TURN = {"tensortap": 8192, "stock": 512}
WORKLOADS = {
    "same": "error record in a storm",
    "varied": "error record in a storm, with an id in its message",
    "exception": "captured exception in a storm",
}

Report = Callable[[str | Exception], object]


def _tensortap(endpoint: str) -> tuple[Report, Flush]:
    tap.init(service="benchmark", endpoint=endpoint)
    log = tap.logger("scheduler")

    def report(error: str | Exception) -> None:
        if isinstance(error, str):
            log.error(error)
        else:
            tap.capture_exception(error)

    return report, lambda: tap.flush(60)


def _stock(endpoint: str) -> tuple[Report, Flush]:
    from opentelemetry.logs import SeverityNumber

    logger, flush = stock_logger(endpoint)
    emit = logger.emit

    def report(error: str | Exception) -> None:
        attributes = {}
        if isinstance(error, Exception):
            attributes[names.EXCEPTION_STACKTRACE] = "".join(traceback.format_exception(error))
        emit(body=str(error), severity_number=SeverityNumber.ERROR, attributes=attributes)

    return report, flush


def _start_worker(library: str, workload: str, endpoint: str) -> Turn:
    report, flush = {"tensortap": _tensortap, "stock": _stock}[library](endpoint)
    requests = itertools.count(100_000)

    def take_turn() -> None:
        for n in itertools.islice(requests, TURN[library]):
            if workload != "exception":
                report("no free block" if workload == "same" else f"request {n} has no free block")
                continue
            try:
                raise MemoryError("no free block")
            except MemoryError as error:
                report(error)
        flush()

    return take_turn


def _occurrences(receiver: Receiver) -> range:
    counts = (
        next((a.value.int_value for a in record.attributes if a.key == names.ERROR_COUNT), 1)
        for record in receiver.logs()
    )
    return range(sum(counts))


def run(*, turns: int = 10) -> Iterator[Result]:
    for workload, what in WORKLOADS.items():
        cost = cpu_per_record("benchmarks.storm", workload, TURN, turns, _occurrences)
        yield Result(what, "µs", cost["tensortap"], "OpenTelemetry SDK", cost["stock"])


if __name__ == "__main__":
    main(__doc__, run, _start_worker)
