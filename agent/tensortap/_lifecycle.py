"""Starts and stops the agent: `init`, `flush`, `shutdown`, exit and fork."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tensortap import _agent, _environment, _guard
from tensortap._guard import guard
from tensortap.profiler import clock, context
from tensortap.profiler.event import Event
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap._resource import Identity
    from tensortap._settings import Settings

_STOPPING_TIME = 0.2  # The part of a shutdown's timeout that is kept for ending the threads.
_LONGEST_WAIT = 1e6  # Locks refuse an infinite timeout.

_lock = threading.RLock()
_identity: Identity | None = None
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
) -> None:
    """Start the agent, in place of any that is running. This does not wait for the receiver.

    Arguments beat the OTEL_* and TENSORTAP_* variables. `version` is the service's, `instance_id`
    names this worker (a random id by default), and `resource` holds more attributes of it.
    Raises ValueError, naming the setting, if one is invalid.
    """
    global _identity
    if _environment.flag("OTEL_SDK_DISABLED", default=False):
        shutdown()
        return
    from tensortap._resource import detect_identity
    from tensortap._settings import read_settings

    settings = read_settings(endpoint=endpoint, log_level=log_level)
    named = {
        names.SERVICE_NAME: service,
        names.SERVICE_VERSION: version,
        names.SERVICE_INSTANCE_ID: instance_id,
    }
    given = {key: str(value) for key, value in named.items() if value is not None}
    identity = detect_identity({**(resource or {}), **given})
    with _lock:
        shutdown()
        _install()
        clock.anchor()
        _identity = identity
        _start(settings, identity)


def flush(timeout: float = 5.0) -> bool:
    """Wait up to `timeout` seconds for the receiver to acknowledge everything recorded so far.

    Returns False if it did not, or if records were dropped since the previous flush.
    """
    agent = _agent.running
    if agent is None:
        return True
    with guard:
        return agent.flush(time.monotonic() + min(timeout, _LONGEST_WAIT))
    return False


def shutdown(timeout: float = 2.0) -> bool:
    """Flush and stop the agent, within `timeout` seconds. Returns what `flush` would.

    This also runs when the process exits.
    """
    deadline = time.monotonic() + min(timeout, _LONGEST_WAIT)
    with _lock:
        agent = _agent.running
        if agent is None:
            return True
        try:
            return flush(max(timeout - _STOPPING_TIME, timeout / 2))
        finally:
            _agent.running = _guard.forward_warning = None
            with guard:
                agent.pipeline.stop(deadline)


def _start(settings: Settings, identity: Identity) -> None:
    from tensortap.delivery.pipeline import Pipeline

    pipeline = Pipeline(settings, identity.attributes(), tick=_agent.tick_sources)
    agent = _agent.running = _agent.Agent(settings, pipeline)
    _guard.forward_warning = agent.record_warning
    pipeline.start()
    # multiprocessing ends a forked child with os._exit, which skips atexit, and before that it
    # forgets the finalisers made so far.
    if util := sys.modules.get("multiprocessing.util"):
        _stop_with_multiprocessing(agent)
        util.register_after_fork(agent, _stop_with_multiprocessing)


def _stop_with_multiprocessing(agent: _agent.Agent) -> None:
    from multiprocessing import parent_process, util

    if agent is _agent.running and parent_process() is not None:
        util.Finalize(None, shutdown, exitpriority=-100)


@functools.cache
def _install() -> None:
    context.connect(Event)
    atexit.register(shutdown)
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_start_in_child
    )


def _before_fork() -> None:
    if agent := _agent.running:
        with guard:
            agent.pipeline.pause()


def _after_fork_in_parent() -> None:
    if agent := _agent.running:
        with guard:
            agent.pipeline.resume()


def _start_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    agent, _agent.running = _agent.running, None
    if agent and _identity:
        _inherited.append(agent)
        with guard:
            _start(agent.settings, _identity)
