"""Follows requests through vLLM's front end, and fails them or the health check when asked to.

vLLM's output processor keeps a state for each sequence, whose figures are read when it ends. So
nothing runs for each token, unless a setting needs verdicts.

A beam search has no span and no figures, since vLLM makes a request for each token. Several rounds
under one id, as with built-in tools, show those of the last. A request that the front end refuses
has no record. When a stream of `/v1/responses` is failed, vLLM 0.36 cannot encode its own error
event, so it drops the connection and logs two errors.
"""

import functools
import operator
import time
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any

from tensortap._base.patch import Patch
from tensortap._core import failure
from tensortap._core.answers import Answer, ends_of
from tensortap._core.step import ModelKey
from tensortap.engines.engine import Feature, Hook
from tensortap.engines.health import ReplicaHealth
from tensortap.engines.serving import NON_FINITE, Enforcement, ServedRequests
from tensortap.engines.vllm import verdicts
from tensortap.engines.vllm.worker import client_id, is_beam, model_key
from tensortap_proto.request_ids import is_of_server
from tensortap_proto.request_records import NO_USAGE, Usage

PROCESSOR, LLM = "vllm.v1.engine.output_processor", "vllm.v1.engine.async_llm"
_OFFLINE = "vllm.v1.engine.llm_engine"

_requests, _traces = Feature("vLLM", "requests"), Feature("vLLM", "traceparent")
_outputs = Feature("vLLM", "outputs")

# What the engine's `add_request` was given in this task. Unless vLLM traces, it drops the header.
_caller: ContextVar[tuple[object, ModelKey | None]] = ContextVar(
    "tensortap.vllm.caller", default=(None, None)
)


class RequestFollower:
    """Follows the output processor's sequences to their ends: the callbacks of `REQUEST_HOOKS`."""

    def __init__(self) -> None:
        self._served = ServedRequests("vllm", client_id)
        self._states: dict[str, tuple[Any, Any]] = {}  # with their parameters, by vLLM's own ids
        self._adding: tuple[Any, Any] | None = None

    def adding(self, processor: Any, request: Any, *_: Any, **__: Any) -> None:
        self._adding = processor, request

    def added(self, result: Any, error: BaseException | None) -> None:
        adding, self._adding = self._adding, None
        if adding is None or error is not None:
            return
        processor, request = adding
        own_id = request.request_id
        if (state := processor.request_states.get(own_id)) is None:
            self._end(own_id, "stop")  # It was the end of a streamed input.
        elif own_id not in self._states and not is_beam(own_id):
            traceparent, model = _caller.get()
            waited = time.time() - state.stats.arrival_time if state.stats else 0.0
            self._states[own_id] = state, request.sampling_params
            self._served.begin(own_id, traceparent=traceparent, model=model, waited=waited)

    def releasing(self, processor: Any, req_state: Any, *_: Any, **__: Any) -> None:
        """One that ends with an exception may get no finish reason from vLLM."""
        if req_state.queue and isinstance(error := req_state.queue.output, Exception):
            is_clients = any(kind.__name__ == "VLLMClientError" for kind in type(error).__mro__)
            self._end(req_state.request_id, "rejected" if is_clients else "error")

    def finished(
        self, processor: Any, req_state: Any, finish_reason: object, *_: Any, **__: Any
    ) -> None:
        self._end(req_state.request_id, str(finish_reason))

    def aborted(self, own_ids: Any, error: BaseException | None) -> None:
        for own_id in own_ids or ():
            self._end(own_id, "abort")

    def _end(self, own_id: str, reason: str) -> None:
        if (found := self._states.pop(own_id, None)) is None:
            return
        state, params = found
        figures = tokens = answer = None
        try:
            detokenizer = state.detokenizer
            figures, tokens = _figures(state), detokenizer and detokenizer.num_output_tokens()
        except Exception:  # Unlike a `with`, this is free while nothing goes wrong.
            with _requests:
                raise
        try:
            answer = _answer(state, params) if state.detokenizer and params else None
        except Exception:
            with _outputs:
                raise
        self._served.end(own_id, functools.partial(_usage, own_id, reason, figures, tokens), answer)


_bends = operator.attrgetter(
    *("ignore_eos", "min_tokens", "logit_bias", "allowed_token_ids", "structured_outputs"),
    "trace_decode_token_ids",
)
_figures = operator.attrgetter(
    "stats", "is_prefilling", "request_index", "prompt_len", "num_cached_tokens"
)


def _answer(state: Any, params: Any) -> Answer:
    """With copies of the tokens, since vLLM hands its lists on to the caller."""
    detokenizer, prompt = state.detokenizer, state.prompt_token_ids
    return Answer(
        ends_of(detokenizer.output_token_ids),
        prompt and ends_of(prompt),
        getattr(detokenizer, "output_text", None),
        0.0 if params.top_k == 1 else params.temperature,
        any(_bends(params)),
    )


def _usage(own_id: str, reason: str, figures: Any, output_tokens: int | None) -> Usage:
    """`stats` is None with `--disable-log-stats`, and learns nothing before the first output."""
    if figures:
        stats, is_prefilling, index, prompt_tokens, cached_tokens = figures
        owns_prompt = index == 0 or not is_of_server(client_id(own_id))
        is_timed = stats and not is_prefilling
        with _requests:
            was_scheduled = stats and stats.scheduled_ts and stats.queued_ts
            return Usage.of(
                queue_seconds=stats.scheduled_ts - stats.queued_ts if was_scheduled else None,
                first_token_seconds=stats.first_token_latency if is_timed else None,
                input_tokens=prompt_tokens if owns_prompt else None,
                output_tokens=output_tokens,
                cached_tokens=cached_tokens if owns_prompt and not is_prefilling else None,
                preemptions=stats.num_preemptions if is_timed else None,
                finish_reason=reason,
            )
    return NO_USAGE._replace(finish_reason=reason)


class VerdictReader:
    """Acts on the verdicts that workers send with each token: the callbacks of `VERDICT_HOOKS`."""

    def __init__(self, *, fails: bool, health: ReplicaHealth | None) -> None:
        self._fails, self._health = fails, health
        self._cut_short: list[str] = []  # which the engine core would go on with

    def processing(self, processor: Any, engine_core_outputs: Any, *_: Any, **__: Any) -> None:
        health, states, any_sound = self._health, processor.request_states, False
        for output in engine_core_outputs:
            pooled = output.pooling_output
            if output.num_nans_in_logits or not (pooled is None or pooled.isfinite().all()):
                if state := states.get(output.request_id):
                    self._spoiled(state, output)
            elif health and health.spoiled and (state := states.get(output.request_id)):
                has_result = output.new_token_ids or pooled is not None
                any_sound |= bool(has_result) and (output.finished or not state.is_prefilling)
        if health and any_sound:
            health.spoiled.clear()

    def processed(self, result: Any, error: BaseException | None) -> None:
        cut_short, self._cut_short = self._cut_short, []
        if cut_short and error is None:
            result.reqs_to_abort.extend(cut_short)

    def _spoiled(self, state: Any, output: Any) -> None:
        if self._health:
            request_id = client_id(state.request_id)
            if request_id not in self._health.spoiled:
                self._health.watch()
                self._health.spoiled.add(request_id, hash(tuple(state.prompt_token_ids or ())))
        if self._fails:
            from vllm.exceptions import GenerationError
            from vllm.v1.engine import FinishReason

            was_running = not output.finished
            output.finish_reason = FinishReason.ERROR
            if was_running:
                self._cut_short.append(output.request_id)
            if state.queue:  # The exception takes the place of the token, and ends other samples.
                state.queue.put(error := GenerationError(NON_FINITE))
                failure.mark_reported(error)  # by the probe that saw the same logits


REQUEST_HOOKS = (
    Hook("processor", "add_request", RequestFollower.adding, RequestFollower.added),
    Hook("processor", "_finish_request", RequestFollower.releasing),
    Hook("processor", "_update_stats_from_finished", RequestFollower.finished),
    Hook("processor", "abort_requests", after=RequestFollower.aborted),
)
VERDICT_HOOKS = (
    Hook("processor", "process_outputs", VerdictReader.processing, VerdictReader.processed),
)


def attach(enforcement: Enforcement, health: ReplicaHealth | None) -> None:
    """Hook the front end's classes, if and when this process imports them."""
    working: list[Feature] = []

    def follow(module: Any) -> None:
        owners = {"processor": module.OutputProcessor}
        if _requests.attach(REQUEST_HOOKS, owners, RequestFollower()):
            working.append(_requests)

    def note_callers(module: Any) -> None:
        Patch(module.AsyncLLM, "add_request", _add_request).apply()
        # Not before, or the processes that it forks would list them too.
        _traces.attach([Hook("llm", "__init__", after=_list)], {"llm": module.AsyncLLM}, working)

    def note_model(module: Any) -> None:
        Patch(module.LLMEngine, "add_request", _add_request).apply()

    def read_verdicts(module: Any) -> None:
        reader = VerdictReader(fails=enforcement.fail_requests, health=health)
        if feature.attach(VERDICT_HOOKS, {"processor": module.OutputProcessor}, reader):
            working.append(feature)

    def fail_checks(health: ReplicaHealth, module: Any) -> None:
        around = functools.partial(_check_health, health, module.EngineDeadError)
        Patch(module.AsyncLLM, "check_health", around).apply()
        working.append(verdicts.FAIL_HEALTH)

    _requests.after_import(PROCESSOR, follow)
    _traces.after_import(LLM, note_callers)
    _outputs.after_import(_OFFLINE, note_model)
    if enforcement.needs_verdicts:
        feature = verdicts.feature_of(enforcement)
        feature.after_import(PROCESSOR, read_verdicts)
    if health:
        verdicts.FAIL_HEALTH.after_import(LLM, functools.partial(fail_checks, health))


def _list(features: list[Feature], result: Any, error: BaseException | None) -> None:
    for feature in features:
        feature.works()


def _add_request(original: Callable[..., Any], llm: Any, /, *arguments: Any, **named: Any) -> Any:
    try:
        headers: Mapping[str, str] = named.get("trace_headers") or {}
        _caller.set((headers.get("traceparent"), model_key(llm.model_config)))
    except Exception:  # Unlike a `with`, this is free while nothing goes wrong.
        _caller.set((None, None))
        with _traces:
            raise
    return original(llm, *arguments, **named)


async def _check_health(
    health: ReplicaHealth,
    dead_error: type[Exception],
    original: Callable[..., Awaitable[Any]],
    /,
    *arguments: Any,
    **named: Any,
) -> Any:
    """`/health` answers 503 for this one exception, which ends nothing when it is raised here."""
    result = await original(*arguments, **named)
    if health.fault():
        raise dead_error()
    return result
