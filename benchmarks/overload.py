"""The peak memory of a collector that is sent 200 requests of 3 MB at once. Needs Linux.

Senders retry as OTLP says until every request is accepted, or for `--seconds`.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import grpc
import httpx
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tensortap_collector.batch import Request, Signal
from tensortap_collector.otlp_json import to_json
from tensortap_collector.otlp_services import SERVICES

REQUESTS, CONNECTIONS, SIZE = 200, 20, 3 << 20
_ATTRIBUTES = {"request.id": "r-81234", "tensortap.category": "op", "model": "llm", "rank": "3"}


def spans(count: int) -> Request:
    request = ExportTraceServiceRequest()
    added, now = request.resource_spans.add().scope_spans.add().spans, time.time_ns()
    for number in range(count):
        if number % 32 == 0:
            trace_id = os.urandom(16)
        span = added.add(name=f"op{number % 20}", trace_id=trace_id, span_id=os.urandom(8))
        span.start_time_unix_nano, span.end_time_unix_nano = now + number, now + 2 * number
        for key, value in _ATTRIBUTES.items():
            span.attributes.add(key=key).value.string_value = value
    return request


def errors(count: int) -> Request:
    request = ExportLogsServiceRequest()
    added, now = request.resource_logs.add().scope_logs.add().log_records, time.time_ns()
    for number in range(count):
        record = added.add(time_unix_nano=now + number, severity_number=17)
        record.body.string_value = f"RuntimeError: CUDA out of memory on device {number % 8}"
        for key, value in _ATTRIBUTES.items():
            record.attributes.add(key=key).value.string_value = value
    return request


def bodies(records: str, transport: str) -> list[bytes]:
    """All different, so that none is dropped as a repeat."""
    build = {"spans": spans, "errors": errors}[records]

    def encode(request: Request) -> bytes:
        if transport == "json":
            return json.dumps(to_json(request)).encode()
        return request.SerializeToString()

    body = encode(build(1000 * SIZE // len(encode(build(1000)))))
    return [body.replace(b"r-81234", b"r-%05d" % number, 1) for number in range(REQUESTS)]


async def flood(
    addresses: tuple[str, ...], signal: Signal, transport: str, requests: list[bytes], seconds: int
) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    channels = [grpc.aio.insecure_channel(addresses[0], own_connection) for _ in range(CONNECTIONS)]
    media_type = "application/json" if transport == "json" else "application/x-protobuf"
    tls = httpx.create_ssl_context()  # unused, but slow to make for each client

    async def attempt(number: int) -> str:
        if transport != "grpc":
            # A client each, since httpx's pool takes quadratic time over its connections.
            async with httpx.AsyncClient(verify=tls, timeout=None, trust_env=False) as client:
                url, headers = f"{addresses[1]}/v1/{signal}", {"content-type": media_type}
                reply = await client.post(url, content=requests[number], headers=headers)
            return str(reply.status_code)
        export: Any = channels[number % CONNECTIONS].unary_unary(f"/{SERVICES[signal].name}/Export")
        try:
            await export(requests[number])
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"

    async def send(number: int) -> None:
        while True:
            outcomes[outcome := await attempt(number)] += 1
            if outcome not in ("503", "UNAVAILABLE"):
                return
            await asyncio.sleep(1)

    sending = [asyncio.create_task(send(number)) for number in range(REQUESTS)]
    done, unfinished = await asyncio.wait(sending, timeout=seconds)
    for task in unfinished:
        task.cancel()
    for task in done:
        task.result()
    return outcomes


def megabytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 // 10**6


def measure(records: str, transport: str, seconds: int) -> None:
    requests = bodies(records, transport)
    signal = Signal.TRACES if records == "spans" else Signal.LOGS
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tensortap_collector", "collector", "--data-dir", folder]
        command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as collector:
            try:
                assert collector.stdout
                ready = collector.stdout.readline()
                addresses = re.findall(r"gRPC on (\S+), HTTP on (\S+)", ready)[0]
                idle = megabytes(collector.pid, "VmRSS")
                outcomes = asyncio.run(flood(addresses, signal, transport, requests, seconds))
                peak = megabytes(collector.pid, "VmHWM")
            finally:
                collector.terminate()
    print(f"{records} over {transport}: idle {idle} MB, peak {peak} MB, answers {dict(outcomes)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", nargs="+", default=["spans", "errors"])
    parser.add_argument("--over", nargs="+", default=["grpc", "http", "json"])
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    for kind in options.records:
        for way in options.over:
            measure(kind, way, options.seconds)
