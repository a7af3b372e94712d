"""A load that writes to every part of the store, as a varied fleet would."""

import contextlib
import random

from tensortap_collector.store import StoreFull
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Layer
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import anomaly, bulky_span, error, exception, log, span, tensor, window
from tests.support.heartbeats import heartbeat, model


async def mixed_load(api, n, *, scale=1):
    """Round `n`, from a new worker. What the store has no room for is left out."""
    rng, worker, fleet = random.Random(n), f"worker-{n}", api.store.fleet
    traces = [n * 10_000 + k + 1 for k in range(20 * scale)]
    failure = {names.FINGERPRINT: f"f{n % 50}", names.REQUEST_ID: f"request-{n}"}
    layers = [Layer(name=f"h.{k}", rms=[rng.random() for _ in range(8)]) for k in range(24)]
    held = model(*(rng.getrandbits(64) for _ in range(50)), layers=layers)

    async def discard(payload):
        pass

    for records in (
        [span(trace=trace) for trace in traces],
        [bulky_span(rng.randrange(6_000 * scale))],
        [log(f"line {k}", trace=trace) for k, trace in enumerate(traces)],
        [error(trace=traces[0], attributes=failure)],
        [span(trace=traces[1], events=[exception()])],
        [window(tensor("h.0", max=rng.random())), anomaly("x", block=f"h.{n % 20}")],
    ):
        with contextlib.suppress(StoreFull):
            await api.send(*records, worker=worker, resource={names.HOST_NAME: f"host-{n // 8}"})
    with contextlib.suppress(StoreFull):
        beat = heartbeat(worker, models=[held], goodbye=n % 3 == 0)
        await fleet.heartbeats.add(
            Worker(service="llm", id=worker), beat, interval=1000, collector="c"
        )
    await fleet.parameters.offer(held.weights, trust_seconds=0)
    with contextlib.suppress(StoreFull):
        await fleet.coordination.report_once(worker, rng.randbytes(300), discard)
    await api.store.webhooks.queue(["http://hooks.test/a"])
