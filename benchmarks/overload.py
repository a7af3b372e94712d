"""The peak memory of a collector that is sent 200 requests of 3 MB at once. Needs Linux.

Senders retry as OTLP says. Spans in protobuf must all get through, and be stored. JSON and batches
of nothing but errors take minutes to, so those floods are cut short once some have been accepted.
The peak is the collector's own resident set, without Redis.
"""

import asyncio
import contextlib
import json
import random
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import httpx

from benchmarks import traffic
from benchmarks.report import Result, print_table
from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_collector.otlp.json import to_json
from tests.support.collector import running_collector

REQUESTS, CONNECTIONS, SIZE = 200, 20, 3 << 20
LIMIT_MB, LIMIT_SECONDS = 400, 300
FLOODS = (  # with how many requests to wait for
    (Signal.TRACES, "gRPC", REQUESTS),
    (Signal.TRACES, "HTTP", REQUESTS),
    (Signal.TRACES, "HTTP as JSON", 4),
    (Signal.LOGS, "gRPC", 2),
)


def bodies(signal: Signal, transport: str) -> tuple[list[bytes], int]:
    """All different, so that none is dropped as a repeat, and the number of records in each."""
    build = traffic.spans if signal is Signal.TRACES else traffic.error_logs

    def encode(records: int) -> bytes:
        data = build(records, random.Random(1))
        if transport.endswith("JSON"):
            return json.dumps(to_json(signal.request_type.FromString(data))).encode()
        return data

    body = encode(records := 1000 * SIZE // len(encode(1000)))
    return [body.replace(b"worker-", b"w%05d-" % n, 1) for n in range(REQUESTS)], records


async def flood(
    collector: Any, signal: Signal, transport: str, requests: list[bytes], *, enough: int
) -> int:
    """Send until `enough` have been accepted, and return how many attempts were turned away."""
    retries = 0
    options = [("grpc.use_local_subchannel_pool", 1)]  # a connection each
    channels = [grpc.aio.insecure_channel(collector.grpc, options) for _ in range(CONNECTIONS)]
    media_type = "application/json" if transport.endswith("JSON") else "application/x-protobuf"
    tls = httpx.create_ssl_context()  # unused, but slow to make for each client

    async def attempt(number: int) -> str:
        if transport != "gRPC":
            # A client each, since httpx's pool takes quadratic time over its connections.
            async with httpx.AsyncClient(verify=tls, timeout=None, trust_env=False) as client:
                url, headers = f"{collector.url}/v1/{signal}", {"content-type": media_type}
                reply = await client.post(url, content=requests[number], headers=headers)
            return str(reply.status_code)
        export: Any = channels[number % CONNECTIONS].unary_unary(f"/{SERVICES[signal].name}/Export")
        try:
            await export(requests[number])
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"

    async def send(number: int) -> None:
        nonlocal retries
        while (outcome := await attempt(number)) not in ("200", "OK"):
            if outcome not in ("503", "UNAVAILABLE"):
                raise RuntimeError(f"a request was refused for good, with {outcome}")
            retries += 1
            await asyncio.sleep(random.uniform(1, 2))

    sending = [asyncio.create_task(send(number)) for number in range(REQUESTS)]
    try:
        finishing = asyncio.as_completed(sending, timeout=LIMIT_SECONDS)
        for _ in range(enough):
            await next(finishing)
    finally:
        for task in sending:
            task.cancel()
        await asyncio.gather(*sending, return_exceptions=True)
        for channel in channels:
            await channel.close(None)
    return retries


def megabytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 // 10**6


def measure(signal: Signal, transport: str, enough: int) -> Result:
    requests, records = bodies(signal, transport)
    with contextlib.redirect_stdout(sys.stderr), running_collector() as collector:
        idle, began = megabytes(collector.process.pid, "VmRSS"), time.monotonic()
        retries = asyncio.run(flood(collector, signal, transport, requests, enough=enough))
        seconds, peak = time.monotonic() - began, megabytes(collector.process.pid, "VmHWM")
        stored = collector.metric("tensortap_receive_items_total", outcome="stored")
    if not enough * records <= stored <= REQUESTS * records:
        raise RuntimeError(f"{stored} records were stored, after {enough} requests of {records}")
    kind = "spans" if signal is Signal.TRACES else "error logs"
    return Result(
        *(f"collector's peak memory, {REQUESTS} x 3 MB of {kind} over {transport}", "MB", peak),
        limit=LIMIT_MB,
        note=f"{enough} accepted in {seconds:.0f} s, with {retries} retries; {idle} MB when idle.",
    )


def run() -> Iterator[Result]:
    for each in FLOODS:
        yield measure(*each)


if __name__ == "__main__":
    print_table(run())
