"""The guard, which keeps the agent's own exceptions out of the worker; counters; warnings."""

import functools
import inspect
import itertools
import logging
import signal
import threading
from collections import deque
from collections.abc import Callable, Hashable
from types import CodeType, FrameType, TracebackType

_MAX_WARNINGS = 1000

_log = logging.getLogger("tensortap")
_lock = threading.RLock()  # Reentrant, since a signal handler may log while it is held.
_counts: dict[str, int] = {}
_warned: set[Hashable] = set()
_forward: Callable[[str], None] | None = None


class Guard:
    """A context manager that swallows the agent's exceptions, counts them and warns once.

    Tests fail on what it has `swallowed`. What the application's signal handler raises inside it,
    such as a job's time limit, is not the agent's and passes through.

    A guard with a `feature` name protects code that relies on something outside the agent. An
    `expected` exception there is no bug: it sets `failed`, and goes to `on_failure`, which by
    default warns that the feature is unavailable.
    """

    swallowed: deque[str] = deque(maxlen=16)  # noqa: RUF012 - shared by all guards on purpose

    def __init__(
        self,
        feature: str | None = None,
        *,
        expected: tuple[type[Exception], ...] = (),
        on_failure: Callable[[Exception], object] | None = None,
    ) -> None:
        self.feature = feature
        self.failed = False
        self._expected = expected
        self._on_failure = on_failure or self._warn_unavailable

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            return False
        try:
            if isinstance(error, self._expected):
                self.failed = True
                self._on_failure(error)
            else:
                self._note_bug(error)
        except Exception as second:  # noqa: BLE001 - the stack may be full, or the error unprintable
            reraise_interruption(second)
        return True

    def _warn_unavailable(self, error: Exception) -> None:
        warn_once(("feature", self.feature), f"tensortap has turned off {self.feature}: {error}")

    def _note_bug(self, error: Exception) -> None:
        count("internal_errors")
        # Text, because the exception would keep its frames, and so their tensors, alive.
        text = logging.Formatter().formatException((type(error), error, error.__traceback__))
        self.swallowed.append(text)
        within = f" in {self.feature}" if self.feature else ""
        key = ("internal", self.feature, type(error).__name__)
        warn_once(key, f"tensortap ignored an error of its own{within}:\n{text}")


guard = Guard()


def reraise_interruption(error: BaseException) -> None:
    """Call this first in an `except` that a signal handler's exception could reach."""
    if is_from_signal_handler(error):
        raise error


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether a signal handler raised `error`, in the middle of whatever code was running.

    A handler is known by its arguments, one of which is the frame that it interrupted, or by being
    installed: it may have dropped its arguments, or put the earlier handler back.
    """
    trace = error.__traceback__
    if trace is None or trace.tb_next is None:
        return False
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {_code_of(signal.getsignal(number)) for number in _SIGNALS}
    while (inner := trace.tb_next) is not None:
        if inner.tb_frame.f_code in handlers or _was_handed(inner.tb_frame, trace.tb_frame):
            return True
        trace = inner
    return False


_SIGNALS = sorted(signal.valid_signals())


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not callable(handler):
        return None
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_handed(callee: FrameType, caller: FrameType) -> bool:
    """Whether `callee` has a signal's number and `caller` as two arguments in a row."""
    code, found = callee.f_code, callee.f_locals
    arguments = [found.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = found.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    pairs = itertools.pairwise(arguments)
    return any(type(number) is int and frame is caller for number, frame in pairs)


def forward_warnings(send: Callable[[str], None] | None) -> None:
    """Have `warn_once` also call `send`, which takes warnings to the collector."""
    global _forward
    _forward = send


def count(name: str, n: int = 1) -> None:
    """Add to one of the `counters`."""
    with _lock:
        _counts[name] = _counts.get(name, 0) + n


def counters() -> dict[str, int]:
    """Return how much this process has dropped or skipped, by cause. Zeros are left out.

    LANE is `spans`, `logs`, `failed_spans` or `error_logs`.

    LANE.queue_full: dropped, since they came faster than they could be encoded.
    LANE.spool_full: dropped, since the spool was full.
    LANE.backlog_full: dropped, since neither the spool nor memory had room.
    LANE.refused: rejected for good by the receiver.
    LANE.unencodable, LANE.damaged: records over 3 MiB, and records in a damaged spool file.
    LANE.undelivered: neither sent nor spooled at shutdown.
    LANE.retries: repeated attempts to send.
    LANE.exporter_off: records whose exporter is `none`.
    adopted.refused, adopted.spool_full, adopted.expired: a dead process's records that were
        refused, trimmed or a week old.
    spool.write_errors, spool.damaged_files: writes that the disk refused; torn files.
    spans.sampled_out: spans that sampling left out.
    traces.decided_early, spans.hold_full: sampling had no room to hold them.
    attributes.truncated, attributes.unprintable, attributes.over_limit, span_events.over_limit,
        span_links.unsupported: parts of a record that were cut or left out.
    parents.invalid, events.reentered: an unusable parent; an event entered twice.
    device_times.unread, device_times.skipped: GPU times that came too late, or were not taken.
    errors.folded, errors.echoes_skipped, errors.requests_dropped: in an error storm, failures sent
        only as a count, and their further records and request ids that were left out.
    captures.without_exception: `capture_exception` found none.
    logs.misformatted: arguments did not fit the message's placeholders.
    logs.never_dequeued, logs.unprinted: a `QueueListener` fell behind; printing failed.
    requests.dropped: requests left without a record.
    last_steps.no_room, last_steps.no_memory: steps missing from an error's last steps.
    outputs.skipped, outputs.bad_arguments: answers that came too fast to measure, or were invalid.
    tensors.skipped: an unsupported dtype, device or layout, or an earlier CUDA error.
    tensors.unknown_statistics, tensors.bad_step_arguments: arguments that were ignored.
    tensors.steps_without_probes: the watch came after compiling or graph capture.
    tensors.steps_unread, tensors.callbacks_dropped: the GPU, or `on_anomaly`, fell too far behind.
    tensors.weight_changes_unreported: over 8 parameters changed outside `watch.updating`.
    tensors.canary_failures, canaries.skipped: canary runs that gave no result.
    health_checks.failed: an engine's health checks that tensortap failed.
    vllm.mismatches, sglang.mismatches: a hook did not fit the engine's release.
    captures.busy, captures.interrupted, captures.backlog, captures.cuda_graph, captures.no_torch,
        captures.unsaved, captures.unreadable: why `profiler.capture` recorded nothing.
    profile.spans_dropped, onnxruntime.node_spans_dropped, tensorrt.layers_dropped: spans over a
        profile's limit.
    run.unwatched_models: models that `tensortap run --watch` could not take.
    live_settings.ignored: a live setting was invalid or unknown.
    internal_errors: bugs in the agent, which also go to the `tensortap` logger.
    """
    with _lock:
        return dict(_counts)


def warn_once(key: Hashable, message: str, *, forward: bool = True) -> None:
    """Warn the first time for each `key`, locally and, if `forward`, at the collector."""
    with _lock:
        if key in _warned or len(_warned) >= _MAX_WARNINGS:
            return
        _warned.add(key)
    try:
        _log.warning("%s", message)
    except Exception as error:  # noqa: BLE001 - the application's handlers may raise anything
        reraise_interruption(error)
        count("logs.unprinted")
    if forward and (send := _forward):
        send(message)


def report_dropped(counter: str, records: int, why: str) -> None:
    """Count records that could not be delivered. The warning could not be either."""
    count(counter, records)
    warn_once(counter, f"tensortap dropped {records} records ({counter}): {why}", forward=False)


def reset() -> None:
    """Forget counts, warnings and swallowed errors: in a forked child, and between tests."""
    global _lock
    _lock = threading.RLock()
    _counts.clear()
    _warned.clear()
    guard.swallowed.clear()
