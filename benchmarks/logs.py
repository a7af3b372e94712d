"""What a log call costs a worker, disabled and delivered: `python -m benchmarks.logs`.

A disabled call is timed beside a disabled call of standard `logging`. A delivered record is timed
beside the stock OpenTelemetry SDK's `emit`: each library has a worker process, which logs and
flushes over gRPC. They take short turns, so that a noisy machine slows all alike. That cost is the
CPU time of all a worker's threads. The run fails unless each record arrived exactly once.

A record from standard `logging` is timed beside two peers. The SDK's `emit` makes no standard
record, so it does less than we do. For the same work, the SDK is put behind `logging` with the
least handler that passes on the message, the attributes and the location. A last row shows what
`logging` costs alone.

A full garbage collection counts, and takes as long as a few thousand records. So a run of a few
turns can be out by 2 µs a record, depending on whether one falls into it.
"""

import itertools
import logging
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import tensortap as tap
from benchmarks.receiver import Receiver, receiving
from benchmarks.report import Result
from benchmarks.turns import Flush, Turn, cpu_per_record, main, stock_logger
from tensortap_proto import attributes as names

# Records in a turn: whole batches, and roughly equal times.
TURN = {"tensortap": 8192, "bridged": 4096, "stock": 1024, "stock bridged": 1024}
JOBS = itertools.count()

Log = Callable[[str, int], object]


def _tensortap(endpoint: str, level: str) -> tuple[Log, Flush]:
    tap.init(service="benchmark", endpoint=endpoint, log_level="info")
    log = getattr(tap.logger("scheduler"), level)
    return lambda message, n: log(message, n, pool="decode", batch=8), lambda: tap.flush(60)


def _standard(level: str, handler: logging.Handler) -> Log:
    logger = logging.getLogger("scheduler")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    log = getattr(logger, level)
    return lambda message, n: log(message, n, extra={"pool": "decode", "batch": 8})


def _bridged(endpoint: str, level: str) -> tuple[Log, Flush]:
    _, flush = _tensortap(endpoint, level)
    tap.logs.capture_logging(True, extras=("pool", "batch"))
    return _standard(level, logging.NullHandler()), flush


def _stock(endpoint: str, level: str) -> tuple[Log, Flush]:
    from opentelemetry.logs import SeverityNumber

    logger, flush = stock_logger(endpoint)
    emit = logger.emit
    severity = SeverityNumber.INFO if level == "info" else SeverityNumber.WARN
    attributes: dict[str, Any] = {"pool": "decode", "batch": 8}
    if level == "warning":  # Ours has its location, and the SDK gets one for free.
        attributes |= {names.CODE_FILE: "logs.py", names.CODE_LINE: 1, names.CODE_FUNCTION: "log"}

    def log(message: str, n: int) -> None:
        emit(body=message % n, severity_number=severity, severity_text=level, attributes=attributes)

    return log, flush


def _stock_bridged(endpoint: str, level: str) -> tuple[Log, Flush]:
    from opentelemetry.logs import SeverityNumber

    logger, flush = stock_logger(endpoint)
    severity = SeverityNumber.INFO if level == "info" else SeverityNumber.WARN

    class Bridge(logging.NullHandler):  # which takes no lock and runs no filters
        def handle(self, record: Any) -> bool:
            attributes = {"pool": record.pool, "batch": record.batch}
            if level == "warning":
                attributes[names.CODE_FILE] = record.filename
                attributes[names.CODE_LINE] = record.lineno
                attributes[names.CODE_FUNCTION] = record.funcName
            body = record.getMessage()
            logger.emit(
                body=body, severity_number=severity, severity_text=level, attributes=attributes
            )
            return True

    return _standard(level, Bridge()), flush


def _start_worker(library: str, level: str, endpoint: str) -> Turn:
    start = {
        "tensortap": _tensortap,
        "bridged": _bridged,
        "stock": _stock,
        "stock bridged": _stock_bridged,
    }[library]
    log, flush = start(endpoint, level)

    def take_turn() -> None:
        for n in itertools.islice(JOBS, TURN[library]):
            log("job %d waits for a free block", n)
        flush()

    return take_turn


def _messages(receiver: Receiver) -> list[str]:
    return [record.body.string_value for record in receiver.logs()]


def _disabled(turns: int) -> Result:
    calls = 100_000
    loggers: list[Any] = [tap.logger("scheduler"), logging.getLogger("scheduler")]
    timers = [
        timeit.Timer('log.info("queue at %d", 90)', timer=time.thread_time, globals={"log": log})
        for log in loggers
    ]
    with receiving() as receiver:
        tap.init(service="benchmark", endpoint=receiver.endpoint)
        times = [[timer.timeit(calls) for timer in timers] for _ in range(turns)]
        tap.shutdown()
    ours, theirs = (min(column) / calls * 1e9 for column in zip(*times, strict=True))
    return Result("disabled log call", "ns", ours, "logging", theirs, 1)


def _logging_alone(turns: int) -> float:
    log, calls = _standard("warning", logging.NullHandler()), TURN["bridged"]
    began = time.thread_time()
    for n in range(turns * calls):
        log("job %d waits for a free block", n)
    return (time.thread_time() - began) / (turns * calls) * 1e6


def run(*, turns: int = 60) -> Iterator[Result]:
    yield _disabled(turns)
    for level in ("info", "warning"):
        cost = cpu_per_record("benchmarks.logs", level, TURN, turns, _messages)
        what, stock = f"{level} record, 2 attributes", cost["stock"]
        yield Result(what, "µs", cost["tensortap"], "OpenTelemetry SDK", stock, 5)
        what, ours = f"{what}, from logging", cost["bridged"]
        yield Result(what, "µs", ours, "OpenTelemetry SDK", stock, 3)
        yield Result(what, "µs", ours, "OpenTelemetry SDK behind logging", cost["stock bridged"])
    yield Result("of that, logging itself", "µs", _logging_alone(turns))


if __name__ == "__main__":
    main(__doc__, run, _start_worker)
