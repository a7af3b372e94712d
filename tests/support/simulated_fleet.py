"""A seeded fleet of simulated workers that talks to a real collector over gRPC.

    with SimulatedFleet(collector.grpc, size=200, seed=1) as fleet:
        fleet.run(rounds=4)
        planted = plant_faults(fleet)  # from simulated_events
        fleet.run(rounds=4)

The seed fixes everything but the times. Nothing is sent except inside `round` and `run`.
"""

import random
import time
from collections import Counter, deque

import grpc

from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_proto.fleet_pb2 import DESCRIPTOR, HeartbeatReply
from tests.support.simulated_worker import Deployment, SimulatedWorker

MAIN = Deployment()
NEXT = Deployment(version="2")
SHARDED = Deployment(service="llm-large", shards=4)
BEAT = f"/{DESCRIPTOR.services_by_name['Fleet'].full_name}/Beat"
_IN_FLIGHT = 16
_CALL_SECONDS = 60


class SimulatedFleet:
    """Sends for its workers. `sent` counts the acknowledged "spans", "logs" and "heartbeats"."""

    def __init__(self, address, *, size=200, seed=0, workers=None):
        self.chance = random.Random(seed)
        self.workers = workers or [
            SimulatedWorker(n, deployment_of(n, size), seed) for n in range(size)
        ]
        self.sent = Counter()
        self._free = self.chance.sample(self.workers, len(self.workers))
        self._channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
        self._beat = self._channel.unary_unary(BEAT, None, HeartbeatReply.FromString)
        self._export = {
            signal: self._channel.unary_unary(f"/{service.name}/Export")
            for signal, service in SERVICES.items()
        }
        self._calls = deque()
        self._interval = self._next_round = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    def pick(self, count=1, deployment=MAIN):
        """Workers that no earlier call has returned, so that no two scenarios share a worker."""
        picked = [worker for worker in self._free if self._runs(worker, deployment)][:count]
        assert len(picked) == count, "the fleet is too small for this scenario"
        self._free = [worker for worker in self._free if worker not in picked]
        return picked

    def pick_replica(self):
        """Like `pick`, for all the ranks of one copy of the split model."""
        free = Counter(worker.replica for worker in self._free if worker.replica)
        ((replica, ranks),) = free.most_common(1)
        assert ranks == SHARDED.shards, "the fleet is too small for this scenario"
        self._free = [worker for worker in self._free if worker.replica != replica]
        return [worker for worker in self.workers if worker.replica == replica]

    def live(self, deployment=MAIN):
        return [w for w in self.workers if w.alive and self._runs(w, deployment)]

    def run(self, *, rounds, traffic=True):
        for _ in range(rounds):
            self.round(traffic=traffic)

    def round(self, *, traffic=True):
        """Each live worker ends a window and sends a heartbeat, at the pace the collector sets.

        Without `traffic`, a window's spans and logs stay unsent. It returns when all is
        acknowledged, and raises if anything is refused.
        """
        time.sleep(max(0, self._next_round - time.monotonic()))
        start = time.monotonic()
        for worker in self.workers:
            if worker.alive:
                self._act(worker, traffic)
        self._finish_calls()
        self._next_round = start + self._interval

    def _act(self, worker, traffic):
        logs, spans = len(worker.logs), len(worker.spans)
        if worker.serving:
            worker.serve()
        if not traffic:
            del worker.logs[logs:], worker.spans[spans:]
        self._export_records(worker)
        self._call(self._beat, worker.heartbeat(), worker, {"heartbeats": 1})
        worker.alive = not worker.leaving

    def _export_records(self, worker):
        items = {
            Signal.LOGS: {"logs": len(worker.logs)},
            Signal.TRACES: {"spans": len(worker.spans)},
        }
        if worker.logs or worker.spans:
            for signal, request in worker.take_batches():
                self._call(self._export[signal], request, worker, items[signal])

    def _call(self, method, message, worker, items):
        if len(self._calls) == _IN_FLIGHT:
            self._finish_call()
        future = method.future(message.SerializeToString(), timeout=_CALL_SECONDS)
        self._calls.append((future, worker, items))

    def _finish_calls(self):
        while self._calls:
            self._finish_call()

    def _finish_call(self):
        future, worker, items = self._calls.popleft()
        if isinstance(reply := future.result(), HeartbeatReply):
            self._interval = reply.interval_millis / 1000
            worker.sent_digests -= set(reply.wanted_digests)
        self.sent.update(items)

    @staticmethod
    def _runs(worker, deployment):
        return (worker.service, worker.version) == (deployment.service, deployment.version)


def deployment_of(number, size):
    """The last 12% of the hosts serve a split model. Of the rest, a tenth have version 2."""
    if number >= size * 0.88:
        return SHARDED
    return NEXT if number % 10 == 9 else MAIN
