"""Checks each step's final hidden states and logits, and on request its layers."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import nn

from tensortap.integrations.engines.vllm import watched
from tensortap.integrations.engines.vllm.patching import Feature
from tensortap.integrations.engines.vllm.request_ids import external
from tensortap.integrations.engines.vllm.survey import OLD_RUNNER
from tensortap.integrations.engines.vllm.weights import Weights
from tensortap.tensors.observe import observe
from tensortap.tensors.watching import Watch, watch

_OLD_RUNNER = "vllm.v1.worker.gpu_model_runner"
_TAIL = 64  # tokens of a prompt

_probes, _logits = Feature("probes"), Feature("logits")
_layers, _rows = Feature("layers"), Feature("request_ids")


class Probes:
    """One step of the watch covers a forward pass and its logits, so a fault is one anomaly.

    Layers and hidden states have a row for each token. The logits have one for each request, or
    one for each token when all requests verify drafts, and the watch tells these apart by count.
    """

    def __init__(self, worker: Any, model: tuple[str, str | None] | None) -> None:
        self._worker, self._model = worker, model
        self._layers = False
        self._weights = Weights(worker)
        self._watch: Watch | None = None
        self._watched: nn.Module | None = None  # The watch holds it only weakly.
        self._step: ExitStack | None = None
        self._warmups: list[ExitStack] = []
        self._repetitive: set[str] = set()  # requests
        self._probing = False

    def attach(self, *, layers: bool) -> None:
        worker, wrap = self._worker, _probes.wrap
        wrap(worker, "load_model", after=self._loaded)
        wrap(worker, "shutdown", before=self._close)
        wrap(worker, "compile_or_warm_up_model", before=self._warm_up, after=self._warmed_up)
        self._weights.attach()
        with _probes:
            runner = worker.model_runner
            if any(kind.__module__ == _OLD_RUNNER for kind in type(runner).__mro__):
                for feature in (_probes, _logits, *[_layers] * layers):
                    feature.is_unavailable(OLD_RUNNER)
                return
            self._probing = True
            wrap(worker, "execute_model", before=self._scheduled)
            wrap(runner, "sample", before=self._sample, after=self._end)
            wrap(runner, "pool", before=self._pool, after=self._end)
            if layers:
                self._attach_to_forward(worker, runner)

    def _attach_to_forward(self, worker: Any, runner: Any) -> None:
        """Without all of these, a layer's probe would take padding or dummy data for real."""
        with _layers:
            dummies = [(worker, "determine_available_memory")]
            dummies += [(runner, "_dummy_run"), (runner, "capture_model")]
            for owner, name in [*dummies, (runner, "prepare_inputs")]:
                getattr(owner, name)
            for owner, name in dummies:
                _layers.wrap(owner, name, before=self._warm_up, after=self._warmed_up)
            _layers.wrap(runner, "prepare_inputs", after=self._prepared)
            # A pipeline stage before the last never samples.
            _layers.wrap(worker, "sample_tokens", after=self._end)
            _layers.wrap(worker, "execute_model", after=self._executed)
            self._layers = True

    def _loaded(self, result: Any, error: BaseException | None) -> None:
        """The weights' memory pool is closed by now, and memory is yet to be measured."""
        self._close()
        if error is not None:
            return
        model, layers = self._worker.get_model(), None
        if self._layers:
            with _layers:
                layers = watched.layers(model, self._worker.vllm_config)
        self._layers = layers is not None
        self._watched = watched.no_layers(model) if layers is None else layers
        name, version = self._model or (type(model).__name__, None)
        self._watch = watch(
            self._watched, name=name, version=version, **self._weights.options(model)
        )
        self._weights.follow(self._watch)
        self._watch._monitor.advises = False
        if not self._probing:
            return
        with _logits:
            runner = self._worker.model_runner
            _logits.works()
            _logits.wrap(runner.model_state, "compute_sample_logits", after=self._projected)
            if runner.batch_sharder is not None:
                _logits.is_unavailable("sampling is sharded by batch")

    def _close(self, *_: Any, **__: Any) -> None:
        self._end()
        if self._watch:
            self._watch.close()
        self._watch = self._watched = None
        self._weights.follow(None)

    def _warm_up(self, *_: Any, **__: Any) -> None:
        self._end()
        self._warmups.append(ExitStack())
        if self._watch:
            self._warmups[-1].enter_context(self._watch.warmup())

    def _warmed_up(self, result: Any, error: BaseException | None) -> None:
        self._warmups.pop().close()

    def _scheduled(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        """A prompt that repeats one token makes a sound layer hundreds of times larger."""
        with _rows:
            self._repetitive -= scheduler_output.finished_req_ids
            for new in scheduler_output.scheduled_new_reqs:
                tail = (new.prompt_token_ids or [])[-_TAIL:]
                if len(set(tail)) <= max(len(tail) // 4, 1):
                    self._repetitive.add(new.req_id)

    def _prepared(self, input_batch: Any, error: BaseException | None) -> None:
        self._end()
        if self._layers and error is None:
            self._begin(input_batch)

    def _executed(self, result: Any, error: BaseException | None) -> None:
        if result is not None or error is not None:
            self._end(result, error)

    def _sample(self, hidden_states: Any, input_batch: Any, *_: Any, **__: Any) -> None:
        if self._step is None:
            self._begin(input_batch)
        self._observe("hidden_states", hidden_states)

    def _pool(self, *_: Any, **__: Any) -> None:
        if (state := self._worker.model_runner.execute_model_state) is not None:
            self._sample(state.hidden_states, state.input_batch)

    def _projected(self, logits: Any, error: BaseException | None) -> None:
        self._observe("logits", logits)  # now, before masks and penalties change them in place

    def _observe(self, name: str, tensor: Any) -> None:
        if self._step is not None and tensor is not None:
            observe(name, tensor)

    def _begin(self, batch: Any) -> None:
        if self._watch is None or self._warmups:
            return
        request_ids: list[str] = []
        rows, phase, typical = None, "mixed", False
        with _rows:
            request_ids = [external(one) for one in batch.req_ids]
            # Adaptive verification shares out the draft tokens on the GPU, unseen by the host.
            adaptive = self._worker.model_runner.adaptive_verification is not None
            if not (adaptive and batch.num_draft_tokens):
                rows = np.diff(batch.query_start_loc_np[: len(request_ids) + 1]).tolist()
            typical = self._repetitive.isdisjoint(batch.req_ids)
            if not batch.has_prefill:
                phase = "decode"
            elif batch.is_prefilling_np.all():
                phase = "prefill"
        scope = self._watch.warmup()  # Unchecked, if padding cannot be told from a fault.
        with _probes:
            scope = self._watch.step(
                request_ids, live_rows=batch.num_tokens, rows_per_request=rows, phase=phase
            )
            if scope._step:
                scope._step.typical = typical
        self._step = ExitStack()
        self._step.enter_context(scope)

    def _end(self, result: Any = None, error: BaseException | None = None) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None if error is None else type(error), error, None)
