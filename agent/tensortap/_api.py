"""`init` and `shutdown`: builds an `Agent`, wires every layer to it, and hooks the process.

A forked child starts its own agent before `fork` returns. That lengthens the moment in which a new
gunicorn worker misses a SIGTERM, and gunicorn then kills the idle worker after its graceful
timeout. A child that is forked while another thread is in `init` has to call `init` itself. Native
code, and `subprocess` with `user`, `group` or `extra_groups`, fork without Python's hooks, so their
child has no working agent.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tensortap._base import clock, context, env, forks, redaction, values
from tensortap._base.guard import guard
from tensortap._base.isolation import signals_blocked
from tensortap._core import agent as agents
from tensortap._core.agent import LONGEST_WAIT, Agent, Config, flush
from tensortap._core.models import Watched, registry
from tensortap._core.timings import Timer
from tensortap.integrations import Integration, read_enabled
from tensortap.integrations.collectives import torch_collectives
from tensortap.integrations.process import check_environment, excepthooks, exit, is_spawned, logging
from tensortap.logs import config as log_config
from tensortap.profiler.event import LEVEL_RULE, Event
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap._delivery.transport import Transport
    from tensortap.fleet.live_settings import StepProfile

__all__ = [
    "activate",
    "flush",
    "identify",
    "init",
    "init_at_startup",
    "reinstall_integrations",
    "shutdown",
    "use_transports",
]

_SHUTDOWN_TIME = 2.0
# What is sent to memory ends with the process in any case.
_NOT_IN_MEMORY = frozenset({"sigterm", "os_exit", "exec"})

_lock = threading.RLock()  # held while an agent starts or stops
_stopper: int | None = None  # the thread that is shutting the agent down
_transports: Mapping[str, Transport] = {}
_spawned_by: int | None = None  # set while `init_at_startup` runs in a child of `multiprocessing`
# A forked child must neither use nor finalise its parent's connections.
_inherited: list[Agent] = []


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
    disabled_integrations: Iterable[str] | str | None = None,
) -> None:
    """Start the agent, in place of any that is running. This does not wait for the receiver.

    Arguments beat the OTEL_* and TENSORTAP_* variables. Times are in seconds. Raises ValueError,
    naming the setting, if one is invalid.

    service: the service's name. Issues are grouped within a service.
    endpoint: the receiver, as HOST:PORT, a URL or `unix:PATH`.
    version: the service's version.
    instance_id: this worker's id; by default its host, its pid and a random part.
    resource: more attributes of this worker, which beat those that are detected.
    log_level: the lowest level to record, also by category, as in `info,kv.*=verbose`.
    max_buffered_events: how many spans may wait to be encoded.
    batch_size: how many spans go in a batch.
    flush_interval: how long a span waits for its batch. Errors do not wait.
    sample_ratio: the share of ordinary traces to keep. Failed ones are always kept.
    slow_request: a trace that lasts this long is always kept.
    log_events: also log each event, at `verbose`, in a category such as `Profiler.op`.
    heartbeats: tell the collector that this worker lives.
    live_settings: obey `tensortap set`.
    stuck_step: any step that lasts this long is stuck; 0 for never.
    token: the collector's ingest token.
    spool_dir: where unsent batches wait; by default under `XDG_STATE_HOME` or `~/.local/state`.
    spool_bytes: the spool's size for each process; 0 turns off the spool and crash reports.
    redact: regular expressions for text that is never sent, beside common credentials.
    disabled_integrations: hooks into the process to leave out, of `logging`, `excepthook`,
        `threading`, `asyncio`, `multiprocessing`, `atexit`, `sigterm`, `os_exit`, `exec`, `gc`,
        `compilation`, `collectives`, `faulthandler` and `gil_watchdog`.
    """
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
    named = {
        names.SERVICE_NAME: service,
        names.SERVICE_VERSION: version,
        names.SERVICE_INSTANCE_ID: instance_id,
    }
    given = {key: str(value) for key, value in named.items() if value is not None}
    identity = detect_identity({**(resource or {}), **given})
    if settings.log_events:
        log_level = LEVEL_RULE if log_level is None else f"{LEVEL_RULE},{log_level}"
    levels = log_config.read_levels(
        None if log_level is None else env.Setting("log_level", str(log_level))
    )
    check_environment()  # before anything has changed
    enabled = read_enabled(disabled_integrations)
    config = Config(
        settings=settings,
        identity=identity,
        redacted=redaction.read_patterns(redact),
        log_rules=log_config.read_initial(levels),
        integrations=enabled - _NOT_IN_MEMORY if _transports else enabled,
        transports=_transports,
    )
    with _lock:
        replaced = agents.running
        _stop(_SHUTDOWN_TIME, end_events=False)
        _join_opentelemetry()
        clock.anchor()
        log_config.set_initial(config.log_rules, overriding=levels)
        _start(config, replaces=replaced, parent_pid=_spawned_by)


def identify(learnt: Mapping[str, object], *, overriding: bool) -> None:
    """Replace the running agent with a like one whose resource has `learnt`, if that is news.

    Unless `overriding`, the attributes that were given to `init` stay as they are.
    """
    from tensortap._base.resource import detect_identity

    with _lock:
        if (replaced := agents.running) is None:
            return
        config = replaced.config
        given = dict(config.identity.arguments)
        if config.identity.pid != os.getpid():
            given.pop(names.ROLE, None)  # the parent's
        wanted = {**given, **learnt} if overriding else {**learnt, **given}
        wanted[names.SERVICE_INSTANCE_ID] = replaced.pipeline.instance_id
        if wanted.items() <= config.identity.attributes().items():
            return
        identity = detect_identity(wanted)
        if not overriding:  # What was learnt may be learnt better.
            identity = dataclasses.replace(identity, arguments=given)
        profiling = agents.profiling is not None
        _stop(_SHUTDOWN_TIME, end_events=False)
        _start(dataclasses.replace(config, identity=identity), replaces=replaced)
        agents.set_profiling(profiling)


def init_at_startup() -> None:
    """`init` for `tensortap run`, under which a spawned child is treated as a forked one is."""
    global _spawned_by
    _spawned_by = os.getppid() if is_spawned() else None
    try:
        init()
    finally:
        _spawned_by = None


def shutdown(timeout: float = _SHUTDOWN_TIME) -> bool:
    """Flush and stop the agent, within `timeout` seconds. Returns what `flush` would.

    Open events end now. This also runs when the process exits, and when SIGTERM ends it.
    """
    return _shut_down(timeout, hurried=False)


def activate(agent: Agent) -> None:
    """Make `agent` the running one, and give the process the hooks and rules of its `config`."""
    with _lock:
        _apply_text_rules(agent.config)
        agents.use(agent)
        _install(agent.config.integrations)


def reinstall_integrations() -> None:
    """Put back the running agent's hooks, after the program has removed one."""
    with _lock:
        if agent := agents.running:
            _install(agent.config.integrations)


def use_transports(transports: Mapping[str, Transport]) -> Mapping[str, Transport]:
    """Have `init` send to `transports`, by signal, and not the network. Returns the earlier."""
    global _transports
    earlier, _transports = _transports, transports
    return earlier


def _start(config: Config, *, replaces: Agent | None = None, parent_pid: int | None = None) -> None:
    from tensortap._delivery.pipeline import Pipeline
    from tensortap.fleet.services import FleetServices

    _apply_text_rules(config)  # An encoder reads them as it is made.
    services = functools.partial(
        FleetServices,
        profile=_profile_steps,
        faulthandler="faulthandler" in config.integrations,
        watchdog="gil_watchdog" in config.integrations,
        parent_pid=parent_pid,
    )
    pipeline = Pipeline(config.settings, config.identity.attributes(), config.transports)
    agent = Agent(config, pipeline, services=services, start_timer=_start_timer, replaces=replaces)
    agent.requests.in_progress.append(registry.requests_in_progress)
    agents.use(agent)
    with signals_blocked():
        agent.start()
    _install(config.integrations)


def _shut_down(timeout: float, *, hurried: bool) -> bool:
    global _stopper
    agent = agents.running
    if agent is not None and agent.pid != os.getpid():
        return False  # Native code forks without Python's hooks, so the spool is the parent's.
    timeout = min(max(0, timeout), LONGEST_WAIT)
    deadline, lock = time.monotonic() + timeout, _lock
    if not lock.acquire(timeout=timeout):  # Another thread is at it, with more patience.
        return False
    try:
        _stopper = threading.get_ident()
        return _stop(max(deadline - time.monotonic(), 0), hurried=hurried)
    finally:
        try:
            log_config.set_initial({})
            if agent is not None:
                _install(frozenset())
        finally:
            _stopper = None
            lock.release()


def _stop(timeout: float, *, end_events: bool = True, hurried: bool = False) -> bool:
    agent = agents.running
    if agent is None:
        return True
    with guard:
        registry.inventory.leave()
    if end_events:
        with guard:
            agent.services.look_for_deaths()  # A launcher stops the survivors of one.
        with guard:
            agent.open_events.end_all()
    return agent.stop(timeout, hurried=hurried)


def _apply_text_rules(config: Config) -> None:
    settings = config.settings
    limits = (settings.traces.limits, settings.logs.limits, settings.span_event_limits)
    values.limit_values(max(limit.length for limit in limits))
    redaction.use_patterns(config.redacted)


def _install(enabled: frozenset[str]) -> None:
    for integration in _integrations():
        with guard:
            if integration.name in enabled:
                integration.install()
            else:
                integration.uninstall()


_at_exit = exit.AtExit(lambda: _shut_down(_SHUTDOWN_TIME, hurried=is_spawned()))


@functools.cache
def _integrations() -> Sequence[Integration]:
    from tensortap.integrations.process import stalls
    from tensortap.integrations.process.sigterm import Sigterm  # It imports ctypes.

    stop = functools.partial(_shut_down, hurried=True)
    return (
        logging.integration,
        excepthooks.Excepthook(),
        excepthooks.Threading(),
        excepthooks.Asyncio(),
        excepthooks.Multiprocessing(stop),
        _at_exit,
        Sigterm(stop, is_stopping=lambda: _stopper == threading.get_ident()),
        exit.OsExit(stop),
        exit.Exec(),
        stalls.GarbageCollection(),
        stalls.Compilation(),
        torch_collectives,
    )


@functools.cache
def _join_opentelemetry() -> None:
    context.connect(Event)


def _start_timer() -> Timer | None:
    """Start timing the caller's CUDA stream, if it has one. This never initialises CUDA."""
    cuda = sys.modules.get("torch.cuda")
    if not (cuda and hasattr(cuda, "is_initialized") and cuda.is_initialized()):
        return None
    from tensortap.integrations.pytorch import timers

    return timers.start()


def _profile_steps(setting_id: str, steps: int, watches: Sequence[Watched]) -> StepProfile:
    from tensortap.integrations.pytorch.profiler import StepProfiler

    return StepProfiler(setting_id, steps, watches)


def _replace_agent_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    parents, profiling = agents.running, agents.profiling is not None
    if parents is not None:
        agents.use(None)
        _inherited.append(parents)
        parents.abandon()
        _start(parents.config, parent_pid=parents.pid)
        agents.set_profiling(profiling)


forks.start_in_child(_replace_agent_in_child)
