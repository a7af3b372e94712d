"""Starts and stops the agent: `init`, `flush`, `shutdown`, exit and fork."""

from __future__ import annotations

import atexit
import functools
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensortap._base import clock, context, env, redaction
from tensortap._base.guard import forward_warnings, guard
from tensortap._core import agent as _agent
from tensortap.integrations.process import excepthooks
from tensortap.logs import config, setup, standard
from tensortap.models.registry import registry
from tensortap.profiler.event import LEVEL_RULE, Event, end_open_events
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap._base.resource import Identity
    from tensortap._delivery.settings import Settings
    from tensortap._delivery.transport import Transport

_SHUTDOWN_TIME = 2.0
_STOPPING_TIME = 0.2  # The part of a shutdown's timeout that is kept for ending the threads.
_LONGEST_WAIT = 1e6  # Locks refuse an infinite timeout.

_lock = threading.RLock()
_identity: Identity | None = None
_transports: Mapping[str, Transport] = {}  # while `diverted`
_set_aside: list[_agent.Agent] = []
# A forked child must neither use nor finalise its parent's connections.
_inherited: list[_agent.Agent] = []


def init(
    *,
    service: str | None = None,
    endpoint: str | None = None,
    version: str | None = None,
    instance_id: str | None = None,
    resource: Mapping[str, object] | None = None,
    log_level: str | None = None,
    max_buffered_events: int | None = None,
    batch_size: int | None = None,
    flush_interval: float | None = None,
    sample_ratio: float | None = None,
    slow_request: float | None = None,
    log_events: bool | None = None,
    heartbeats: bool | None = None,
    live_settings: bool | None = None,
    stuck_step: float | None = None,
    token: str | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
    spool_bytes: int | None = None,
    redact: Iterable[str | re.Pattern[str]] | str | None = None,
) -> None:
    """Start the agent, in place of any that is running. This does not wait for the receiver.

    Arguments beat the OTEL_* and TENSORTAP_* variables. `version` is the service's, `instance_id`
    names this worker (a random id by default), and `resource` holds more attributes of it.

    Up to `max_buffered_events` wait, and go out in batches of `batch_size` within `flush_interval`
    seconds. `sample_ratio` is the share of ordinary traces to keep; one that fails, has an anomaly
    or lasts `slow_request` seconds is always kept. `log_events` also logs each event.

    `heartbeats` tell the collector that this worker lives, and bring back `live_settings`; both
    are on by default. A watched step is stuck after `stuck_step` seconds, or never if that is 0.

    `token` is the collector's ingest token. What cannot be sent waits in `spool_dir`, up to
    `spool_bytes`; 0 turns the spool off.

    What the regular expressions in `redact` match is never sent, and nor are common credentials.

    Raises ValueError, naming the setting, if one is invalid.
    """
    global _identity
    if not _transports and env.flag("OTEL_SDK_DISABLED", default=False):
        shutdown()
        return
    from tensortap._base.resource import detect_identity
    from tensortap._delivery.settings import read_settings

    settings = read_settings(
        endpoint=endpoint,
        in_memory=bool(_transports),
        max_buffered_events=max_buffered_events,
        batch_size=batch_size,
        flush_interval=flush_interval,
        sample_ratio=sample_ratio,
        slow_request=slow_request,
        log_events=log_events,
        heartbeats=heartbeats,
        live_settings=live_settings,
        stuck_step=stuck_step,
        token=token,
        spool_dir=spool_dir,
        spool_bytes=spool_bytes,
    )
    patterns = redaction.read_patterns(redact)
    env.flag("TENSORTAP_FAULTHANDLER", default=True)
    named = {
        names.SERVICE_NAME: service,
        names.SERVICE_VERSION: version,
        names.SERVICE_INSTANCE_ID: instance_id,
    }
    given = {key: str(value) for key, value in named.items() if value is not None}
    identity = detect_identity({**(resource or {}), **given})
    if settings.log_events:
        log_level = LEVEL_RULE if log_level is None else f"{LEVEL_RULE},{log_level}"
    with _lock:
        setup.activate(log_level)
        replaced = _agent.running
        _stop(_SHUTDOWN_TIME, replaced=True)
        _install()
        redaction.patterns = patterns
        clock.anchor()
        _identity = identity
        _start(settings, identity)
        _watch_forks()
        if replaced:
            replaced.successor = _agent.running
        excepthooks.install()


def flush(timeout: float = 5.0) -> bool:
    """Wait up to `timeout` seconds for the receiver to acknowledge everything recorded so far.

    Returns False if it did not, or if this agent has ever dropped a record. What is only in the
    spool is not acknowledged.
    """
    agent = _agent.running
    if agent is None:
        return True
    with guard:
        return agent.flush(time.monotonic() + min(timeout, _LONGEST_WAIT))
    return False


def shutdown(timeout: float = _SHUTDOWN_TIME) -> bool:
    """Flush and stop the agent, within `timeout` seconds. Returns what `flush` would.

    Open events end now. This also runs when the process exits, and when SIGTERM ends it.
    """
    if _is_inherited():
        return False
    timeout = min(max(0, timeout), _LONGEST_WAIT)
    deadline, lock = time.monotonic() + timeout, _lock
    if not lock.acquire(timeout=timeout):  # Another thread is at it, with more patience.
        return False
    try:
        return _stop(max(deadline - time.monotonic(), 0))
    finally:
        with guard:
            excepthooks.uninstall()
            setup.deactivate()
            if termination := sys.modules.get("tensortap.integrations.process.exit"):
                termination.uninstall()
        lock.release()


# Now, so that it runs after the exit handlers that the application registers, even before `init`.
atexit.register(shutdown)


def set_profiling(started: bool) -> None:
    with _lock:
        _agent.profiling = _agent.running if started else None


@contextmanager
def diverted(transports: Mapping[str, Transport]) -> Iterator[None]:
    """Set the running agent aside. Until the block ends, `init` sends to `transports`."""
    global _identity, _transports
    with _lock:
        agent, profiling, pid = _agent.running, _agent.profiling is not None, os.getpid()
        earlier = _identity, _transports, redaction.patterns
        restore_levels, restore_capture = config.checkpoint(), standard.checkpoint()
        if agent:
            agent.drain(time.monotonic() + _SHUTDOWN_TIME)
            _set_aside.append(agent)
        _use(None)
        _transports = transports
    try:
        yield
    finally:
        with _lock:
            shutdown()
            _identity, _transports, redaction.patterns = earlier
            restore_levels()
            if agent and pid == os.getpid():
                _set_aside.remove(agent)
                _use(agent, profiling=profiling)
                restore_capture()
                excepthooks.install()
                _watch_termination()


def _is_inherited() -> bool:
    """Native code forks without Python's hooks, so the agent and its spool are the parent's."""
    agent = _agent.running
    return agent is not None and agent.pid != os.getpid()


def _stop(timeout: float, *, replaced: bool = False) -> bool:
    deadline = time.monotonic() + timeout
    agent = _agent.running
    if agent is None:
        return True
    try:
        with guard:
            registry.inventory.leave()
        if not replaced:
            with guard:
                end_open_events(agent)
        return flush(max(deadline - min(_STOPPING_TIME, timeout / 2) - time.monotonic(), 0))
    finally:
        _use(None)
        with guard:
            agent.member.leave(deadline - min(_STOPPING_TIME, timeout) / 4)
        with guard:
            agent.stop(deadline)


def _use(agent: _agent.Agent | None, *, profiling: bool = True) -> None:
    _agent.running, _agent.profiling = agent, agent if profiling else None
    forward_warnings(agent.record_warning if agent else None)


def _start(
    settings: Settings, identity: Identity, *, profiling: bool = True, forked: bool = False
) -> None:
    from tensortap._delivery.pipeline import Pipeline

    pipeline = Pipeline(settings, identity.attributes(), _transports)
    agent = _agent.Agent(settings, pipeline, gpus=identity.gpus, forked=forked)
    _use(agent, profiling=profiling)
    agent.start()
    _watch_termination()
    # multiprocessing ends a forked child with os._exit, which skips atexit, and before that it
    # forgets the finalisers made so far.
    if util := sys.modules.get("multiprocessing.util"):
        _stop_with_multiprocessing(agent)
        util.register_after_fork(agent, _stop_with_multiprocessing)


def _watch_termination() -> None:
    with guard:
        from tensortap.integrations.process import exit

        if not _transports:
            exit.install(stop=shutdown, before_exec=_before_exec)


def _before_exec(timeout: float) -> Callable[[], None]:
    """The agent keeps running, since an exec may fail."""
    from tensortap._delivery.spool import crash

    if _is_inherited():
        return lambda: None
    flush(timeout)
    crash.expect_end(True)
    return functools.partial(crash.expect_end, False)


def _stop_with_multiprocessing(agent: _agent.Agent) -> None:
    from multiprocessing import parent_process, util

    if agent is _agent.running and parent_process() is not None:
        util.Finalize(None, shutdown, exitpriority=-100)


@functools.cache
def _install() -> None:
    context.connect(Event)


@functools.cache
def _watch_forks() -> None:
    """After `_termination` is imported, so that its hook runs in a child first."""
    os.register_at_fork(after_in_child=_start_in_child)


def _start_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    agent, profiling = _agent.running, _agent.profiling is not None
    _use(None)
    while _set_aside:
        _inherited.append(_set_aside.pop())
    if agent and _identity:
        _inherited.append(agent)
        with guard:
            agent.abandon()
            _start(agent.settings, _identity, profiling=profiling, forked=True)
