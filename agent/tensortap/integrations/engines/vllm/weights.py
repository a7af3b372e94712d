"""Keeps checksums away from weights that vLLM is changing, or whose memory it has unmapped."""

import os
from contextlib import ExitStack
from typing import Any

from tensortap.integrations.engines.vllm.patching import Feature
from tensortap.tensors.watching import Watch

_checksums = Feature("checksums")
_DISTURBING = (
    "sleep",
    "discard",
    "checkpoint_prepare",
    "reset_weights",
    "reload_weights",
    "start_weight_update",
    "start_draft_weight_update",
)


class Weights:
    """An update lasts until the next real step, the only sure sign that weights are back."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._watch: Watch | None = None
        self._update: ExitStack | None = None
        self._warming_up = False
        self._safe = False  # whether every way of disturbing the weights is known

    def attach(self) -> None:
        with _checksums:
            for name in (*_DISTURBING, "has_incomplete_weight_update"):
                getattr(self._worker, name)
            for name in _DISTURBING:
                _checksums.wrap(self._worker, name, before=lambda *_, **__: self._pause(None))
            _checksums.wrap(
                self._worker,
                "compile_or_warm_up_model",
                before=self._warm_up,
                after=self._warmed_up,
            )
            _checksums.wrap(self._worker, "execute_model", before=self._executing)
            self._safe = True

    def options(self, model: Any) -> dict[str, Any]:
        """Those of `watch`."""
        with _checksums:
            config = self._worker.vllm_config
            parallel = config.parallel_config
            shard = (
                f"rank {self._worker.rank} of tp {parallel.tensor_parallel_size}, "
                f"pp {parallel.pipeline_parallel_size}"
            )
            if parallel.data_parallel_size > 1:  # Experts are spread over these ranks too.
                shard += f", dp {parallel.data_parallel_rank} of {parallel.data_parallel_size}"
            wanted = self._safe and _wanted(config)
            return {"checksums": model if wanted else False, "shard": shard}
        return {"checksums": False}

    def follow(self, watch: Watch | None) -> None:
        """Call it with None only once the previous watch is closed, and so reads nothing."""
        self._end_update()
        self._watch = watch
        self._pause("")  # Warm-up may still repack weights, and does so alike in all replicas.

    def _executing(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        if self._update and not self._warming_up and scheduler_output.num_scheduled_tokens:
            self._resume()

    def _resume(self) -> None:
        if self._update:
            with _checksums:
                if not self._worker.has_incomplete_weight_update():
                    self._end_update()

    def _warm_up(self, *_: Any, **__: Any) -> None:
        self._warming_up = True

    def _warmed_up(self, result: Any, error: BaseException | None) -> None:
        self._warming_up = False
        if error is None:
            self._resume()

    def _pause(self, revision: str | None) -> None:
        if self._safe and self._watch and not self._update:
            self._update = ExitStack()
            self._update.enter_context(self._watch.updating(revision))

    def _end_update(self) -> None:
        update, self._update = self._update, None
        if update:
            update.close()


def _wanted(config: Any) -> bool:
    if os.environ.get("TENSORTAP_VLLM_CHECKSUMS", "").strip().lower() in ("0", "false"):
        _checksums.is_off("TENSORTAP_VLLM_CHECKSUMS is 0")
        return False
    if config.parallel_config.enable_eplb or config.offload_config.prefetch.offload_group_size:
        reason = "expert load balancing and prefetch offloading rewrite weights in place"
        _checksums.is_unavailable(reason)
        return False
    return True
