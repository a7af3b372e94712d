"""A trace for each of a worker's steps, and the requests of a step that fails."""

from contextlib import ExitStack
from typing import Any

from tensortap._base import context
from tensortap._base.forks import reset_in_child
from tensortap.errors.capture import capture_exception
from tensortap.integrations.engines.vllm.patching import Feature
from tensortap.integrations.engines.vllm.request_ids import external
from tensortap.profiler.api import begin, event
from tensortap.profiler.event import Event
from tensortap_proto import attributes as names

_feature = Feature("steps")
# vLLM forks inside its start-up span, which then never ends in the child.
_inherited: object = None


def _note_inherited_span() -> None:
    global _inherited
    _inherited = context.current_span()


reset_in_child(_note_inherited_span)


class Steps:
    """A step is a call of `execute_model` and, if that returns None, one of `sample_tokens`."""

    def __init__(self, model: tuple[str, str | None] | None) -> None:
        self._model = model
        self._warming_up = False
        self._step: Event | None = None
        self._request_ids: list[str] = []
        self._call = ExitStack()

    def attach(self, worker: Any) -> None:
        wrap = _feature.wrap
        _feature.works()
        wrap(worker, "compile_or_warm_up_model", before=self._warm_up, after=self._serve)
        wrap(worker, "execute_model", before=self._execute, after=self._executed)
        wrap(worker, "sample_tokens", before=self._sample, after=self._sampled)

    def _warm_up(self, *_: Any, **__: Any) -> None:
        self._warming_up = True

    def _serve(self, result: Any, error: BaseException | None) -> None:
        self._warming_up = False

    def _execute(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        self._end(None)
        if self._warming_up or not (tokens := scheduler_output.num_scheduled_tokens):
            return
        if _inherited is not None and context.current_span() is _inherited:
            context.variable.set({})
        self._request_ids = list(tokens)
        attributes: dict[str, object] = {
            names.STEP_REQUESTS: len(tokens),
            names.STEP_TOKENS: sum(tokens.values()),
        }
        with _feature:  # Listing every request in every step would dwarf all other telemetry.
            if new := [external(one.req_id) for one in scheduler_output.scheduled_new_reqs]:
                attributes[names.STEP_NEW_REQUEST_IDS] = list(dict.fromkeys(new))
        self._enter_model()
        self._step = begin("session", "vllm.step", attributes=attributes)
        self._call.enter_context(event("op", "vllm.execute_model", parent=self._step))

    def _executed(self, result: Any, error: BaseException | None) -> None:
        self._leave(error)
        if result is not None or error is not None:
            self._end(error)

    def _sample(self, *_: Any, **__: Any) -> None:
        if self._step is not None:
            self._enter_model()
            self._call.enter_context(event("op", "vllm.sample_tokens", parent=self._step))

    def _sampled(self, result: Any, error: BaseException | None) -> None:
        self._leave(error)
        self._end(error)

    def _enter_model(self) -> None:
        self._call.callback(context.model.reset, context.model.set(self._model))

    def _leave(self, error: BaseException | None) -> None:
        if error is None:
            self._call.close()
            return
        if self._step is not None and isinstance(error, Exception):
            # First, so that the report which counts is the one that names the requests.
            request_ids = list(dict.fromkeys(map(external, self._request_ids)))
            capture_exception(error, attributes={names.REQUEST_ID: request_ids})
        self._call.__exit__(type(error), error, error.__traceback__)

    def _end(self, error: BaseException | None) -> None:
        if self._step is not None:
            self._step.end(error=error)
            self._step = None
