"""gRPC servers around the product: the export destination, and a proxy that loses answers."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.otlp_sink import attributes


class _GrpcServer(grpc.GenericRpcHandler):
    def __init__(self, address):
        self.grpc = address
        self._lock = threading.Lock()
        self._server = None

    def service(self, call):
        return grpc.unary_unary_rpc_method_handler(partial(self._serve, call.method))

    def start(self):
        self._pool = ThreadPoolExecutor(64)
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 32 << 20)]
        self._server = grpc.server(self._pool, [self], options=options)
        self._server.add_insecure_port(self.grpc)
        self._server.start()

    def stop(self):
        if self._server:
            self._server.stop(0).wait()
            self._pool.shutdown()
            self._server = None


class Destination(_GrpcServer):
    """Counts each record that is exported to it.

    It takes `delay` seconds over a request. While `stalled`, it keeps nothing and does not answer.
    """

    def __init__(self, address):
        super().__init__(address)
        self.delay, self.stalled = 0, False
        self.stalled_requests = 0
        self._arrivals = {"spans": Counter(), "logs": Counter()}

    def arrivals(self, kind):
        """How often each record came: by (origin, number), or by its bytes if it has neither."""
        with self._lock:
            return self._arrivals[kind].copy()

    def _serve(self, method, payload, context):
        if self.stalled:
            with self._lock:
                self.stalled_requests += 1
            while self.stalled and context.is_active():
                time.sleep(0.05)
            context.abort(grpc.StatusCode.UNAVAILABLE, "stalled")
        time.sleep(self.delay)
        if "TraceService" in method:
            groups = ExportTraceServiceRequest.FromString(payload).resource_spans
            kind, records = "spans", [r for g in groups for s in g.scope_spans for r in s.spans]
        else:
            groups = ExportLogsServiceRequest.FromString(payload).resource_logs
            kind, records = "logs", [r for g in groups for s in g.scope_logs for r in s.log_records]
        with self._lock:
            self._arrivals[kind].update(map(_identity, records))
        return b""


def _identity(record):
    found = attributes(record)
    return (found["origin"], found["number"]) if "origin" in found else record.SerializeToString()


class LossyProxy(_GrpcServer):
    """Forwards every call. While `losing`, half of the acknowledgements become failures."""

    def __init__(self, address, upstream, chance):
        super().__init__(address)
        self.losing, self.lost = False, 0
        self._upstream, self._chance = upstream, chance

    def _serve(self, method, payload, context):
        with grpc.insecure_channel(self._upstream, [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                answer = channel.unary_unary(method)(payload, timeout=30)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())
        with self._lock:
            if self.losing and method.endswith("/Export") and self._chance.random() < 0.5:
                self.lost += 1
                context.abort(grpc.StatusCode.UNAVAILABLE, "the acknowledgement was lost")
        return answer
