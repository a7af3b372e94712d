"""Puts an incident's fault into its victim, and takes it out again."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from drill.fleet import Fleet, Replica
from drill.issues import Api
from drill.kinds import Family, Inside, Locked, Neighbours, Restart, Signal
from drill.schedule import Incident
from drill.traffic import Traffic
from tests.support.collector import wait_for

_UNDER_WAY = 0.4  # seconds, after which a request has reached the model
_TICK = 0.02  # seconds
_SPINNER = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"


@dataclass(frozen=True)
class Planted:
    victim: Replica
    at: float  # For a replica that starts with its fault, when it began to serve.


@contextlib.contextmanager
def planted(incident: Incident, fleet: Fleet, traffic: Traffic, api: Api) -> Iterator[Planted]:
    """After an exception in the block, it only lets go, since the fleet is about to be killed."""
    victim, fault = fleet.replicas[incident.kind.service][incident.victim], incident.fault
    on_rank = () if incident.rank is None else ("on_rank", incident.rank)
    with contextlib.ExitStack() as outside:
        match fault:
            case Inside(call):
                victim.server.plant(*on_rank, *call)
            case Locked(call):
                lock = outside.enter_context(tempfile.NamedTemporaryFile())
                fcntl.flock(lock, fcntl.LOCK_EX)
                victim.server.plant(*on_rank, *call, lock.name)
            case Signal(name):
                pid = api.model_process(victim, incident.rank)
                _await_request(victim, traffic)
                os.kill(pid, signal.Signals[name])
                if not incident.kind.is_fatal:
                    outside.callback(os.kill, pid, signal.SIGCONT)
            case Neighbours(count):
                pid = api.model_process(victim, incident.rank)
                outside.enter_context(_crowded(pid, count, lambda: bool(traffic.in_flight(victim))))
            case Restart(call, version):
                victim = fleet.replace(incident.victim, *call, version=version)
        yield Planted(victim, time.time())
    if isinstance(fault, Restart) or (incident.kind.is_fatal and not victim.is_vllm):
        fleet.replace(incident.victim)
    elif incident.kind.is_fatal:
        fleet.stop(victim)
        fleet.replicas[victim.service].remove(victim)
    elif isinstance(fault, Inside | Locked):
        victim.server.plant("remove_hooks")
        if victim.is_vllm and incident.kind.family in (Family.NON_FINITE, Family.WRONG):
            _clean_caches(victim, traffic)


def _await_request(victim: Replica, traffic: Traffic) -> None:
    """So that a signal meets a step, as the faults inside the model do."""

    def is_under_way() -> bool:
        return any(time.time() - one.sent > _UNDER_WAY for one in traffic.in_flight(victim))

    wait_for(is_under_way, timeout=150)


def _clean_caches(victim: Replica, traffic: Traffic) -> None:
    """vLLM empties its prefix cache only while it has no requests."""
    victim.takes_traffic = False
    wait_for(lambda: not traffic.in_flight(victim), timeout=150)
    victim.server.plant("clean_caches")
    victim.server.client.post("/reset_prefix_cache").raise_for_status()
    victim.takes_traffic = True


@contextlib.contextmanager
def _crowded(pid: int, neighbours: int, has_turn: Callable[[], bool]) -> Iterator[None]:
    """The neighbours run only in the victim's turns, or they would really slow its peers too.

    The scheduler shares a core out by session, so each neighbour has one, like the victim.
    """
    cores, ended = os.sched_getaffinity(pid), threading.Event()
    spinners: list[subprocess.Popen[bytes]] = []

    def follow_turns() -> None:
        while not ended.wait(_TICK):
            for spinner in spinners:
                spinner.send_signal(signal.SIGCONT if has_turn() else signal.SIGSTOP)

    with contextlib.ExitStack() as stack:
        for _ in range(neighbours):
            command = [sys.executable, "-c", _SPINNER]
            spinners.append(stack.enter_context(subprocess.Popen(command, start_new_session=True)))
            stack.callback(spinners[-1].kill)
            _confine(spinners[-1].pid, {max(cores)})
        stack.enter_context(ThreadPoolExecutor(1)).submit(follow_turns)
        stack.callback(ended.set)
        stack.callback(_confine, pid, cores)
        _confine(pid, {max(cores)})
        yield


def _confine(pid: int, cores: set[int]) -> None:
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
