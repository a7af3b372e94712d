"""What the agent costs a new process, in time and memory: `python -m benchmarks.startup`.

Fresh interpreters take turns, with their bytecode cached, to import and start either the agent or
the stock OpenTelemetry SDK with its gRPC exporters. The time is the CPU time of all threads: the
SDK's median, and that times the median ratio of the pairs, which cancels drift. The agent leaves
some imports to its own threads, so the clock is read again once a first span and log record are
delivered. The run fails unless those arrived.

For memory, a worker sends to a port that never answers, with the spool off so that all stays in
memory. A storm of distinct errors is folded before it fills their two backlogs, so the worker then
reports one exception again and again, with 2 kB of random text, until both drop some. It records
logs and spans, no two alike, until their backlogs drop some too, and then bursts with the encoder
held up until the queues before it overflow. A second worker bursts from the start, so that its
queues are full at each level of its backlogs. The figure is the higher peak resident size, less
that of the interpreter before the import. It needs Linux's /proc.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.receiver import receiving
from benchmarks.report import Result, print_table

ROUNDS = 31

# Programs as text, because a module of ours would import part of what they are timed importing.
_TIMED = """
import sys, time
sys.modules["pynvml"] = None  # as without the extra that brings it
began = time.process_time()
{start}
started = time.process_time()
{deliver}
print(started - began, time.process_time() - began)
"""
_OURS = _TIMED.format(
    start="""
import tensortap as tap
tap.init(service="benchmark", endpoint=sys.argv[1])
""",
    deliver="""
with tap.event("op", "first"):
    tap.logger("scheduler").warning("first")
tap.flush(60)
""",
)
_STOCK = _TIMED.format(
    start="""
from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
traces, logs, endpoint = TracerProvider(), LoggerProvider(), f"http://{sys.argv[1]}"
traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter(endpoint)))
""",
    deliver="""
with traces.get_tracer("benchmark").start_as_current_span("first"):
    logs.get_logger("scheduler").emit(body="first")
traces.force_flush()
logs.force_flush()
""",
)
_FILLED = """
import os, sys, time

def size(name="VmHWM"):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(name))

bare, bare_files = size(), size("RssFile")
sys.modules["pynvml"] = None
import itertools, logging, threading
import tensortap as tap
from tensortap._core import agent
logging.getLogger("tensortap").disabled = True
tap.init(service="benchmark", endpoint=sys.argv[1], log_level="info", spool_bytes=0)
log, jobs = tap.logger("scheduler"), itertools.count()
reported, meeting = MemoryError(), threading.Barrier(2)

def span(n):
    with tap.event("op", "decode", model="gpt2", batch=8, cached=True, job=f"job-{n}"):
        pass

def record(n):
    log.info("job %d waits for a free block", n, pool="decode", batch=8)

def error(n):
    detail = os.urandom(500).hex()  # Backlogs are compressed, which must not flatter them.
    log.error("no free block", fingerprint=f"job-{n}", detail=detail)
    tap.begin("op", "decode", fingerprint=f"job-{n}", detail=detail).end(error=MemoryError())

def echo_on_span(n):
    tap.begin("session", "generate", detail=os.urandom(1000).hex()).end(error=reported)

def echo_in_log(n):
    tap.capture_exception(reported, detail=os.urandom(1000).hex())

def fill(make, counter, at_once, patience=None):
    before, deadline = tap.counters().get(counter), time.monotonic() + 100
    while tap.counters().get(counter) == before:
        if time.monotonic() > deadline:
            sys.exit(f"{counter} did not rise: {tap.counters()}")
        for n in itertools.islice(jobs, at_once):
            make(n)
        if patience:
            tap.flush(patience)
            agent.running.pipeline.persist(deadline)  # A busy machine may not have encoded them.

class Stall:
    def tick(self):
        agent.remove_source(self)
        meeting.wait()
        meeting.wait()

def burst():
    agent.add_source(Stall())  # The encoder gets no turn.
    meeting.wait()
    fill(span, "spans.queue_full", 1024)
    fill(record, "logs.queue_full", 1024)
    meeting.wait()

span(0)
tap.flush(1)
idle = size()
tap.capture_exception(reported)
for n in range(4096):
    error(n)
fill(echo_on_span, "failed_spans.backlog_full", 128, 0.02)
fill(echo_in_log, "error_logs.backlog_full", 128, 0.02)
while "bursts" in sys.argv and "spans.backlog_full" not in tap.counters():
    burst()
    tap.flush(0.2)
    for n in itertools.islice(jobs, 16384):  # So that both backlogs fill at about the same pace.
        record(n)
    tap.flush(0.2)
fill(record, "logs.backlog_full", 1024, 0.02)
fill(span, "spans.backlog_full", 1024, 0.02)
outage = size()
burst()
tap.flush(2)
print(idle - bare, outage - bare, size() - bare, size("RssFile") - bare_files)
tap.shutdown(0)
"""


def _run(program: str, endpoint: str, scratch: str, *more: str) -> list[float]:
    own = {"PYTHONPYCACHEPREFIX": f"{scratch}/bytecode", "TENSORTAP_SPOOL_DIR": f"{scratch}/spool"}
    environment = os.environ | own | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", program, endpoint, *more]
    return list(map(float, subprocess.check_output(command, env=environment).split()))


def _times(scratch: str) -> Iterator[Result]:
    with receiving() as receiver:
        rounds = [
            [_run(program, receiver.endpoint, scratch) for program in (_OURS, _STOCK)]
            for _ in range(1 + ROUNDS)  # The first writes the bytecode.
        ]
    spans = sum(span.name == "first" for span in receiver.spans())
    logs = sum(record.body.string_value == "first" for record in receiver.logs())
    if not spans == logs == 2 * len(rounds):
        raise RuntimeError(f"{spans} spans and {logs} log records of {2 * len(rounds)} arrived")
    for clock, what in enumerate(("import and init", "import, init and a first delivery")):
        stock = statistics.median(theirs[clock] for _, theirs in rounds[1:]) * 1e3
        ours = stock * statistics.median(own[clock] / theirs[clock] for own, theirs in rounds[1:])
        yield Result(what, "ms", ours, "OpenTelemetry SDK", stock, 1)


def _memory(scratch: str) -> Iterator[Result]:
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        idle, outage, full, files = (size / 1e6 for size in _run(_FILLED, endpoint, scratch))
        full = max(full, _run(_FILLED, endpoint, scratch, "bursts")[2] / 1e6)
    note = f"{files:.0f} MB of it is the code of libraries, which processes share"
    yield Result("agent's memory, empty buffers", "MB", idle, note=note)
    yield Result("agent's memory, full backlogs and no spool", "MB", outage, note=note)
    yield Result("agent's memory, full queues as well", "MB", full, limit=60, note=note)


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        yield from _times(scratch)
        yield from _memory(scratch)


if __name__ == "__main__":
    print_table(run())
