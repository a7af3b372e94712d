"""Runs the canary in SGLang's schedulers, on all ranks of a replica or on none.

The first rank puts a marker among the requests that it broadcasts. Each rank takes it out again,
and before it handles anything else runs the canary as a request in a batch of its own. So the
canary has SGLang's KV cache, attention and graphs, but is never in a queue, a client's batch, the
sampler or the output stream. Nothing can retract, abort or count it, or find the scheduler busy.
"""

import contextlib
import time
import uuid
from array import array
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from tensortap._base.guard import reraise_interruption
from tensortap._base.patch import Patch
from tensortap.engines.engine import Engine, Feature, missing_names
from tensortap.tensors.canary.pace import RUNS, Pace
from tensortap.tensors.canary.text import LENGTH, plain_tokens

_MANAGERS = "sglang.srt.managers"
NEEDED = (
    f"{_MANAGERS}.req:Req.init_next_round_input",
    f"{_MANAGERS}.schedule_batch:ScheduleBatch.prepare_for_decode",
    f"{_MANAGERS}.scheduler:Scheduler._apply_war_barrier",
    f"{_MANAGERS}.scheduler:Scheduler.feed_watchdog",
    f"{_MANAGERS}.scheduler_components.pause_state:PauseState.may_launch",
    f"{_MANAGERS}.scheduler_components.request_receiver:SchedulerRequestReceiver.recv_requests",
    "sglang.srt.mem_cache.common:release_kv_cache",
)

_MARKER = "tensortap.canary"  # What clients send arrives as SGLang's own types, and never as a str.
_DECODES = 2  # steps. The canary's last token is only what the last of them should predict.
_RETRY_SECONDS = 1.0
_READY_RETRIES = 30  # for the other ranks to attach their canaries
_FAILURE_TIMEOUT = timedelta(seconds=10)  # for the other ranks to say that they have failed too

feature = Feature("SGLang", "canary")


def attach(scheduler: Any, engine: Engine, *, layers: bool) -> None:
    if reason := _unsupported_reason(scheduler):
        feature.is_unavailable(reason)
    else:
        SchedulerCanary(scheduler, engine, layers=layers).attach()


class SchedulerCanary:
    """Runs the canary on one rank. Only the first rank of a replica decides when."""

    def __init__(self, scheduler: Any, engine: Engine, *, layers: bool) -> None:
        from sglang.srt.runtime_context import get_parallel

        self._scheduler, self._engine, self._with_layers = scheduler, engine, layers
        self._runner = scheduler.tp_worker.model_runner
        tokenizer, config = scheduler.tokenizer, scheduler.model_config
        encode = None if tokenizer is None else tokenizer.encode
        self._tokens, is_text = plain_tokens(encode, config.vocab_size)
        # A model for speech or scanned pages may be sound, and yet poor at plain text.
        self._text = len(self._tokens) if is_text and not config.is_multimodal else 0
        self._pace, self._retry_at, self._waits = Pace(), 0.0, 0
        self._is_cold = True
        parallel = get_parallel()
        self._rank, self._ranks = parallel.tp_rank, parallel.tp_size
        self._store = parallel.tp_group.cpu_group.get_group_store() if self._ranks > 1 else None
        self._all_are_ready = self._store is None

    def attach(self) -> None:
        Patch(type(self._scheduler.request_receiver), "recv_requests", self._receiving).apply()
        if self._store:
            self._store.set(self._keys("ready")[self._rank], "1")
        feature.works()

    def _receiving(
        self, receive: Callable[..., Any], receiver: Any, local_reqs: list[Any] | None = None
    ) -> Any:
        if self._rank == 0:
            with feature:
                if self._is_due():
                    local_reqs = [*(local_reqs or ()), _MARKER]
        received = receive(receiver, local_reqs=local_reqs)
        if _MARKER in received:
            received.remove(_MARKER)
            self._round()
        return received

    def _is_due(self) -> bool:
        scheduler, now = self._scheduler, time.monotonic()
        if feature.failed or now < self._retry_at or not self._pace.due(now):
            return False
        # A full batch has a free place once a request ends, which is before the next is admitted.
        return (
            not (self._engine.updating or scheduler.weight_updater.offload_tags)
            and scheduler.pause_state.may_launch()
            and scheduler.req_to_token_pool.available_size() > 0
            and self._ranks_are_ready()
        )

    def _ranks_are_ready(self) -> bool:
        """A rank on another node may have other settings, or no plugin. A marker would kill it."""
        if self._store and not self._all_are_ready:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._all_are_ready = self._store.check(self._keys("ready"))
            self._waits += 1
            if self._waits == _READY_RETRIES and not self._all_are_ready:
                _disable("another rank has it off or unavailable")
        return self._all_are_ready

    def _round(self) -> None:
        """Run one round. It raises, as a failed step would, only if other ranks are waiting."""
        scheduler, began = self._scheduler, time.monotonic()
        self._retry_at = began + _RETRY_SECONDS
        try:
            if not scheduler.token_to_kv_pool_allocator.check_decode_capacity(
                num_tokens=len(self._tokens) + 2 * scheduler.page_size,
                tree_cache=scheduler.tree_cache,
            ):
                return  # All ranks have the same pools, and so skip it alike.
            with self._aside():
                for _ in range(RUNS):
                    latest = time.monotonic()
                    self._run()
            if self._is_cold:  # The first run loads kernels, which the first request would have.
                self._is_cold, began = False, latest - (RUNS - 1) * (time.monotonic() - latest)
        except Exception as error:
            reraise_interruption(error)
            if not self._all_have_failed():
                raise
            self._engine.canary.abandon()
            _disable(f"it has failed: {type(error).__name__}: {error}")
        now = time.monotonic()
        self._pace.charge(now - began, now)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Keep the canary's steps apart from the batch under way, and out of SGLang's metrics."""
        scheduler, runner = self._scheduler, self._runner
        # With overlap a batch is under way, and may still use memory that has been freed.
        scheduler.device_module.synchronize()
        scheduler.feed_watchdog()
        batch, timer = scheduler.cur_batch_for_debug, runner.device_timer
        graphs = runner.prefill_cuda_graph_runner
        runner.device_timer = None
        if self._with_layers:
            runner.prefill_cuda_graph_runner = None  # A graph's replay calls no hook of a layer.
        try:
            yield
        finally:
            scheduler.cur_batch_for_debug, runner.device_timer = batch, timer
            runner.prefill_cuda_graph_runner = graphs

    def _run(self) -> None:
        from sglang.srt.managers.req import Req
        from sglang.srt.managers.schedule_batch import ScheduleBatch
        from sglang.srt.mem_cache.common import release_kv_cache
        from sglang.srt.sampling.sampling_params import SamplingParams

        scheduler, tokens, canary = self._scheduler, self._tokens, self._engine.canary
        prompt, cache = len(tokens) - _DECODES - 1, scheduler.tree_cache
        sampling = SamplingParams(temperature=0, max_new_tokens=_DECODES + 1)
        name = f"{_MARKER}.{uuid.uuid4().hex}"  # which no client's request can have
        request = Req(name, "", array("q", tokens[:prompt]), sampling, return_logprob=True)
        request.logprob_start_len = 0  # So no token can come from the radix cache.
        request.init_next_round_input(cache)
        request.lock, request.extend_end = cache.lock(request.last_node), prompt
        with feature:
            canary.begin(tokens, text=self._text, dtype=_coarser_dtype(self._runner))
        try:
            batch = ScheduleBatch.init_new(
                reqs=[request],
                req_to_token_pool=scheduler.req_to_token_pool,
                token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
                tree_cache=cache,
                model_config=scheduler.model_config,
                spec_algorithm=scheduler.spec_algorithm,
            )
            scheduler.cur_batch_for_debug = batch  # Now SGLang's watchdog would see a hang.
            batch.prepare_for_extend()
            self._forward(batch, 0, prompt)
            batch.return_logprob = False
            for position in range(prompt, prompt + _DECODES):
                request.output_ids.append(tokens[position])
                batch.prepare_for_decode()
                self._forward(batch, position, position + 1)
        finally:
            if request.kv.holds_kv:
                release_kv_cache(request, cache, checkpoint=False)
            else:
                cache.unlock(request.lock)
        with feature:
            canary.end()

    def _forward(self, batch: Any, start: int, stop: int) -> None:
        import torch

        scheduler, engine, tokens = self._scheduler, self._engine, self._tokens
        batch.prefill_input_ids_cpu = None
        batch.input_ids = torch.tensor(tokens[start:stop], device=batch.device)
        scheduler.device_module.synchronize()
        with scheduler.forward_stream_ctx:
            with feature:
                engine.begin_warmup(can_hang=True)
                engine.canary.rows(0, start, stop - start)
            try:
                # As a verification does, this stops short of the sampler and its random numbers.
                result = scheduler.tp_worker.forward_batch_generation(batch, is_verify=True)
                scheduler.device_module.synchronize()
                with feature:
                    self._keep(result.logits_output, start, stop)
            finally:
                with feature:
                    engine.end_warmup()
        scheduler.device_module.synchronize()
        scheduler._apply_war_barrier()  # or the next step would wait for this one's event

    def _keep(self, output: Any, start: int, stop: int) -> None:
        canary, vocabulary = self._engine.canary, self._scheduler.model_config.vocab_size
        if start == 0:  # SGLang gives each token's log-probability in the row before it.
            known = output.input_token_logprobs[: stop - 1].tolist()
            canary.log_probabilities(1, known, vocabulary=vocabulary)
        canary.logits(stop - 1, output.next_token_logits[:1, :vocabulary])

    def _all_have_failed(self) -> bool:
        if self._store is None:
            return True
        with contextlib.suppress(RuntimeError):  # The wait has timed out, or a rank is gone.
            self._store.set(self._keys("failed")[self._rank], "1")
            self._store.wait(self._keys("failed"), _FAILURE_TIMEOUT)
            return True
        return False

    def _keys(self, state: str) -> list[str]:
        """Each rank's key in their shared store. Ranks whose canaries differ share none."""
        kind = hash((*self._tokens, _DECODES, RUNS, self._with_layers))
        return [f"{_MARKER}/{kind}/{state}/{rank}" for rank in range(self._ranks)]


def _disable(reason: str) -> None:
    feature.failed = True
    feature.is_unavailable(reason)


def _coarser_dtype(runner: Any) -> str | None:
    """The name of a quantisation, or of a KV cache's dtype that is narrower than the model's."""
    cache = runner.kv_cache_dtype
    narrower = str(cache) if cache.itemsize < runner.dtype.itemsize else None
    return runner.model_config.quantization or narrower


def _unsupported_reason(scheduler: Any) -> str:
    """Why a batch of its own may not be safe in this server, or ""."""
    from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel

    for _, error in missing_names({feature.name: NEEDED}):
        raise AttributeError(error)
    parallel, run, runner = get_parallel(), get_exec(), scheduler.tp_worker.model_runner
    ngrams = runner.ngram_embedding_manager
    limits = scheduler.max_req_input_len, scheduler.max_prefill_tokens
    found = {
        "embedding and reward models": not scheduler.is_generation,
        "speculative decoding": not scheduler.spec_algorithm.is_none(),
        "pipeline parallelism": parallel.pp_size > 1,
        "data-parallel attention and all-to-all experts": scheduler.require_mlp_sync,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_enabled,
        "disaggregation": get_disagg().disaggregation_mode != "null" or get_disagg().language_only,
        "LoRA": scheduler.enable_lora,
        "a KV cache outside the device, or one that moves": (
            scheduler.enable_hierarchical_cache
            or scheduler.enable_lmcache
            or scheduler.enable_unified_cache_external_linker
            or scheduler.enable_hisparse
            or scheduler.enable_unified_memory
        ),
        "the recorder of experts' load": run.moe.expert_distribution_recorder_mode,
        "a model with a state beside its KV cache": (
            scheduler.is_hybrid_ssm
            or scheduler.model_config.is_encoder_decoder
            or scheduler.dllm_config
            or scheduler.uocr_runtime
            or runner.prefill_aware_swa
            or ngrams.enabled
            or ngrams.engram_hasher
        ),
        "a megakernel": run.kernel.enable_nvidia_megakernel or run.kernel.enable_amd_monokernel,
        "a tool that watches every step": runner.canary_manager or runner.forward_observer,
        f"the device {runner.device}": runner.device not in ("cpu", "cuda"),
        f"room for under {LENGTH} tokens in a step": (
            min(*limits, scheduler.chunked_prefill_size or LENGTH) < LENGTH
        ),
    }
    return next((f"it does not run with {what}" for what, holds in found.items() if holds), "")
