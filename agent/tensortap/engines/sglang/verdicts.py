"""Learns whose logits were not finite, to fail those requests or the replica's health check.

A stream from `/generate` still has the bad token in the last chunk, with the error.
"""

from http import HTTPStatus
from typing import Any

from tensortap.engines.engine import Feature, Hook
from tensortap.engines.health import ReplicaHealth
from tensortap.engines.serving import NON_FINITE, Enforcement, nonfinite_rows
from tensortap.engines.sglang import labels

_ATTRIBUTE = "tensortap_verdicts"  # of a batch's result, which waits while the next batch runs

_fail_requests, _fail_health = Feature("SGLang", "fail_requests"), Feature("SGLang", "fail_health")


class Verdicts:
    """Finds one scheduler's sequences with bad logits, as the callbacks of `VERDICT_HOOKS`.

    All ranks must end a request in the same step. They do, since each has the same whole logits.
    """

    def __init__(self, enforcement: Enforcement, health: ReplicaHealth | None) -> None:
        self._fails_requests, self._health = enforcement.fail_requests, health
        self.feature = _fail_requests if enforcement.fail_requests else _fail_health
        self._vocabulary = 0
        self._latest: tuple[Any, Any] | None = None  # the flags, and the event of their arrival

    def attach(self, owners: dict[str, Any]) -> None:
        from sglang.srt.runtime_context import get_parallel

        with self.feature:
            runner = owners["runner"]
            self._vocabulary = runner.model_config.vocab_size
            if not runner.is_generation:
                self.feature.is_unavailable("the model has no logits")
            elif get_parallel().pp_size > 1 or not runner.spec_algorithm.is_none():
                reason = "with pipeline stages or drafts, not all ranks have the whole logits"
                self.feature.is_unavailable(reason)
            elif self.feature.attach(VERDICT_HOOKS, owners, self):
                self.feature.works()

    def forwarded(self, result: Any, error: BaseException | None) -> None:
        import torch

        self._latest = None
        logits = None if error else getattr(result.logits_output, "next_token_logits", None)
        if logits is not None and logits.shape[-1] >= self._vocabulary:
            flags, arrival = nonfinite_rows(logits).to("cpu", non_blocking=True), None
            if not logits.is_cpu:
                arrival = torch.get_device_module(logits.device).Event()
                arrival.record()
            self._latest = flags, arrival

    def worked(self, result: Any, error: BaseException | None) -> None:
        latest, self._latest = self._latest, None
        if latest and error is None:
            setattr(result, _ATTRIBUTE, latest)

    def processing(self, batch: Any, result: Any, *_: Any, **__: Any) -> None:
        flags, arrival = getattr(result, _ATTRIBUTE, (None, None))
        if flags is None or len(flags) != len(batch.reqs):
            return
        if arrival is not None:
            arrival.synchronize()  # SGLang is about to wait for the tokens, which come after them.
        for sequence, is_spoiled in zip(batch.reqs, flags.tolist(), strict=True):
            if sequence.finished() or sequence.rid.startswith(labels.HEALTH_CHECK):
                continue
            if is_spoiled:
                self._spoiled(sequence)
            elif self._health and self._health.spoiled and _shows_health(sequence):
                self._health.spoiled.clear()

    def _spoiled(self, sequence: Any) -> None:
        if self._health:
            prompt = hash(tuple(sequence.origin_input_ids))
            self._health.spoiled.add(labels.of(sequence).request_id, prompt)
        if self._fails_requests and sequence.to_finish is None:
            from sglang.srt.managers.scheduler import FINISH_ABORT

            sequence.to_finish = FINISH_ABORT(NON_FINITE, HTTPStatus.INTERNAL_SERVER_ERROR)


def _shows_health(sequence: Any) -> bool:
    """A finite first token says too little of a replica, unless it is also the last."""
    return bool(sequence.output_ids) or sequence.sampling_params.max_new_tokens == 1


VERDICT_HOOKS = (
    Hook("runner", "forward", after=Verdicts.forwarded),
    Hook("worker", "forward_batch_generation", after=Verdicts.worked),
    Hook("scheduler", "process_batch_result", Verdicts.processing),
)
