"""An OTLP receiver in a process of its own, so that its CPU time is not the worker's."""

import functools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span


@dataclass
class Receiver:
    endpoint: str
    payloads: dict[str, list[bytes]] = field(default_factory=dict)  # filled once it has stopped

    def spans(self) -> Iterator[Span]:
        for payload in self.payloads["trace"]:
            for resource in ExportTraceServiceRequest.FromString(payload).resource_spans:
                for scope in resource.scope_spans:
                    yield from scope.spans

    def logs(self) -> Iterator[LogRecord]:
        for payload in self.payloads["logs"]:
            for resource in ExportLogsServiceRequest.FromString(payload).resource_logs:
                for scope in resource.scope_logs:
                    yield from scope.log_records


@contextmanager
def receiving(*, as_collector: bool = False) -> Iterator[Receiver]:
    """Only `as_collector` does it answer heartbeats, and so get the agent's request records."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, as_collector), daemon=True)
    process.start()
    theirs.close()  # so that a receiver which dies ends the wait below
    receiver = Receiver(ours.recv())
    yield receiver
    ours.send("stop")
    receiver.payloads = ours.recv()
    process.join()


def _serve(parent: Connection, as_collector: bool) -> None:
    payloads: dict[str, list[bytes]] = {"trace": [], "logs": []}

    def export(signal: str, payload: bytes, context: object) -> bytes:
        payloads[signal].append(payload)
        return b""

    def answer_heartbeat(heartbeat: bytes, context: object) -> bytes:
        return b""  # a reply that asks for nothing

    handlers = [
        grpc.method_handlers_generic_handler(
            f"opentelemetry.proto.collector.{signal}.v1.{signal.title()}Service",
            {"Export": grpc.unary_unary_rpc_method_handler(functools.partial(export, signal))},
        )
        for signal in payloads
    ]
    if as_collector:
        handlers.append(
            grpc.method_handlers_generic_handler(
                "tensortap.fleet.v1.Fleet",
                {"Beat": grpc.unary_unary_rpc_method_handler(answer_heartbeat)},
            )
        )
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(f"127.0.0.1:{port}")
    parent.recv()
    server.stop(0).wait()
    parent.send(payloads)
