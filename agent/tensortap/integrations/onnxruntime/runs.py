"""Watches an ONNX Runtime session: wraps its run methods, and makes each run a step.

`run`, `run_with_ort_values`, `run_with_iobinding` and `run_async` are watched, and the low-level
`run_with_ortvaluevector` is not. Only the first two can use a shadow session, and so give inner
values and nodes. Strings, sequences and maps are not checked. A session that is dropped while it is
watched keeps its memory until Python's cycle collector runs.
"""

import contextlib
import contextvars
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

from tensortap._base import context
from tensortap._base.guard import guard
from tensortap._base.patch import Patch
from tensortap._core import agent
from tensortap._core.models import registry
from tensortap._core.step import Step
from tensortap.integrations.onnxruntime import logs
from tensortap.integrations.onnxruntime.errors import ErrorScope, error_from
from tensortap.integrations.onnxruntime.node_profile import MOST_RUNS, NodeProfile
from tensortap.integrations.onnxruntime.session import source_of, warn_of_fallback
from tensortap.profiler.api import begin, event
from tensortap.tensors.input_size import note_input, note_shape
from tensortap.tensors.probes.layout import DTYPES, DType, UnsupportedError
from tensortap.tensors.runner import StepRunner
from tensortap.tensors.slots import MODEL, Point, Role
from tensortap.tensors.step_times import cpu_name
from tensortap.tensors.watch import Options, Watch
from tensortap_proto.attributes import INPUT_BLOCK, OUTPUT_BLOCK

FLOATING = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
_OTHERS = {f"tensor({name})": name for name in ("bool", "uint8", "int8", "int16", "int32", "int64")}
_MOST_INPUTS = 4
_SPARE_SLOTS = 128  # for `observe`
_SPAN = "session", "onnxruntime.run"
_CLOSE_SECONDS = 2.0
# Each method's required parameters.
PARAMETERS = {
    "run": ("output_names", "input_feed"),
    "run_with_ort_values": ("output_names", "input_dict_ort_values"),
    "run_with_iobinding": ("iobinding",),
    "run_async": ("output_names", "input_feed", "callback", "user_data"),
}

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Plan:
    """The values of a session that get probes: its outputs, and the inner ones that match."""

    def __init__(self, session: Any, *, patterns: Iterable[str] | None) -> None:
        path = getattr(session, "_model_path", None)
        stem = os.path.splitext(os.path.basename(path or ""))[0]
        self.model_name: str = stem or session.get_modelmeta().graph_name or "InferenceSession"
        self.intermediates = source_of(session).matching(patterns) if patterns else []
        readable = FLOATING | _OTHERS
        outputs = [output for output in session.get_outputs() if output.type in readable]
        self.dtypes: set[DType] = {DTYPES[readable[output.type]] for output in outputs}
        # In the order in which they are probed, which decides the blame.
        self.points = [Point(name, name, name, Role.LAYER) for name in self.intermediates]
        self.points += [Point(output.name, MODEL, OUTPUT_BLOCK, Role.LAYER) for output in outputs]
        given = [one for one in session.get_inputs() if one.type in FLOATING][:_MOST_INPUTS]
        self.dtypes |= {DTYPES[FLOATING[one.type]] for one in given}
        self.inputs = {
            one.name: Point(f"{INPUT_BLOCK}.{one.name}", MODEL, INPUT_BLOCK, Role.GIVEN)
            for one in given
        }
        self.input_names: list[str] = [one.name for one in session.get_inputs()]
        self.capacity = len(self.points) + len(self.inputs) + _SPARE_SLOTS


class Method(NamedTuple):
    """One of a session's run methods, as it was before the watch."""

    session: Any
    name: str
    original: Callable[..., Any]


class RunSteps:
    """The steps of one run, one for each watch. It opens those that the program has not."""

    def __init__(
        self,
        plans: Mapping[StepRunner, Plan],
        *,
        like: Mapping[StepRunner, Step | None] | None = None,
    ) -> None:
        """With `like`, all steps are new, and have the requests and rows of those."""
        self._plans, self._like = plans, like
        self._steps: dict[StepRunner, Step] = {}
        self._own: list[StepRunner] = []
        self.checked = False

    def __enter__(self) -> Self:
        with guard:
            for runner in self._plans:
                step = runner.current_step() if self._like is None else None
                if step is None:
                    step = _copy(self._like[runner] if self._like else None)
                    runner.begin(step)
                    self._own.append(runner)
                self._steps[runner] = step
                self.checked |= step.checked
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        for runner in reversed(self._own):
            with guard:
                runner.end(self._steps[runner], failed=kind is not None)

    def note_shapes(self, feed: Mapping[str, Any]) -> None:
        """Before the run, which may never return."""
        for runner, step in self._steps.items():
            given = self._plans[runner].input_names
            note_shape(step, [feed[name] for name in given if name in feed], {})

    def note_run(self, feed: Mapping[str, Any], *, profiled: bool) -> None:
        for runner, step in self._steps.items():
            step.timed &= not profiled
            if step.timed:  # in the model's order, whichever the caller's is
                given = self._plans[runner].input_names
                note_input(step, (), {name: feed[name] for name in given if name in feed})
            else:
                step.inputs = (), feed
            step.calls += 1

    def probe_inputs(self, feed: Mapping[str, Any]) -> None:
        for runner, step in self._steps.items():
            for name, point in self._plans[runner].inputs.items() if step.checked else ():
                if isinstance(array := feed.get(name), np.ndarray):
                    runner.probe(step, point, array)

    def probe(self, values: Mapping[str, Any]) -> None:
        """`values` are arrays or OrtValues, by name."""
        for runner, step in self._steps.items():
            for point in self._plans[runner].points if step.checked else ():
                if (array := _array(values.get(point.name))) is not None:
                    runner.probe(step, point, array)


def _copy(step: Step | None) -> Step:
    if step is None:
        return Step()
    return Step(
        request_ids=step.request_ids,
        live_rows=step.live_rows,
        row_ends=step.row_ends,
        phase=step.phase,
        load=step.load,
        warmup=not step.checked,
        is_sequel=True,
    )


def _array(value: Any) -> Any:
    if value is None or isinstance(value, np.ndarray):
        return value
    if (device := value.device_name()) == "cpu":
        return value.numpy()
    # Copying it to the host would wait for the device, which bound outputs are there to avoid.
    UnsupportedError(f"cannot read an ONNX Runtime output on {device}").skip()
    return None


_lock = threading.RLock()
_watched: "weakref.WeakKeyDictionary[Any, WatchedSession]" = weakref.WeakKeyDictionary()


def watch_session(
    session: Any, options: Options, *, intermediates: Iterable[str] | None = None
) -> Watch:
    plan = Plan(session, patterns=intermediates)
    runner = options.new_runner(
        session, default_name=plan.model_name, capacity=plan.capacity, has_layers=False
    )
    runner.times.hardware = _hardware(session.get_providers())
    with _lock:
        watched = _watched[session] = _watched.get(session) or WatchedSession(session)
    with watched.lock:  # its own, since a shadow session may be slow to load
        watched.add(session, plan, runner)
    return Watch(session, runner, functools.partial(watched.detach, runner), watched.profile)


def _hardware(providers: Sequence[str]) -> str:
    """A run waits for its device, so the host can time it. Empty stands for the worker's GPU."""
    on_cpu = set(providers) <= {"CPUExecutionProvider", "AzureExecutionProvider"}
    return cpu_name() if on_cpu else ""


class WatchedSession:
    """The watches of one session, which share a span for each run and one shadow session."""

    def __init__(self, session: Any) -> None:
        self.lock = threading.RLock()
        self._session = weakref.ref(session)
        self._source = source_of(session)
        self._outputs = [output.name for output in session.get_outputs()]
        self._providers = session.get_providers()
        self._plans: dict[StepRunner, Plan] = {}  # replaced, never changed
        self._shadow: tuple[Any, list[str]] = None, []  # with the values that only it gives
        self._profile: tuple[NodeProfile | None, list[str]] = None, []
        self._patches: weakref.WeakSet[Patch] = weakref.WeakSet()  # They hold the session.
        self._stop_following: Callable[[], None] = lambda: None

    def add(self, session: Any, plan: Plan, runner: StepRunner) -> None:
        known = self._shadow[1]
        if new := [name for name in plan.intermediates if name not in known]:
            self._load_shadow(session, known + new)
        dtypes = set(plan.dtypes)
        if shadow := self._shadow[0]:
            dtypes |= {DTYPES[FLOATING[o.type]] for o in shadow.get_outputs() if o.type in FLOATING}
        with guard:
            runner.devices.open("cpu").prepare(dtypes)
        first, self._plans = not self._plans, {**self._plans, runner: plan}
        if first:
            self._stop_following = logs.follow()
            for name in filter(functools.partial(hasattr, session), PARAMETERS):
                around = functools.partial(self._around, session, name)
                self._patches.add(Patch(session, name, around).apply())

    def detach(self, runner: StepRunner) -> None:
        with self.lock:
            self._plans = {one: plan for one, plan in self._plans.items() if one is not runner}
            if not any(plan.intermediates for plan in self._plans.values()):
                self._shadow = None, []
            if self._plans:
                return
            self._stop_following()
            while self._patches:
                self._patches.pop().remove()
        self._end_profile()

    def profile(self, runs: int) -> None:
        if not (isinstance(runs, int) and 1 <= runs <= MOST_RUNS):
            raise ValueError(f"runs must be a whole number from 1 to {MOST_RUNS}, not {runs!r}")
        session, extra = self._session(), self._shadow[1]
        if session is None or not self._plans:
            raise ValueError("this watch is closed")
        self._end_profile()

        def build(prefix: str) -> Any:
            return self._source.build(session, extra, profile_prefix=prefix)

        self._profile = NodeProfile(build, runs), extra

    def _around(
        self,
        session: Any,
        name: str,
        original: Callable[..., Any],
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Give `_call` the required arguments by position."""
        by_keyword = PARAMETERS[name][len(arguments) :]
        if not keywords.keys() >= set(by_keyword):
            return original(*arguments, **keywords)
        arguments += tuple(keywords.pop(one) for one in by_keyword)
        return self._call(Method(session, name, original), arguments, keywords)

    def _call(self, method: Method, arguments: Arguments, keywords: Keywords) -> Any:
        plans, session = self._plans, method.session
        if not plans or agent.running is None:
            return method.original(*arguments, **keywords)
        if session.get_providers() != self._providers:
            self._follow_providers(session)
        providers, token = self._providers, context.model.set(next(iter(plans)).model)
        try:
            if method.name == "run_async":
                return self._start(method, plans, arguments, keywords)
            with event(*_SPAN), RunSteps(plans) as steps, ErrorScope():
                if method.name != "run_with_iobinding":
                    return self._fetch(method, steps, arguments, keywords)
                result = method.original(*arguments, **keywords)
                with guard:
                    steps.probe(self._bound(arguments[0]))
                return result
        finally:
            with guard:
                # When a provider fails, a session replaces it and runs again.
                if session.get_providers() != self._providers:
                    warn_of_fallback(providers, session.get_providers())
                    self._follow_providers(session)
                if profile := self._profile[0]:
                    profile.send_if_complete()
            context.model.reset(token)

    def _fetch(
        self, method: Method, steps: RunSteps, arguments: Arguments, keywords: Keywords
    ) -> Any:
        wanted = arguments[0] or self._outputs
        (shadow, extra), (profile, profiled) = self._shadow, self._profile
        borrowed = None
        if not (isinstance(wanted, list | tuple) and all(one in self._outputs for one in wanted)):
            shadow = None  # The session's own refusal must stand.
        elif profile and (borrowed := profile.borrow()):
            shadow, extra = borrowed, profiled
        elif not steps.checked:
            shadow = None
        with guard:
            steps.note_shapes(arguments[1] or {})
        results = None
        try:
            if shadow is not None:
                run = getattr(shadow, method.name)
                with contextlib.suppress(EPFail):  # The session may have another provider.
                    results = run([*wanted, *extra], *arguments[1:], **keywords)
        finally:
            if profile and borrowed:
                profile.give_back()
        if results is None:
            extra, results = [], method.original(*arguments, **keywords)
        with guard:
            steps.note_run(arguments[1] or {}, profiled=borrowed is not None)
            steps.probe_inputs(arguments[1] or {})
            steps.probe(dict(zip((*wanted, *extra), results, strict=False)))
        return results[: len(wanted)] if extra else results

    def _start(
        self,
        method: Method,
        plans: Mapping[StepRunner, Plan],
        arguments: Arguments,
        keywords: Keywords,
    ) -> Any:
        """An asynchronous run is a step of its own, on the thread that gets its results."""
        wanted, feed, callback, *rest = arguments
        span, caller = begin(*_SPAN), contextvars.copy_context()
        outer = {runner: runner.current_step() for runner in plans}

        def check(results: Sequence[Any], message: str) -> None:
            with guard, span:
                if message:
                    span.record_exception(error_from(message))
                else:
                    with RunSteps(plans, like=outer) as steps:
                        steps.probe(dict(zip(wanted or self._outputs, results, strict=False)))

        def finish(results: Sequence[Any], user_data: object, message: str) -> Any:
            caller.run(check, results, message)
            return callback(results, user_data, message)

        try:
            with ErrorScope():
                return method.original(wanted, feed, finish, *rest, **keywords)
        except BaseException as error:
            span.end(error=error)
            raise

    def _bound(self, binding: Any) -> dict[str, Any]:
        # Values come in the order of binding, which has no public record.
        names = getattr(binding, "_bound_outputs", self._outputs if len(self._outputs) == 1 else ())
        if not names:
            UnsupportedError("cannot tell which outputs an IOBinding holds").skip()
        return dict(zip(names, binding.get_outputs(), strict=False))

    def _load_shadow(self, session: Any, values: list[str]) -> None:
        shadow = self._source.build(session, values)
        floating = {output.name for output in shadow.get_outputs() if output.type in FLOATING}
        if floating.isdisjoint(values):
            raise ValueError(f"intermediates must be floating-point tensors, unlike {values[0]!r}")
        self._shadow = shadow, [name for name in values if name in floating]

    def _follow_providers(self, session: Any) -> None:
        self._providers = session.get_providers()
        with guard:
            registry.describe_again(session)
            self._end_profile()
            (shadow, values), self._shadow = self._shadow, (None, [])
            if shadow:
                self._load_shadow(session, values)

    def _end_profile(self) -> None:
        (profile, _), self._profile = self._profile, (None, [])
        if profile:
            profile.drain(time.monotonic() + _CLOSE_SECONDS)
