"""A real OTLP receiver, over gRPC and HTTP on free loopback ports, that keeps what it gets."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from tensortap_proto.fleet_pb2 import Heartbeat

SERVICES = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
}


def value(any_value):
    """Return the Python value of an OTLP AnyValue."""
    kind = any_value.WhichOneof("value")
    if kind == "array_value":
        return [value(item) for item in any_value.array_value.values]
    if kind == "kvlist_value":
        return {pair.key: value(pair.value) for pair in any_value.kvlist_value.values}
    return kind and getattr(any_value, kind)


def attributes(message):
    """Return as a dict the attributes of a span, event, log record or resource (or their list)."""
    return {pair.key: value(pair.value) for pair in getattr(message, "attributes", message)}


@dataclass(frozen=True)
class Request:
    signal: str
    path: str
    payload: bytes
    headers: dict
    time: float


@dataclass(frozen=True)
class Refusal:
    code: grpc.StatusCode
    status: int
    metadata: tuple
    message: str = "refused by the test"


class Sink:
    """`spans`, `logs` and `resources` hold what was accepted; `requests` holds every attempt.

    Given a `fleet_reply` it has the Fleet service too, and keeps `heartbeats`. They are refused
    and stalled with the rest, but are not among `requests`.
    """

    def __init__(self, *, credentials=None, fleet_reply=None, options=()):
        self.fleet_reply, self.heartbeats = fleet_reply, []
        self.heartbeat_requests = []  # every attempt, even without the service
        self.spans, self.logs, self.resources, self.requests = [], [], [], []
        self.reply = b""  # the serialised response to an accepted request
        self.largest = float("inf")  # bytes; a larger request is refused as too large
        self.judge = lambda request: None  # may return a `Refusal` of that request
        self._changed = threading.Condition()
        self._refusal, self._refusals_left = None, 0
        self._stalls = lambda request: False

        self._pool = ThreadPoolExecutor(16, thread_name_prefix="sink")
        self._grpc = grpc.server(self._pool, options=[("grpc.so_reuseport", 0), *options])
        for signal, service in SERVICES.items():
            export = grpc.unary_unary_rpc_method_handler(partial(self._serve_grpc, signal))
            self._grpc.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, {"Export": export})]
            )
        beat = {"Beat": grpc.unary_unary_rpc_method_handler(self._serve_grpc_heartbeat)}
        self._grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("tensortap.fleet.v1.Fleet", beat)]
        )
        if credentials:
            port = self._grpc.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        self.endpoint = f"127.0.0.1:{port}"

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _HttpHandler)
        self._http.sink = self
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def refuse(self, code=grpc.StatusCode.UNAVAILABLE, *, status=503, times=None, metadata=()):
        """Answer with a gRPC `code` or an HTTP `status`, so many `times` or until `accept`."""
        with self._changed:
            self._refusal = Refusal(code, status, tuple(metadata))
            self._refusals_left = float("inf") if times is None else times

    def stall(self, when=lambda request: True):
        """Leave requests unanswered until `accept`."""
        self._stalls = when

    def accept(self):
        with self._changed:
            self._refusals_left = 0
            self._stalls = lambda request: False
            self._changed.notify_all()

    def wait_for(self, condition, timeout=20):
        """Return what `condition()` returns once it is true, or fail."""
        with self._changed:
            result = self._changed.wait_for(condition, timeout)
        assert result, f"the sink did not get what was expected within {timeout} s"
        return result

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def span(self, name):
        """Return the only span of that name."""
        (span,) = self.named(name)
        return span

    def close(self):
        self.accept()
        self._grpc.stop(0).wait()
        self._pool.shutdown()
        self._http.shutdown()
        self._http.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _serve_grpc(self, signal, payload, context):
        refusal = self._receive(signal, "", payload, dict(context.invocation_metadata()))
        if refusal:
            context.set_trailing_metadata(refusal.metadata)
            context.abort(refusal.code, refusal.message)
        return self.reply

    def _serve_grpc_heartbeat(self, payload, context):
        refusal, reply = self._receive_heartbeat("", payload, dict(context.invocation_metadata()))
        if refusal:
            context.abort(refusal.code, refusal.message)
        return reply

    def _receive_heartbeat(self, path, payload, headers):
        request = Request("heartbeat", path, payload, headers, time.monotonic())
        with self._changed:
            self.heartbeat_requests.append(request)
            self._changed.notify_all()
            if self.fleet_reply is None:
                return Refusal(grpc.StatusCode.UNIMPLEMENTED, 404, ()), b""
            self._changed.wait_for(lambda: not self._stalls(request))
            if self._refusals_left:
                return self._refusal, b""
            self.heartbeats.append(Heartbeat.FromString(payload))
            self._changed.notify_all()
            return None, self.fleet_reply.SerializeToString()

    def _receive(self, signal, path, payload, headers):
        request = Request(signal, path, payload, headers, time.monotonic())
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._stalls(request))
            if self._refusals_left:
                self._refusals_left -= 1
                return self._refusal
            if refusal := self.judge(request):
                return refusal
            if len(payload) > self.largest:
                return Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, 413, ())
            self._keep(request)
            self._changed.notify_all()
        return None

    def _keep(self, request):
        if request.signal == "traces":
            message = trace_service_pb2.ExportTraceServiceRequest.FromString(request.payload)
            for group in message.resource_spans:
                self.resources.append(attributes(group.resource))
                self.spans += [span for scope in group.scope_spans for span in scope.spans]
        else:
            message = logs_service_pb2.ExportLogsServiceRequest.FromString(request.payload)
            for group in message.resource_logs:
                self.resources.append(attributes(group.resource))
                self.logs += [log for scope in group.scope_logs for log in scope.log_records]


class _HttpHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        payload = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            payload = gzip.decompress(payload)
        headers = {name.lower(): text for name, text in self.headers.items()}
        if self.path.endswith("/v1/heartbeat"):
            refusal, body = self.server.sink._receive_heartbeat(self.path, payload, headers)
        else:
            signal = "logs" if "logs" in self.path else "traces"
            refusal = self.server.sink._receive(signal, self.path, payload, headers)
            body = refusal.message.encode() if refusal else self.server.sink.reply
        try:
            self.send_response(refusal.status if refusal else 200)
            for name, text in refusal.metadata if refusal else ():
                self.send_header(name, text)
            self.send_header("Content-Type", "application/x-protobuf")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:  # The client gave up on a stalled request.
            self.close_connection = True

    def log_message(self, *arguments):
        pass
