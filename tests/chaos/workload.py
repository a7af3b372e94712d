"""A worker process that serves numbered requests, through tensortap or the stock SDK.

Each request is one span and one log record. A seeded few fail, and are then one issue occurrence
seen in both forms. It answers each command on standard input with a line of JSON, and ends when
standard input does.
"""

import contextlib
import json
import os
import random
import signal
import sys
import threading
import time
import traceback

SERVICE = "chaos"
FAILURE = "the block table is damaged"
REQUESTS_PER_SECOND = 100
# Few enough that no run reaches the rate limit, past which the agent folds errors into counts.
FAILING_SHARE = 0.02
_FLUSH_SECONDS = 90


class Tensortap:
    def __init__(self):
        import tensortap as tap

        tap.init(service=SERVICE, log_level="info")
        self._tap, self._log = tap, tap.logger("engine")

    def span(self, attributes):
        return self._tap.event("session", "generate", **attributes)

    def info(self, attributes):
        self._log.info("served", **attributes)

    def error(self, error, attributes):
        self._log.error("request failed", exc_info=error, **attributes)

    def flush(self):
        return self._tap.flush(timeout=_FLUSH_SECONDS)


class Stock:
    """The OpenTelemetry SDK, with its batch processors and gRPC exporters."""

    def __init__(self):
        from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.logs import SeverityNumber
        from opentelemetry.sdk.logs import LoggerProvider
        from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": SERVICE})
        self._traces = TracerProvider(resource=resource)
        self._traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._logs = LoggerProvider(resource=resource)
        self._logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
        self._tracer, self._log = self._traces.get_tracer("engine"), self._logs.get_logger("engine")
        self._severity = SeverityNumber

    def span(self, attributes):
        return self._tracer.start_as_current_span("generate", attributes=attributes)

    def info(self, attributes):
        self._log.emit(severity_number=self._severity.INFO, body="served", attributes=attributes)

    def error(self, error, attributes):
        described = {
            "exception.type": type(error).__name__,
            "exception.message": str(error),
            "exception.stacktrace": "".join(traceback.format_exception(error)),
        }
        self._log.emit(
            severity_number=self._severity.ERROR,
            body="request failed",
            attributes=attributes | described,
        )

    def flush(self):
        flushed = [each.force_flush(_FLUSH_SECONDS * 1000) for each in (self._traces, self._logs)]
        return all(flushed)


AGENTS = {"tensortap": Tensortap, "stock": Stock}


class Load:
    def __init__(self, agent, name, seed, padding):
        self.made, self.failed = 0, []
        self._agent, self._name, self._padding = agent, name, padding
        self._chance = random.Random(f"{seed}/{name}")
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopped.set()
        self._thread.join()

    def serve(self, *, fails):
        attributes = {"origin": self._name, "number": self.made}
        if self._padding and not fails:
            attributes["padding"] = self._chance.randbytes(self._padding).hex()
        with contextlib.suppress(RuntimeError), self._agent.span(attributes):
            try:
                if fails:
                    raise RuntimeError(FAILURE)
                self._agent.info(attributes)
            except RuntimeError as error:
                self._agent.error(error, attributes)
                self.failed.append(self.made)
                raise
        self.made += 1

    def _run(self):
        started = time.monotonic()
        while not self._stopped.wait(0.05):
            while self.made < (time.monotonic() - started) * REQUESTS_PER_SECOND:
                self.serve(fails=self._chance.random() < FAILING_SHARE)


def main(agent_name, name, seed, padding):
    agent = AGENTS[agent_name]()
    load = Load(agent, name, seed, int(padding))
    for line in sys.stdin:
        command = line.strip()
        if command not in ("count", "flush"):
            load.stop()
            load.serve(fails=True)  # The last moment is the hardest in which to keep an error.
        made = load.made
        flushed = command in ("flush", "finish") and agent.flush()
        failed = [number for number in load.failed if number < made]
        print(json.dumps({"made": made, "failed": failed, "flushed": flushed}), flush=True)
        if command.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[command])


if __name__ == "__main__":
    main(*sys.argv[1:])
