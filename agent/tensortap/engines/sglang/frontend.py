"""Follows the requests in SGLang's front end, its `TokenizerManager`, and fails its health check.

A request has a sequence for each prompt and sample. With several samples, SGLang first runs each
prompt alone to fill the prefix cache, and then makes the samples, all under new random ids.

A request with one `rid` is known by it, and with a list each prompt by its own. Without any, an
answer of a `/v1/` route that is not streamed is known by its id, and otherwise each sequence by its
own. SGLang's Rust front end has no hooks, so behind it a request has only its steps.
"""

import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

from tensortap._base.patch import Patch
from tensortap._core.answers import HEAD, TAIL, Answer, ends_of
from tensortap._core.outputs import outputs
from tensortap._core.step import ModelKey
from tensortap.engines.engine import Feature, Hook
from tensortap.engines.health import ReplicaHealth
from tensortap.engines.serving import ServedRequests
from tensortap.engines.sglang import labels
from tensortap.engines.sglang.scheduler import served_model
from tensortap_proto.request_records import Usage

HEALTH_ROUTES = ("/health", "/health_generate", "/ping", "/ready")

_OPEN = "tensortap_open"  # on a sequence's state
# The sampling parameters by which a client bends an answer.
_FORCING = (
    "ebnf",
    "ignore_eos",
    "json_schema",
    "logit_bias",
    "min_new_tokens",
    "regex",
    "structural_tag",
)

_requests, _outputs = Feature("SGLang", "requests"), Feature("SGLang", "outputs")


class _Sequence(NamedTuple):
    """A sequence that has begun and not yet finished."""

    request_id: str
    counts_prompt: bool  # in its request's usage, which has each prompt's tokens once
    prompt: Sequence[int] | str | None


@dataclass(slots=True)
class _Request:
    """One call of `generate_request`."""

    ids: list[str]  # for each prompt, as the client knows it
    samples: int  # of each prompt
    is_named: bool  # by its client
    is_joined: bool  # its sequences are all known by their prompt's id
    traceparent: str | None
    arrival: float
    renamed: int = 0  # how many new ids SGLang has drawn for it
    timed: set[str] = field(default_factory=set)  # the ids that a sequence gives the times of

    def latest_sample(self) -> tuple[int, int] | None:
        """The numbers of the prompt and sample that the latest new id is for, if it is for one."""
        made = self.renamed - len(self.ids) - 1
        return divmod(made, self.samples) if 0 <= made < len(self.ids) * self.samples else None


_current: ContextVar[_Request | None] = ContextVar("tensortap.sglang.request", default=None)


class FrontEndAdapter:
    """Records requests, as the callbacks of `REQUEST_HOOKS`.

    SGLang awaits nothing between `arriving` and `registered`, so one request at a time is there.
    """

    def __init__(self) -> None:
        self._served = ServedRequests("sglang")
        self._model: ModelKey | None = None
        self._arriving: tuple[Any, Any] | None = None  # the input, and the id that it came with
        self._registering: tuple[Any, Any, Any] | None = None

    def arriving(self, given: Any) -> None:
        self._arriving = given, given.rid

    def registering(self, manager: Any, obj: Any, request: Any = None) -> None:
        self._registering = manager, obj, request

    def registered(self, result: Any, error: BaseException | None) -> None:
        registering, arriving = self._registering, self._arriving
        self._registering = self._arriving = None  # They hold prompts.
        if error is not None or registering is None:
            return
        manager, given, http = registering
        if arriving and arriving[0] is given:
            self._model = self._model or served_model(manager.model_config)
            self._begin(manager.rid_to_state, given, arriving[1], http)
        elif (request := _current.get()) and (place := request.latest_sample()):
            prompt, sample = place
            request_id = request.ids[prompt] if request.is_joined else given.rid
            self._open(
                request, manager.rid_to_state[given.rid], request_id, counts_prompt=not sample
            )

    def renaming(self, original: Callable[[Any], Any], given: Any) -> Any:
        """A first sample takes the random id that was drawn early, for its prompt's own run."""
        result = original(given)
        with _requests:
            if request := _current.get():
                request.renamed += 1
                prompt, sample = request.latest_sample() or (0, -1)
                is_first = sample == 0 and not (request.is_joined and prompt)
                if is_first and not request.is_named and isinstance(result, str):
                    result = given.rid = request.ids[prompt]
        return result

    def finished(self, manager: Any, out: Mapping[str, Any], state: Any, *_: Any) -> None:
        if opened := vars(state).pop(_OPEN, None):
            request_id, counts_prompt, prompt = opened
            meta = out["meta_info"].get
            finish = meta("finish_reason") or {}
            if finish.get("status_code") == HTTPStatus.BAD_REQUEST:
                meta = {}.get  # SGLang ran a stub of one token in its place.
            usage = Usage.of(
                input_tokens=meta("prompt_tokens") if counts_prompt else None,
                output_tokens=meta("completion_tokens"),
                cached_tokens=meta("cached_tokens") if counts_prompt else None,
                preemptions=meta("num_retractions"),
                finish_reason=_reason(finish),
            )
            answer = None
            with _outputs:
                if drafted := meta("spec_num_proposed_drafts"):
                    accepted = meta("spec_num_correct_drafts")
                    outputs.add_drafts(self._model, request_id, drafted=drafted, accepted=accepted)
                if meta("completion_tokens"):
                    answer = _answer(manager, state, prompt)
            self._served.end(request_id, usage, answer)

    def unwinding(self, manager: Any, states: Mapping[str, Any]) -> None:
        """SGLang raises a ValueError both to refuse a request and when its client has left."""
        error = sys.exception()
        status = getattr(error, "status_code", 400 if isinstance(error, ValueError) else 500)
        is_fault = isinstance(error, Exception) and status >= HTTPStatus.INTERNAL_SERVER_ERROR
        for state in states.values():
            if opened := vars(state).pop(_OPEN, None):
                usage = Usage.of(finish_reason="error" if is_fault else "abort")
                self._served.end(opened.request_id, usage)

    def _begin(self, states: Mapping[str, Any], given: Any, own_id: Any, http: Any) -> None:
        _current.set(None)
        prompts = [given.rid] if given.is_single else given.rid[: given.batch_size]
        if prompts[0].startswith(labels.HEALTH_CHECK):
            return
        samples = 1 if given.is_single else getattr(given, "parallel_sample_num", 1)
        # Only there does an answer have one id, its first sequence's, and not one for each.
        has_one_id = http is not None and http.url.path.startswith("/v1/")
        has_one_id = has_one_id and not getattr(given, "stream", False)
        if isinstance(own_id, str):
            ids = [own_id] * len(prompts)
        else:
            ids = prompts if own_id or samples == 1 else [uuid.uuid4().hex for _ in prompts]
            if has_one_id and not own_id:
                ids = ids[:1] * len(ids)
        waited = time.perf_counter() - states[prompts[0]].time_stats.created_time
        request = _Request(
            ids,
            samples,
            is_named=bool(own_id),
            is_joined=bool(own_id) or has_one_id,
            traceparent=_traceparent(given, http),
            arrival=time.time() - waited,
        )
        for prompt, request_id in zip(prompts, ids, strict=True):
            if samples == 1:
                self._open(request, states[prompt], request_id, counts_prompt=True)
            else:
                labels.put(states[prompt].time_stats, labels.Label(request_id))
        if samples > 1:
            _current.set(request)

    def _open(self, request: _Request, state: Any, request_id: str, *, counts_prompt: bool) -> None:
        is_first = request_id not in request.timed
        request.timed.add(request_id)
        labels.put(
            state.time_stats, labels.Label(request_id, request.arrival if is_first else None)
        )
        prompt = state.obj.text
        if (ids := state.obj.input_ids) is not None:  # SGLang frees these once it has sent them.
            prompt = [*ids[:HEAD], *ids[max(HEAD, len(ids) - TAIL) :]]
        setattr(state, _OPEN, _Sequence(request_id, counts_prompt or is_first, prompt))
        waited = time.time() - request.arrival
        self._served.begin(
            request_id, traceparent=request.traceparent, model=self._model, waited=waited
        )


_on = FrontEndAdapter
REQUEST_HOOKS = (
    Hook("generation", "normalize_batch_and_arguments", _on.arriving),
    Hook("generation", "regenerate_rid"),  # `renaming` goes around it
    Hook("embedding", "normalize_batch_and_arguments", _on.arriving),
    Hook("manager", "_init_req_state", _on.registering, _on.registered),
    Hook("manager", "_handle_abort_finish_reason", _on.finished),  # whatever the reason
    Hook("manager", "_release_req_states_on_failure", _on.unwinding),
)


def install() -> None:
    _requests.after_import("sglang.srt.managers.tokenizer_manager", _follow_requests)


def _follow_requests(module: Any) -> None:
    """Every process imports `module`, so a mismatch waits to be shown by one that serves."""

    def starting(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        once.remove()
        with _requests:
            owners = {
                "manager": module.TokenizerManager,
                "generation": module.GenerateReqInput,
                "embedding": module.EmbeddingReqInput,
            }
            if _requests.attach(REQUEST_HOOKS, owners, adapter := FrontEndAdapter()):
                Patch(module.GenerateReqInput, "regenerate_rid", adapter.renaming).apply()
                _requests.works()
        return original(*arguments, **keywords)

    once = Patch(module.TokenizerManager, "__init__", starting).apply()


def fail_health_checks(health: ReplicaHealth, feature: Feature, module: Any) -> None:
    """Make the health routes answer 503 while `health` has a fault.

    It patches the routes, since with several front ends the app runs before plugins are loaded.
    """

    async def answer(original: Any, scope: Any, receive: Any, send: Any) -> None:
        from starlette.responses import PlainTextResponse

        if fault := health.fault():
            original = PlainTextResponse(fault, HTTPStatus.SERVICE_UNAVAILABLE)
        await original(scope, receive, send)

    routes = [one for one in module.app.routes if getattr(one, "path", "") in HEALTH_ROUTES]
    if not routes:
        raise AttributeError(f"its app has no route {HEALTH_ROUTES[0]}")
    for route in routes:
        Patch(route, "app", answer).apply()
    feature.works()


def _answer(manager: Any, state: Any, prompt: Sequence[int] | str | None) -> Answer | None:
    if not state.output_ids:  # A beam search has several.
        return None
    asked = {**(manager.preferred_sampling_params or {}), **state.obj.sampling_params}
    return Answer(
        ends_of(state.output_ids),
        prompt if prompt is None or isinstance(prompt, str) else ends_of(prompt),
        text=state.get_text() or None,
        temperature=0 if asked.get("top_k") == 1 else asked.get("temperature", 1.0),
        forced=any(map(asked.get, _FORCING)) or bool(state.obj.custom_logit_processor),
    )


def _traceparent(given: Any, http: Any) -> str | None:
    """A program that embeds the engine passes the header as an argument."""
    headers = getattr(given, "external_trace_header", None) or getattr(http, "headers", None)
    return headers.get("traceparent") if headers else None


def _reason(finish: Mapping[str, Any]) -> object:
    is_fault = (finish.get("status_code") or 0) >= HTTPStatus.INTERNAL_SERVER_ERROR
    return "error" if is_fault else finish.get("type")
