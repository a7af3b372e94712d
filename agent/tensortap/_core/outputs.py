"""Takes finished answers and sampled entropies, and measures them on the agent's thread.

The worker's threads only copy the two ends of an answer. The numbers go into the request's record,
and into its model's tally, which heartbeats carry.
"""

import math
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any, TypeAlias

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import Guard, count, guard, warn_once
from tensortap._base.host_copy import HostCopy
from tensortap._core import agent
from tensortap._core.answers import HEAD, TAIL, Answer, ends_of, measure, spreads_of
from tensortap._core.checks import check
from tensortap._core.models import registry
from tensortap._core.output_tally import OutputTally
from tensortap._core.step import ModelKey
from tensortap_proto.fleet_pb2 import Check, Outputs
from tensortap_proto.request_records import NO_USAGE, UNKNOWN, Quality, Usage

_MAX_WAITING = 2048
_MAX_MODELS = 64
_TICK_SECONDS = 0.02  # of CPU, which bounds this work's share of the GIL
_ARRIVAL_SECONDS = 60  # for a copy from a GPU, which may have hung
_AT_ONCE = 32  # between two offers to give up the GIL, about half a millisecond's
_POLL_SECONDS = 0.002
_TEXT = 2048  # characters, at each end
_MAX_ENTROPY = 100

# An answer's model and request, itself, its finish reason, and the usage that ends its request.
_Taken: TypeAlias = tuple[ModelKey | None, str, Answer, str, Usage]


def _refuse(error: Exception) -> None:
    count("outputs.bad_arguments")
    which = str(error).partition(",")[0]  # without the value
    warn_once(("output", which), f"tensortap ignores what it was told of an answer: {error}")


bad_input = Guard(expected=(TypeError, ValueError, OverflowError), on_failure=_refuse)


class OutputRecorder:
    """Queues answers, entropies and drafts, and measures them when the agent ticks or flushes.

    No method raises or waits for a device.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Work that returns False while it waits for a device, and when to give up on that.
        self._inbox: deque[tuple[Callable[[], bool], float]] = deque()
        self._taken: list[_Taken] = []  # from the inbox, to be measured together
        self._tallies: dict[ModelKey, OutputTally] = {}
        self._ticked_by: agent.Agent | None = None
        self._lock = threading.RLock()  # No thread of the worker waits for it, but in a flush.

    def has_room(self) -> bool:
        return agent.running is not None and len(self._inbox) < _MAX_WAITING

    def expect(self, model: ModelKey | None) -> None:
        """Have heartbeats list the model, with or without answers."""
        if model and model not in self._tallies and len(self._tallies) < _MAX_MODELS:
            self._tallies[model] = OutputTally()

    def checks(self) -> dict[ModelKey, Check]:
        why, watched = "watch.output() has been given no answer", registry.watches()
        unseen = _generators().keys() & {watch.model for watch in watched}
        found = {model: check("outputs", Check.OFF, why) for model in unseen if model}
        return found | {model: check("outputs") for model in tuple(self._tallies)}

    def forget(self, model: ModelKey) -> None:
        self._tallies.pop(model, None)

    def add_answer(
        self, model: ModelKey | None, request_id: str, answer: Answer, finish_reason: str
    ) -> None:
        """A user's answer, whose request ends with it and takes its tokens and reason from here."""
        if not self._admits(model):
            return
        with guard, bad_input:
            tokens, length = _ends(answer.token_ids, "token_ids")
            prompt, prompt_length = answer.prompt, None
            prompt_ids = None
            if isinstance(prompt, str):
                prompt = _ends_of_text(prompt)
            elif prompt is not None:
                prompt, (prompt_ids, prompt_length) = None, _ends(prompt, "prompt")
            text = answer.text[-_TEXT:] if answer.text else None
            heat = (
                None if answer.temperature is None else _number(answer.temperature, "temperature")
            )
            rest = Answer((), prompt, text, heat, bool(answer.forced))
            usage = Usage.of(None, None, prompt_length, length, finish_reason)
            known = model, request_id, tokens, prompt_ids, rest, usage
            self._put(partial(self._fold_answer, *known))

    def add_served(
        self, model: ModelKey | None, request_id: str, answer: Answer, finish_reason: str
    ) -> None:
        """An engine's answer, whose tokens are copies from `ends_of`."""
        if self._admits(model):
            if isinstance(answer.prompt, str):
                answer = answer._replace(prompt=_ends_of_text(answer.prompt))
            self._put(partial(self._take, model, request_id, answer, finish_reason, NO_USAGE))

    def add_entropies(
        self, model: ModelKey, request_ids: Sequence[str | None], entropies: HostCopy | list[float]
    ) -> None:
        """A sample, in nats, for each request that is not None."""
        if self._admits(model):
            self._put(partial(self._fold_entropies, model, request_ids, entropies))

    def add_entropy(self, model: ModelKey, request_id: str, entropy: Any) -> None:
        with guard, bad_input:
            if hasattr(entropy, "is_cuda") and entropy.numel() == 1:
                self.add_entropies(model, [request_id], HostCopy(entropy.float().reshape(1)))
            else:
                self.add_entropies(model, [request_id], [_number(entropy, "entropy")])

    def add_drafts(
        self, model: ModelKey | None, request_id: str, *, drafted: int, accepted: int
    ) -> None:
        """Tokens of speculative decoding. Calls add up, and one process of a replica makes them."""
        with guard, bad_input:
            drafted, accepted = int(_number(drafted, "drafted")), int(_number(accepted, "accepted"))
            if accepted > drafted:
                raise ValueError("accepted cannot be more than drafted")
            if drafted and self._admits(model):
                numbers = Quality(drafted_tokens=drafted, accepted_tokens=accepted)
                self._put(partial(self._fold_numbers, model, request_id, numbers))

    def describe(self) -> dict[ModelKey, Outputs]:
        described: dict[ModelKey, Outputs] = {}
        with self._lock:
            for model, tally in tuple(self._tallies.items()):
                tally.describe(described.setdefault(model, Outputs()))
        return described

    def tick(self) -> None:
        if self._inbox:
            until = time.thread_time() + _TICK_SECONDS
            self._fold(lambda: time.thread_time() < until)
            return
        agent.remove_source(self)  # An idle agent's thread sleeps.
        self._ticked_by = None
        if self._inbox:  # Another thread has just added to it.
            self._ask_for_ticks()

    def drain(self, deadline: float) -> bool:
        """What other threads add meanwhile is not waited for."""
        last = time.monotonic() + _ARRIVAL_SECONDS
        while True:
            self._fold(lambda: time.monotonic() < deadline)
            if all(patience > last for _, patience in self._inbox.copy()):
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)

    def _admits(self, model: ModelKey | None) -> bool:
        if self.has_room():
            self.expect(model)
            return True
        if agent.running:
            count("outputs.skipped")
        return False

    def _put(self, work: Callable[[], bool]) -> None:
        self._inbox.append((work, time.monotonic() + _ARRIVAL_SECONDS))
        if self._ticked_by is not agent.running:
            self._ask_for_ticks()

    def _ask_for_ticks(self) -> None:
        self._ticked_by = agent.running
        agent.add_source(self)

    def _fold(self, has_time: Callable[[], bool]) -> None:
        with self._lock:
            waiting = len(self._inbox)
            for done in range(0, waiting, _AT_ONCE):
                if done:
                    time.sleep(0)  # It lets the model's thread have the GIL.
                    if not has_time():
                        break
                self._fold_some(min(_AT_ONCE, waiting - done))
                if self._taken:
                    with guard:
                        self._measure_taken()

    def _fold_some(self, most: int) -> None:
        for _ in range(most):
            if not self._inbox:  # A signal handler has flushed.
                return
            work, patience = waiting = self._inbox.popleft()
            try:
                if not work() and time.monotonic() < patience:
                    self._inbox.append(waiting)
            except Exception:  # Unlike a `with`, this is free while nothing goes wrong.
                with guard, bad_input:
                    raise

    def _fold_answer(
        self,
        model: ModelKey | None,
        request_id: str,
        tokens: HostCopy | list[Any],
        prompt_ids: HostCopy | list[Any] | None,
        answer: Answer,
        usage: Usage,
    ) -> bool:
        if (ids := _arrived(tokens)) is None:
            return False
        if prompt_ids is not None:
            if (prompt := _arrived(prompt_ids)) is None:
                return False
            answer = answer._replace(prompt=ends_of(_whole_numbers(prompt, "prompt")))
        ids = _whole_numbers(ids, "token_ids")
        fillers = _generators().get(model, ())
        padding = sum(1 for _ in takewhile(fillers.__contains__, reversed(ids)))
        if padding == len(ids) and set(ids).isdisjoint(fillers[1:]):
            padding = 0  # With no answer and no end before them, the model wrote the pad tokens.
        if padding and not usage.finish_reason:
            usage = usage._replace(finish_reason="stop")
        if padding > 1:  # One is the answer's own end.
            is_known = padding < TAIL or len(ids) == usage.output_tokens
            length = usage.output_tokens - padding + 1 if is_known else UNKNOWN
            ids, usage = ids[:-padding], usage._replace(output_tokens=length)
        answer = answer._replace(token_ids=ends_of(ids))
        return self._take(model, request_id, answer, usage.finish_reason, usage)

    def _take(self, *taken: *_Taken) -> bool:
        self._taken.append(taken)
        return True

    def _measure_taken(self) -> None:
        taken, self._taken = self._taken, []
        running, now, found = agent.running, time.monotonic(), spreads_of([one[2] for one in taken])
        for (model, request_id, answer, reason, usage), spreads in zip(taken, found, strict=True):
            try:
                quality = measure(answer, reason, spreads)
                if model and (tally := self._tallies.get(model)):
                    tally.add_answer(request_id, answer, quality, reason, now)
                if running:
                    running.requests.add_quality(request_id, quality, usage)
            except Exception:
                with guard, bad_input:
                    raise

    def _fold_entropies(
        self, model: ModelKey, request_ids: Sequence[str | None], copy: HostCopy | list[float]
    ) -> bool:
        if (entropies := _arrived(copy)) is None:
            return False
        samples = [
            (request_id, round(entropy * 1000))
            for request_id, entropy in zip(request_ids, entropies, strict=True)
            if request_id and 0 <= entropy < _MAX_ENTROPY  # A NaN is for the probes to report.
        ]
        if tally := self._tallies.get(model):
            millis = sum(map(operator.itemgetter(1), samples))
            tally.add_numbers(Quality(entropy_millis=millis, entropy_samples=len(samples)))
        if samples and (running := agent.running):
            running.requests.add_entropies(samples)
        return True

    def _fold_numbers(self, model: ModelKey | None, request_id: str, numbers: Quality) -> bool:
        if model and (tally := self._tallies.get(model)):
            tally.add_numbers(numbers)
        if running := agent.running:
            running.requests.add_quality(request_id, numbers)
        return True


def _generators() -> dict[ModelKey | None, list[object]]:
    """The Transformers models that generate, each with its pad id and then its end ids."""
    found: dict[ModelKey | None, list[object]] = {}
    for model in registry.models():
        if config := getattr(model.instance, "generation_config", None):
            pad, ends = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
            found[model.name, model.version] = [pad, *(ends if isinstance(ends, list) else [ends])]
    return found


def _ends(ids: Any, name: str) -> tuple[HostCopy | list[Any], int]:
    """A copy of a sequence's first and last tokens, and its length."""
    if type(ids) is list:
        return ids[:HEAD] + ids[max(HEAD, len(ids) - TAIL) :], len(ids)
    if isinstance(ids, str | bytes | dict) or not hasattr(ids, "__getitem__"):
        raise TypeError(f"{name} must be a list, array or tensor of ints, not {type(ids).__name__}")
    shape = tuple(getattr(ids, "shape", (0,)))
    if len(shape) == 2 and shape[0] == 1:  # as `generate` returns it
        ids = ids[0]
    elif len(shape) != 1:
        raise ValueError(f"{name} must be one sequence, and has the shape {shape}")
    head, tail = ids[:HEAD], ids[max(HEAD, len(ids) - TAIL) :]
    if not hasattr(ids, "is_cuda"):
        parts = (one.tolist() if hasattr(one, "tolist") else one for one in (head, tail))
        return list(chain(*parts)), len(ids)
    if ids.is_floating_point():
        raise TypeError(f"{name} must be ints, not {ids.dtype}")
    return HostCopy(sys.modules["torch"].cat((head, tail)).long()), len(ids)


def _ends_of_text(text: str) -> str:
    return text if len(text) <= 2 * _TEXT else text[:_TEXT] + text[-_TEXT:]


def _arrived(values: HostCopy | list[Any]) -> list[Any] | None:
    return values.values() if isinstance(values, HostCopy) else values


def _whole_numbers(values: list[Any], name: str) -> list[int]:
    kinds = set(map(type, values))
    if kinds <= {int}:
        return values
    # To read a tensor here could call CUDA.
    if odd := [one for one in kinds if hasattr(one, "is_cuda") or not hasattr(one, "__index__")]:
        raise TypeError(f"{name} must hold ints, not {odd[0].__name__}")
    return list(map(operator.index, values))


def _number(value: Any, name: str) -> float:
    if (
        isinstance(value, str)
        or getattr(value, "is_cuda", False)
        or not hasattr(value, "__float__")
    ):
        raise TypeError(f"{name} must be a number on the host, not {type(value).__name__}")
    if not (math.isfinite(number := float(value)) and 0 <= number < 2**31):
        raise ValueError(f"{name} must be from 0 to 2**31, not {number}")
    return number


outputs = OutputRecorder()
reset_in_child(outputs.reset)
