"""Seeded clients, and the record of what they sent.

Each replica's client sends a burst of requests and then rests in proportion, which keeps the
fleet to about one core. The service that has the rush hour gets most of that, alike for all of its
replicas, and the others have a lull.
"""

import contextlib
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import httpx

from drill.fleet import Fleet, Replica
from drill.kinds import Service
from drill.schedule import RANKS
from tests.engines import traffic

_RUSH_CORES, _LULL_CORES = 0.8, 0.08  # for a whole service
_LONGEST_BURST = 1.5  # seconds that count. A slow replica's clients do not go away.
_TICK = 0.05
_OPENINGS = (
    "Der Zug nach Hamburg hatte Verspätung, und",
    "Le marché ouvre à sept heures, mais",
    "Вчера вечером пошёл снег, и",
    "SELECT name, count(*) FROM orders WHERE",
    "The committee said on Tuesday that the",
    "Scientists have long suspected that the wind",
    "When the baker sold her piano,",
)


@dataclass
class Request:
    id: str
    replica: str
    text: str  # its prompt, and then its answer too
    sent: float
    ended: float = math.inf
    status: int | None = None  # None if there was no answer


class Traffic:
    """A context manager. It follows the fleet as replicas come and go."""

    def __init__(self, fleet: Fleet, seed: int) -> None:
        self.rush: Service | None = None  # or all services have an equal share
        self.requests: list[Request] = []
        self._fleet, self._seed = fleet, seed
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._follow_fleet, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def of(self, replica: Replica) -> list[Request]:
        return [one for one in self.requests if one.replica == replica.name]

    def in_flight(self, replica: Replica) -> list[Request]:
        return [one for one in self.of(replica) if one.ended == math.inf]

    def _follow_fleet(self) -> None:
        known = set[Replica]()
        while not self._ended.wait(_TICK):
            for replica in set(self._fleet) - known:
                known.add(replica)
                threading.Thread(target=self._be_client, args=[replica], daemon=True).start()

    def _be_client(self, replica: Replica) -> None:
        rng, rested, took = random.Random(f"{self._seed} {replica.name}"), 0.0, 0.0
        with ThreadPoolExecutor(4) as pool:
            while not self._ended.wait(_TICK) and replica.server.process.poll() is None:
                began = time.monotonic()
                if replica.takes_traffic and began - rested >= took * self._rest(replica.service):
                    size = rng.choice([1, 1, 2, 2, 4] if replica.is_vllm else [1, 4, 4, 4])
                    seeds = [rng.getrandbits(48) for _ in range(size)]
                    list(pool.map(self._send, [replica] * size, seeds))
                    rested = time.monotonic()
                    took = min(rested - began, _LONGEST_BURST) * rng.uniform(0.6, 1.4)

    def _rest(self, service: Service) -> float:
        """How many times as long as it has worked a replica's client waits."""
        cores = _RUSH_CORES if service is self.rush else _LULL_CORES
        if self.rush is None:
            cores = (_RUSH_CORES + 2 * _LULL_CORES) / len(Service)
        return max(len(self._fleet.replicas[service]) * RANKS[service] / cores - 1, 0)

    def _send(self, replica: Replica, seed: int) -> None:
        rng, server = random.Random(seed), replica.server
        text = traffic.prompt(rng, shared_prefix=rng.random() < 0.15)
        if rng.random() < 0.5:
            text = f"{rng.randint(1900, 2030)}. {rng.choice(_OPENINGS)}"
        length = rng.randint(2, 16) if replica.is_vllm else rng.choice([8, 24, 50, 50, 56])
        body = {"max_tokens": length, "temperature": rng.choice([0, 0.7, 1])}
        roll, path, own = rng.random(), traffic.COMPLETE, body | {"prompt": text}
        if roll < 0.06:
            path, own = rng.choice(traffic.mistakes(server))
        elif roll > 0.8 and replica.is_vllm:
            path, own = traffic.CHAT, body | {"messages": [{"role": "user", "content": text}]}
        request = Request(f"r{seed:012x}", replica.name, text, time.time())
        self.requests.append(request)
        # A replica may die or hang, and the drill closes its client when it ends.
        with contextlib.suppress(httpx.HTTPError, StopIteration, RuntimeError):
            if 0.06 <= roll < 0.12 and replica.is_vllm:
                with server.streaming(text, request_id=request.id):
                    request.status = 200  # and the client goes away
            else:
                answer = server.post(path, request_id=request.id, **own)
                request.status, request.text = answer.status_code, text + answer.text
        request.ended = time.time()
