"""Reads a canary's batches in one of vLLM's ranks. They count as no step, but can be stuck."""

import sys
from collections.abc import Callable
from typing import Any

from tensortap._base.guard import count
from tensortap._base.patch import Patch
from tensortap.engines.engine import Engine, Hook
from tensortap.engines.vllm.canary_core import CANARY, Turn, is_possible, turn_of

RUNNER = "vllm.v1.worker.gpu.model_runner"


class CanaryReader:
    """Records a canary's layers and logits in one worker, and forces its tokens."""

    def __init__(self, worker: Any, engine: Engine) -> None:
        self._worker, self._engine = worker, engine
        self._turn: Turn | None = None  # of the batch under way
        self._finite = True
        self._patches: list[Patch] = []  # of `_TURN_HOOKS`, while they are applied

    def attach(self, *, layers: bool) -> None:
        with CANARY:
            runner = self._worker.model_runner
            if not is_possible(self._worker.vllm_config):
                return
            if not any(kind.__module__ == RUNNER for kind in type(runner).__mro__):
                CANARY.is_unavailable("the model runner is not the one that GPUs use")
            elif CANARY.attach(HOOKS, self._owners(), self):
                if layers:
                    Patch(sys.modules[RUNNER], "dispatch_cg_and_sync_dp", self._dispatch).apply()
                CANARY.works()

    def executing(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        turn = turn_of(scheduler_output)
        self._turn = turn if turn and turn.rows else None
        if turn := self._turn:
            self._engine.begin_warmup(can_hang=True)
            if not self._patches:
                owners = self._owners()
                self._patches = [CANARY.patch(one, owners, self).apply() for one in _TURN_HOOKS]
            if turn.position == 0:
                self._finite, dtype = True, _coarsest(self._worker.vllm_config)
                text = len(turn.tokens) if turn.is_text else 0
                self._engine.canary.begin(turn.tokens, text=text, dtype=dtype)
            self._engine.canary.rows(0, turn.position, turn.rows)
        else:
            while self._patches:
                self._patches.pop().remove()

    def executed(self, result: Any, error: BaseException | None) -> None:
        if self._turn:
            try:
                self._finite &= error is None and self._engine.canary.layers_are_finite()
            finally:
                self._engine.end_warmup()

    def sampling_tokens(self, *_: Any, **__: Any) -> None:
        if self._turn:
            self._engine.begin_warmup(can_hang=True)

    def sampling(self, hidden_states: Any, *_: Any, **__: Any) -> None:
        if turn := self._turn:
            # A collective, so nothing that could fail on one rank alone comes before it.
            logits = self._worker.model_runner.model.compute_logits(hidden_states[: turn.rows])
            if logits is not None:
                self._engine.canary.logits(turn.position, logits)
                # No client's batch is queued, so this wait is free, and it shows a hung GPU.
                self._finite &= bool(logits.amax().isfinite())

    def sampled(self, result: Any, error: BaseException | None) -> None:
        """A near tie must not change what the next step is given."""
        if (turn := self._turn) and error is None:
            following = min(turn.position + turn.rows, len(turn.tokens) - 1)
            result[0].sampled_token_ids.fill_(turn.tokens[following])

    def sampled_tokens(self, result: Any, error: BaseException | None) -> None:
        turn, self._turn = self._turn, None
        if turn is None:
            return
        self._engine.end_warmup()
        if error is None and turn.position + turn.rows == len(turn.tokens):
            if self._finite:
                self._engine.canary.end()
            else:  # A client may have left the NaN in the cache. If not, the probes report it.
                count("canaries.skipped")
                self._engine.canary.abandon()

    def _owners(self) -> dict[str, Any]:
        return {"worker": self._worker, "runner": self._worker.model_runner}

    def _dispatch(self, original: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """A CUDA graph calls no hook, so the prompt runs without one, as a long prompt does."""
        if self._turn and self._turn.rows > 1 and "need_eager" in named:
            named["need_eager"] = True
        return original(*arguments, **named)


def _coarsest(config: Any) -> str:
    cache = str(config.cache_config.cache_dtype)
    if cache not in ("auto", "float16", "bfloat16"):
        return cache
    return str(config.model_config.quantization or config.model_config.dtype)


_on = CanaryReader
# Applied only for a canary's batches, so that the clients' steps do not pay for them.
_TURN_HOOKS = (
    Hook("worker", "sample_tokens", _on.sampling_tokens, _on.sampled_tokens),
    Hook("runner", "sample", _on.sampling, _on.sampled),
)
HOOKS = (
    Hook("worker", "execute_model", _on.executing, _on.executed),
    *(Hook(one.owner, one.method) for one in _TURN_HOOKS),
)
