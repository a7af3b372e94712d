"""Sends heartbeats from a thread of its own, and hands on the settings that come back."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from google.protobuf.message import DecodeError

from tensortap._guard import guard
from tensortap.delivery.attempts import Attempts
from tensortap.delivery.destination import Destination
from tensortap.delivery.transport import Accepted, Refused, Transport, transport_to
from tensortap.fleet.state import State
from tensortap_proto.fleet_pb2 import Heartbeat, HeartbeatReply, Setting

_USUAL_INTERVAL = 10.0  # until a reply says otherwise
_SHORTEST, _LONGEST = 0.05, 3600.0
_ASKED_GAP = 0.5  # between heartbeats that were asked for
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 4.0  # After an outage, a collector waits only 5 s more.
_ABSENT_INTERVAL = 300.0  # The receiver may yet be replaced by one that has the service.
_GOODBYE_TIME, _DOUBTFUL_GOODBYE_TIME = 1.0, 0.25


class Heartbeats:
    """They go to the first of `destinations` that has the Fleet service.

    None is sent until `is_worker` returns True or `wanted` is set, which asks for one at once.
    """

    def __init__(
        self,
        destinations: Iterable[Destination],
        state: State,
        *,
        is_worker: Callable[[], bool],
        on_settings: Callable[[Sequence[Setting]], None],
        before_sending: Callable[[Heartbeat], None],
    ) -> None:
        self.wanted = threading.Event()
        self.began = threading.Event()
        self._tried = threading.Event()
        self._state, self._is_worker, self._on_settings = state, is_worker, on_settings
        self._transports = list(map(transport_to, destinations))
        self._before_sending = before_sending
        self._has_left = False
        self._interval, self._backoff = _USUAL_INTERVAL, _FIRST_BACKOFF
        self._absent = self._failing = False
        self._jitter = random.Random()
        self._thread = threading.Thread(target=self._run, name="tensortap-heartbeat", daemon=True)
        self._leaving = threading.Event()
        self._attempts = Attempts(self._disconnect)

    def start(self) -> None:
        self._thread.start()

    def leave(self, deadline: float) -> None:
        """Say goodbye, if that can be done by `deadline`."""
        self._leaving.set()
        self.wanted.set()
        patience = _DOUBTFUL_GOODBYE_TIME if self._failing else _GOODBYE_TIME
        self._thread.join(max(min(deadline - time.monotonic(), patience), 0))

    def stop(self, deadline: float) -> None:
        self._leaving.set()
        self._attempts.stop(deadline)
        self.wanted.set()
        self._thread.join(max(deadline - time.monotonic(), 0))

    def may_reach_collector(self, deadline: float) -> bool:
        """False once the receiver is known to be another. Waits for the first attempt's answer."""
        if self.began.is_set() or self._is_worker():
            self._tried.wait(max(deadline - time.monotonic(), 0))
        return not self._absent

    def unsent_goodbye(self) -> bytes | None:
        """After `stop`, return the goodbye that a collector may still be waiting for."""
        if self._has_left or self._absent or not self.began.is_set():
            return None
        return self._state.heartbeat(goodbye=True).SerializeToString()

    def _run(self) -> None:
        while not (self._is_worker() or self.wanted.wait(_ASKED_GAP)):
            pass
        if not self._leaving.is_set() or self._is_worker():
            self.began.set()
            while not self._leaving.is_set():
                self.wanted.clear()
                self._rest(self._attempt(goodbye=False))
            if not self._absent:
                self._attempt(goodbye=True)
        with self._attempts.one():
            self._disconnect()

    def _rest(self, seconds: float) -> None:
        # To ask changes nothing while nobody answers.
        gap = seconds if self._absent or self._failing else min(seconds, _ASKED_GAP)
        if not self._leaving.wait(gap):
            self.wanted.wait(seconds - gap)

    def _attempt(self, *, goodbye: bool) -> float:
        """Return the seconds until the next."""
        with self._attempts.one() as allowed:
            if not allowed:
                return 0
            seconds = self._interval
            with guard:
                seconds = self._beat(goodbye)
            self._tried.set()
        return seconds * self._jitter.uniform(0.9, 1)  # Workers that began together drift apart.

    def _beat(self, goodbye: bool) -> float:
        heartbeat = self._state.heartbeat(goodbye=goodbye)
        payload = heartbeat.SerializeToString()
        if not goodbye:
            self._before_sending(heartbeat)
        for transport in tuple(self._transports):
            outcome = transport.send(payload)
            if isinstance(outcome, Accepted) and (reply := _read(outcome.body)) is not None:
                self._absent, self._failing, self._backoff = False, False, _FIRST_BACKOFF
                self._has_left = goodbye
                self._prefer(transport)
                if self._state.acknowledge(heartbeat, wanted=reply.wanted_digests):
                    self.wanted.set()
                if not goodbye:
                    self._on_settings(reply.settings)
                seconds = reply.interval_millis / 1000 or _USUAL_INTERVAL
                self._interval = min(max(seconds, _SHORTEST), _LONGEST)
                return self._interval
            # A proxy may answer "not found" while a collector that has answered before restarts.
            unknown = isinstance(outcome, Accepted) or (
                isinstance(outcome, Refused) and outcome.unknown_method
            )
            if self._state.acknowledged or not unknown:
                backoff, self._backoff = self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF)
                self._absent, self._failing = False, True
                self._transports = [*self._transports[1:], self._transports[0]]
                return min(backoff, self._interval)
            transport.disconnect()
        self._absent = True
        return _ABSENT_INTERVAL

    def _prefer(self, transport: Transport) -> None:
        others, self._transports = self._transports, [transport]
        for other in others:
            if other is not transport:
                other.disconnect()

    def _disconnect(self) -> None:
        for transport in self._transports:
            transport.disconnect()


def _read(body: bytes) -> HeartbeatReply | None:
    try:
        return HeartbeatReply.FromString(body)
    except DecodeError:  # Some servers answer any path with a page.
        return None
