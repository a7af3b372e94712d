"""Runs a watched module's canary: at the start, and then between steps, on the model's thread.

The user's function may run at the end of any plain call of the model, so it must not take a lock
that is held there. Nor may it replay a graph whose outputs are still needed, or write to a cache
outside the module. A step that ends inside compiled code starts no round, so such steps need
`watch.step`. So do those that can fail on one rank alone, which then still count.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensortap._base.guard import count, guard, reraise_interruption, warn_once
from tensortap._core import agent
from tensortap._core.step import Step
from tensortap.integrations.pytorch.canary.builtin import TextCanary
from tensortap.integrations.pytorch.canary.ranks import Agreement, in_job
from tensortap.integrations.pytorch.canary.setup import Setup, setup_of
from tensortap.integrations.pytorch.canary.state import Keeper
from tensortap.tensors.canary.history import sketching
from tensortap.tensors.canary.pace import RUNS, Pace
from tensortap.tensors.canary.recording import Recording, local
from tensortap.tensors.canary.sketch import sketch
from tensortap.tensors.runner import StepRunner
from tensortap.tensors.slots import MODEL
from tensortap_proto.attributes import OUTPUT_BLOCK
from tensortap_proto.fleet_pb2 import Check

_MOST_INPUTS, _DEEPEST = 32, 4
_NO_LOSS = "no tokenizer for English lies with the model's files, so its loss is not judged"
_OMP_PAUSE_SOFT = 1


class _Cost(NamedTuple):
    """Of a round whose time on the GPUs is not known yet."""

    ended: float
    host_seconds: float
    times: int  # that the time between the events counts
    events: list[tuple[Any, Any]]


class _Run:
    """Takes the first call of the model and of each layer. Later ones may hang on a sampler."""

    alone = True

    def __init__(self, runner: StepRunner, recording: Recording) -> None:
        self._runner, self.recording = runner, recording
        self._has_input = False
        self._mask: Tensor | None = None

    def given(self, runner: object, arguments: object) -> None:
        if runner is self._runner and not self._has_input:
            self._has_input = True
            for name, value in list(_leaves(arguments, "", 0))[:_MOST_INPUTS]:
                self.recording.add_input(name, value)
                if name.endswith(".attention_mask") and getattr(value, "ndim", 0) == 2:
                    self._mask = value

    def layer(self, runner: object, name: str, tensors: list[Tensor]) -> None:
        if name == MODEL:  # Its first tensor may be a loss.
            name, tensors = OUTPUT_BLOCK, sorted(tensors, key=lambda one: -one.numel())
        if runner is not self._runner or name in self.recording.sketches or not tensors:
            return
        if (tensor := local(tensors[0])) is not None:
            mask = self._mask
            # Back ends leave different things in the rows of padding.
            if mask is not None and tensor.shape[:-1] == mask.shape:
                padding = (mask == 0).to(tensor.device, non_blocking=tensor.is_cuda)
                tensor = tensor.masked_fill(padding[..., None], 0)
            self.recording.add_arithmetic(tensor)
            self.recording.sketches[name] = sketch(tensor)


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Only what is the same in every process, which an object's address is not."""
    if isinstance(value, Tensor):
        if (tensor := local(value)) is not None:
            yield path, tensor
    elif isinstance(value, int | float | str):
        yield path, value
    elif isinstance(value, Mapping) and depth < _DEEPEST:
        for key in sorted(value, key=str):
            yield from _leaves(value[key], f"{path}.{key}", depth + 1)
    elif isinstance(value, tuple | list) and depth < _DEEPEST:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]", depth + 1)
    elif hasattr(value, "get_seq_length"):  # a Transformers cache, which may grow with each run
        yield from _leaves(value.get_seq_length(), path, depth)
    elif hasattr(value, "tobytes"):  # an array, or an image
        yield path, value.tobytes()


class Rounds:
    """Runs a watch's canary between its steps, whenever a round is due.

    The model's hooks own it, since its function would keep the model alive.
    """

    def __init__(self, model: nn.Module, runner: StepRunner, call: Callable[[], Any]) -> None:
        self._model, self._runner, self._call = model, runner, call
        self._pace, self._keeper = Pace(), Keeper(only_torch=isinstance(call, TextCanary))
        self._agreement = Agreement(ascii(runner.model))
        self._lock = threading.Lock()
        self._left_job = False
        self._setup = setup_of(model)
        self._recordings: list[Recording] = []
        self._unpaid: _Cost | None = None

    def start(self) -> None:
        with self._lock:
            self._round(cold=True)
        # OpenMP's threads would make a server that now forks its workers hang in them.
        if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)

    def after_step(self, *, failed: bool) -> None:
        """A failed step starts no round. It counts, since other ranks' may not have failed."""
        if not in_job():
            if not failed:
                self.when_idle()
        # Ranks that keep in step have one thread for that, so none of them misses a count.
        elif not (self._left_job or _is_transformed()) and self._lock.acquire(blocking=False):
            try:
                if self._agreement.count_step() and self._ranks_agree(failed=failed):
                    self._round()
            finally:
                self._lock.release()

    def when_idle(self) -> None:
        """Ranks are idle at different times, so this is nothing to them."""
        if not self._pace.due(time.monotonic()) or not agent.running or in_job():
            return
        if not _is_transformed() and self._lock.acquire(blocking=False):
            try:
                if self._is_ready() and not self._seconds_left():
                    self._round()
            finally:
                self._lock.release()

    def after_fork(self) -> None:
        """A rank's child is no rank, and must not speak on its parent's connections."""
        self._lock, self._unpaid, self._left_job = threading.Lock(), None, in_job()

    def _ranks_agree(self, *, failed: bool) -> bool:
        left = self._seconds_left() if self._is_ready() and not failed else 1.0
        try:
            return self._agreement.decide(left, time.monotonic())
        except RuntimeError as error:
            reraise_interruption(error)
            self._runner.canary.note(Check.UNAVAILABLE, "the job's store cannot be reached")
            return False

    def _is_ready(self) -> bool:
        disturbs = self._touches_model() and self._others_run()
        return not (disturbs or self._keeper.lost or self._runner.checksums.updating)

    def _touches_model(self) -> bool:
        return self._keeper.touches_model or self._model.training

    def _others_run(self) -> bool:
        return any(not step.ended for step in self._runner.open_steps())

    def _seconds_left(self) -> float:
        if self._unpaid:
            ended, seconds, times, events = self._unpaid
            if not all(end.query() for _, end in events):
                return 1.0
            on_gpus = [times * start.elapsed_time(end) / 1000 for start, end in events]
            self._unpaid = None
            self._pace.charge(max([seconds, *on_gpus]), ended)
        return self._pace.seconds_left(time.monotonic())

    def _round(self, *, cold: bool = False) -> None:
        """Every run takes place whatever came of the one before, since other ranks count on it."""
        began, history = time.monotonic(), self._runner.canary
        self._pace.charge(0, began)  # so that an error of our own is not met in every step
        setup = self._look_at_model()
        starts, restarts = _events(setup.gpus), history.restarts
        runs, troubles = [self._new_run(setup) for _ in range(RUNS)], []
        with self._leaving_no_trace(setup.gpus):
            for run in runs:
                if cold:  # The very first run loads kernels, as the first step would have done.
                    began, starts = time.monotonic(), _events(setup.gpus)
                troubles.append(self._attempt(run))
        if lost := self._keeper.lost:
            troubles.append(f"writes to {lost}, which cannot be put back")
        if setup.learns:
            history.restart()
            troubles.append("cannot be compared while a norm learns in training mode; call eval()")
        with guard:
            if trouble := next(filter(None, troubles), ""):
                self._give_up(trouble)
            elif restarts == history.restarts:  # or another thread has updated the weights
                self._report([run.recording for run in runs])
        ended, times = time.monotonic(), RUNS if cold else 1
        seconds = (ended - began) * times
        self._pace.charge(seconds, ended)
        events = list(zip(starts, _events(setup.gpus), strict=True))
        self._unpaid = _Cost(ended, seconds, times, events) if events else None

    def _look_at_model(self) -> Setup:
        before, now = self._setup, setup_of(self._model)
        # To the checksums too, a weight in a new tensor is a new weight and not a fault.
        replaced = before.places != now.places and self._runner.checksums.is_on
        if replaced or (before.dtypes, set(before.gpus)) != (now.dtypes, set(now.gpus)):
            self._runner.canary.restart()
        self._setup = now
        return now

    @contextlib.contextmanager
    def _leaving_no_trace(self, gpus: list[torch.device]) -> Iterator[None]:
        keeper = self._keeper
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeper.random_state(gpus))
            if self._touches_model() or not self._others_run():
                stack.enter_context(keeper.model_state(self._model))
            stack.enter_context(torch.no_grad())
            for kind in ("cpu", "cuda") if gpus else ("cpu",):  # The step may have had it on.
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def _give_up(self, trouble: str) -> None:
        """Until the next round."""
        self._keeper.learn_again()
        count("tensors.canary_failures")
        self._runner.canary.note(Check.UNAVAILABLE, f"it {trouble}")
        warn_once(("canary", self._runner), f"the canary of {self._runner.name!r} {trouble}")

    def _report(self, recordings: list[Recording]) -> None:
        call, history = self._call, self._runner.canary
        if isinstance(call, TextCanary) and call.is_causal and not call.is_text:
            history.note(Check.PARTIAL, _NO_LOSS)
        else:
            history.note()
        with history.lock:
            history.poll()
            had_moved, self._recordings = history.has_moved(), recordings
            for recording in recordings:
                history.add(recording.finish())
            history.poll()
            # A changed weight is the more exact finding, so the collector should learn it first.
            if history.has_moved() and not had_moved:
                self._runner.checksums.sweep()

    def _new_run(self, setup: Setup) -> _Run:
        call, recording = self._call, Recording()
        if isinstance(call, TextCanary):
            recording = Recording(call.tokens, len(call.tokens) if call.is_text else 0)
        for dtype in setup.dtypes:
            recording.add_dtype(dtype)
        recording.adapters = tuple(setup.adapters)
        return _Run(self._runner, recording)

    def _attempt(self, run: _Run) -> str:
        """Return what went wrong."""
        self._runner.begin(step := Step(warmup=True))
        token = sketching.set(run)
        try:
            output = self._call()
        except Exception as error:  # noqa: BLE001 - the user's function may raise anything
            reraise_interruption(error)
            return f"raised {type(error).__name__}: {error}"
        finally:
            sketching.reset(token)
            step.reached_layers = bool(run.recording.sketches)
            self._runner.end(step)
        if isinstance(self._call, TextCanary) and self._call.is_causal:
            with guard:
                logits = output[0]
                whole = logits.shape[:-1] == (1, len(self._call.tokens))
                if whole and not hasattr(logits, "to_local"):
                    run.recording.add_logits(0, logits[0])
        return "" if run.recording.sketches else "ran none of the model's layers"


def _events(gpus: list[torch.device]) -> list[Any]:
    event: Any = torch.cuda.Event
    return [torch.cuda.current_stream(gpu).record_event(event(enable_timing=True)) for gpu in gpus]


def _is_transformed() -> bool:
    """Whether what runs now is traced, batched or captured, as a canary would then be."""
    cuda: Any = torch.cuda
    return bool(
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack()
        or (cuda.is_initialized() and cuda.is_current_stream_capturing())
    )
