"""Seeded clients, and the record of what they sent.

A real replica has a GPU of its own. These share two cores, where any two that work at once really
slow each other down, so they take turns, each with a burst of requests. The service that has the
rush hour gets most of the turns, alike for all of its replicas, and the others have a lull.
"""

import contextlib
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Self

import httpx

from drill.fleet import Fleet, Replica
from drill.kinds import Service
from drill.schedule import RANKS
from tests.engines import traffic

_LULL_SHARE = 0.12  # of the turns
# All in seconds.
_LONGEST_TURN = 10  # after which the others go on beside a replica that hangs
_SPINNING = 1.1  # for which vLLM's ranks keep their cores busy after a step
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
        self.rush: Service | None = None  # or all replicas have an equal share
        self.requests: list[Request] = []
        self._fleet, self._seed = fleet, seed
        self._ended = threading.Event()
        self._served: dict[Replica, float] = {}  # when last

    def __enter__(self) -> Self:
        threading.Thread(target=self._take_turns, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def of(self, replica: Replica) -> list[Request]:
        return [one for one in self.requests if one.replica == replica.name]

    def in_flight(self, replica: Replica) -> list[Request]:
        return [one for one in self.of(replica) if one.ended == math.inf]

    def _take_turns(self) -> None:
        rng, last = random.Random(self._seed), None
        clients: dict[Replica, random.Random] = {}
        with ThreadPoolExecutor(64) as pool:
            while not self._ended.wait(_TICK):
                if not (replica := self._next(in_lull=rng.random() < _LULL_SHARE)):
                    continue
                if last and last is not replica and RANKS[last.service] > 1:
                    time.sleep(_SPINNING)
                last, self._served[replica] = replica, time.monotonic()
                own = clients.setdefault(replica, random.Random(f"{self._seed} {replica.name}"))
                size = own.choice([1, 1, 2, 2, 4] if replica.is_vllm else [1, 4, 8, 8])
                seeds = [own.getrandbits(48) for _ in range(size * replica.takes_traffic)]
                wait([pool.submit(self._send, replica, seed) for seed in seeds], _LONGEST_TURN)

    def _next(self, *, in_lull: bool) -> Replica | None:
        """A replica with several ranks needs both cores, so it has no turn in another's rush."""
        ready = [
            one
            for one in self._fleet
            if one.takes_traffic and one.server.process.poll() is None and not self.in_flight(one)
        ]
        if self.rush:
            others = [one for one in ready if one.service is not self.rush]
            rushed = [one for one in ready if one not in others]
            lulled = [one for one in others if RANKS[one.service] == 1]
            ready = lulled if in_lull or not rushed else rushed
        return min(ready, key=lambda one: self._served.get(one, 0), default=None)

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
