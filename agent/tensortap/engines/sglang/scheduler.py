"""Follows one of SGLang's schedulers, which is a rank: its hooks, and its batches as steps.

A step begins with the model runner's `forward`, and ends with the worker's call around that, after
sampling. Only those run on the stream that the model uses. Layers have a row for each token. The
logits have one for each sequence, or for each token when drafts are verified.

The final hidden states are inside SGLang's graphs, so they have no probe.
"""

import contextlib
import itertools
import os
import time
from typing import Any
from weakref import WeakKeyDictionary

from tensortap._core import agent
from tensortap._core.step import ModelKey, Step
from tensortap.engines.engine import (
    Engine,
    Feature,
    Hook,
    repeats_itself,
    start_agent,
    worker_resource,
)
from tensortap.engines.entropy import EntropySampler
from tensortap.engines.health import ReplicaHealth
from tensortap.engines.serving import Enforcement
from tensortap.engines.sglang import canary, labels
from tensortap.engines.sglang.verdicts import Verdicts
from tensortap_proto import replicas
from tensortap_proto.request_records import NO_USAGE, Usage

_CHECKSUMS = "TENSORTAP_SGLANG_CHECKSUMS"  # is 0 where weights are written unannounced

_steps, _step_load = Feature("SGLang", "steps"), Feature("SGLang", "step_load")
_request_ids, _requests = Feature("SGLang", "request_ids"), Feature("SGLang", "requests")
_probes, _logits = Feature("SGLang", "probes"), Feature("SGLang", "logits")
_layers, _checksums = Feature("SGLang", "layers"), Feature("SGLang", "checksums")
_identity, _entropy = Feature("SGLang", "identity"), Feature("SGLang", "entropy")


class SchedulerAdapter:
    """Turns one scheduler's batches into steps, as the callbacks of the hook tables below."""

    def __init__(
        self, scheduler: Any, enforcement: Enforcement, health: ReplicaHealth | None
    ) -> None:
        self._scheduler, self._health = scheduler, health
        self._verdicts = Verdicts(enforcement, health) if enforcement.needs_verdicts else None
        self._engine = Engine("sglang", None)
        self._entropies: EntropySampler | None = None
        self._with_layers = self._follows_weights = self._is_starting = False
        self._in_worker = self._is_dummy = False  # the call that is under way
        # The sequences that have been in a step, and whether each one's prompt repeats itself.
        self._running: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._batch: list[Any] = []  # the sequences that are about to run
        self._new: list[str] = []  # the requests that those bring
        self._resumed: list[str] = []  # and those that SGLang had retracted
        self._retractions: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._processed: list[Any] = []
        # Most steps have the batch of the one before: its ids, its requests, and if it is typical.
        self._latest: tuple[list[str], tuple[str, ...], bool] = [], (), True

    def attach(self, *, layers: bool) -> None:
        self._with_layers = layers
        if not _steps.attach(START_HOOKS, {"scheduler": self._scheduler}, self):
            self._disable_step_checks()

    def loaded(self, result: Any, error: BaseException | None) -> None:
        """Memory is yet to be measured, and graphs to be captured. Draft models come later."""
        if error is not None:
            return
        worker = self._scheduler.tp_worker
        runner = worker.model_runner
        owners = {"scheduler": self._scheduler, "worker": worker, "runner": runner}
        with _identity:
            import torch

            self._engine = Engine("sglang", model := served_model(runner.model_config))
            if _leads_its_ranks():
                self._entropies = EntropySampler(model)
            device = torch.device(runner.device, runner.gpu_id)
            start_agent("sglang", worker_resource(world_rank(), device), role=replicas.RANK)
        if not _steps.attach(STEP_HOOKS, owners, self):
            self._disable_step_checks()
            return
        _steps.works()
        _logits.works()
        _steps.attach(SAMPLING_HOOKS, owners, self)
        _request_ids.attach(BATCH_HOOKS, owners, self)
        if self._verdicts:
            self._verdicts.attach(owners)
        _requests.attach(RESULT_HOOKS, owners, self)
        self._watch(runner.model, owners)
        if self._health:
            self._health.watch(self._engine)
        self._is_starting = True
        self._engine.begin_warmup()

    def started(self, *_: Any, **__: Any) -> None:
        if self._is_starting:
            self._is_starting = False
            self._engine.end_warmup()
            self._settle_weights()
            with canary.feature:
                self._start_canary()

    def stopped(self, result: Any, error: BaseException | None) -> None:
        self._engine.close()

    def capturing(self, *_: Any, **__: Any) -> None:
        self._engine.begin_warmup()

    def captured(self, result: Any, error: BaseException | None) -> None:
        self._engine.end_warmup()

    def weights_changing(self, *_: Any, **__: Any) -> None:
        self._engine.weights_changing()

    def scheduled(self, batch: Any, *_: Any, **__: Any) -> None:
        self._batch, self._new, self._resumed = list(batch.reqs), [], []
        if not batch.forward_mode.is_decode():
            self._latest = [], (), True  # An id may be used again.
            for sequence in self._batch:
                if sequence not in self._running:
                    self._running[sequence] = repeats_itself(sequence.origin_input_ids)
                    self._new.append(labels.of(sequence).request_id)
                retractions = getattr(sequence, "retraction_count", 0)
                if retractions and retractions != self._retractions.get(sequence):
                    self._retractions[sequence] = retractions
                    self._resumed.append(labels.of(sequence).request_id)

    def ran(self, result: Any, error: BaseException | None) -> None:
        self._batch = []

    def working(self, *_: Any, **__: Any) -> None:
        self._in_worker = True

    def worked(self, result: Any, error: BaseException | None) -> None:
        self._in_worker = False
        self._engine.end_step(error)

    def forwarding(self, forward_batch: Any, *_: Any, **__: Any) -> None:
        engine, batch = self._engine, forward_batch
        # A rank that has nothing to do runs an empty batch, to take part in its peers' collectives.
        self._is_dummy = engine.warming_up or not batch.batch_size
        if self._is_dummy:
            engine.begin_warmup()
            return
        self._settle_weights()  # A real step is the only sure sign that they are back.
        step, tokens = Step(phase="mixed", typical=False), len(batch.input_ids)
        step.load = step.live_rows = tokens
        step.resumed, self._resumed = self._resumed, []
        with _request_ids:
            self._describe(step, batch)
        with _step_load:
            self._measure(step, batch)
            step.queued = len(self._scheduler.waiting_queue)
            pools = self._scheduler.pool_stats_observer.get_pool_stats()
            step.kv_cache_usage = pools.get_kv_token_stats()[1]
        engine.begin_step(step, new_requests=self._new if step.request_ids else ())
        self._new = []
        engine.start_checking()
        engine.begin_call("forward")

    def forwarded(self, result: Any, error: BaseException | None) -> None:
        engine = self._engine
        if self._is_dummy:
            self._is_dummy = False
            engine.end_warmup()
            return
        if error is None:
            with _step_load:
                if engine.step:
                    engine.step.graph = bool(result.can_run_graph)
            with _logits:
                self._observe(result.logits_output)  # before masks and penalties change them
            with _entropy:
                self._sample_entropy(result.logits_output)
        if error is None and self._in_worker:
            engine.end_call()
        else:
            engine.end_step(error)

    def sampling(self, *_: Any, **__: Any) -> None:
        self._engine.begin_call("sample")

    def sampled(self, result: Any, error: BaseException | None) -> None:
        self._engine.end_step(error)

    def processing(self, batch: Any, *_: Any, **__: Any) -> None:
        self._processed = list(batch.reqs)

    def processed(self, result: Any, error: BaseException | None) -> None:
        sequences, self._processed = self._processed, []
        for sequence in sequences:
            # With overlap, a sequence is in one more batch after its last.
            if sequence.finished() and self._running.pop(sequence, None) is not None:
                label = labels.of(sequence)
                if agent.running and not label.request_id.startswith(labels.HEALTH_CHECK):
                    agent.running.requests.finish(label.request_id, _times(sequence, label))

    def _start_canary(self) -> None:
        if not all(map(canary.feature.is_wanted, ("TENSORTAP_CANARY", _CHECKSUMS))):
            return
        if self._follows_weights:
            canary.attach(self._scheduler, self._engine, layers=self._with_layers)
        else:
            canary.feature.is_unavailable("changes of the weights cannot be followed")

    def _disable_step_checks(self) -> None:
        verdicts = [self._verdicts.feature] if self._verdicts else []
        for feature in (_probes, canary.feature, *verdicts):
            feature.is_unavailable("steps cannot be followed")

    def _watch(self, model: Any, owners: dict[str, Any]) -> None:
        layers, shard, checksums = [], None, False
        if self._with_layers and _layers.attach(LAYER_HOOKS, owners, self):
            with _layers:
                layers = _language_model(model)
        with _checksums:
            from sglang.srt.managers.scheduler_components import weight_updater

            shard, kind = _shard(), weight_updater.SchedulerWeightUpdaterManager
            hooks = WEIGHT_HOOKS + tuple(h for h in NEWER_WEIGHT_HOOKS if hasattr(kind, h.method))
            checksums = _wants_checksums() and _checksums.attach(hooks, {"updater": kind}, self)
        self._follows_weights = checksums
        with _probes:
            self._engine.model_loaded(
                model, layers=layers, checksums=checksums, shard=shard, outputs=_layer_outputs
            )
        # They may still be loading, and warm-up may repack them, alike in all replicas.
        self._engine.weights_changing(revision="")

    def _describe(self, step: Step, batch: Any) -> None:
        mode, ids = batch.forward_mode, batch.rids or []
        if mode.is_decode() or mode.is_target_verify():
            step.phase = "decode"
        elif not mode.is_mixed():
            step.phase = "prefill"
        if all(one.startswith(labels.HEALTH_CHECK) for one in ids):
            return  # These are nobody's requests, and would come every few seconds.
        if ids != self._latest[0]:
            known = {sequence.rid: labels.of(sequence).request_id for sequence in self._batch}
            typical = not any(map(self._running.get, self._batch))
            self._latest = list(ids), tuple(known.get(one, one) for one in ids), typical
        _, step.request_ids, step.typical = self._latest
        if mode.is_target_verify():
            lengths = [getattr(batch.spec_info, "draft_token_num", 0)] * len(ids)
        else:
            lengths = [] if mode.is_decode() else batch.extend_seq_lens_cpu or []
        if len(lengths) == len(ids) and sum(lengths) == step.live_rows:
            step.row_ends = tuple(itertools.accumulate(lengths))

    def _measure(self, step: Step, batch: Any) -> None:
        step.sequences = batch.batch_size
        # With drafts, only the GPU may know the lengths. The host's are a step behind.
        step.context = int(batch.seq_lens_sum or sum(one.seqlen for one in self._batch))
        if step.phase != "decode" and batch.extend_seq_lens_cpu and batch.extend_prefix_lens_cpu:
            pairs = zip(batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu, strict=False)
            step.attended = int(sum(new * (cached + new) for new, cached in pairs))
        else:
            step.attended = step.context * step.live_rows // step.sequences

    def _observe(self, output: Any) -> None:
        if hasattr(output, "embeddings"):
            if not isinstance(output.embeddings, list):  # They have different lengths.
                self._engine.observe("embeddings", output.embeddings)
        elif not hasattr(output, "tensors"):  # for the next stage of a pipeline
            self._engine.observe("logits", output.next_token_logits)

    def _sample_entropy(self, output: Any) -> None:
        """Only while decoding, since a prefill may stop short of its prompt's end."""
        step, logits = self._engine.step, getattr(output, "next_token_logits", None)
        if not (self._entropies and step and step.phase == "decode") or logits is None:
            return
        is_whole = getattr(output, "next_token_logits_layout", None) is None  # not a rank's share
        if is_whole and step.request_ids and self._entropies.is_due():
            # Of a sequence's rows, only the first follows no draft.
            width, rest = divmod(len(logits), len(step.request_ids))
            if step.row_ends and not rest:
                logits = logits[::width]
            elif len(logits) != len(step.request_ids):
                return
            ids = [None if one.startswith(labels.HEALTH_CHECK) else one for one in step.request_ids]
            self._entropies.sample(logits, ids)

    def _settle_weights(self) -> None:
        if self._engine.updating:
            with _checksums:
                updater = self._scheduler.weight_updater
                if updater._session is None and "weights" not in updater.offload_tags:
                    self._engine.weights_settled()


_on = SchedulerAdapter
START_HOOKS = (
    Hook("scheduler", "init_tp_model_worker", after=_on.loaded),
    Hook("scheduler", "run_event_loop", _on.started, _on.stopped),
)
STEP_HOOKS = (
    Hook("worker", "forward_batch_generation", _on.working, _on.worked),
    Hook("runner", "forward", _on.forwarding, _on.forwarded),
)
SAMPLING_HOOKS = (Hook("runner", "sample", _on.sampling, _on.sampled),)
BATCH_HOOKS = (Hook("scheduler", "run_batch", _on.scheduled, _on.ran),)
RESULT_HOOKS = (Hook("scheduler", "process_batch_result", _on.processing, _on.processed),)
# Graphs are also captured while serving, and a layer's probe would take the dummy data for real.
LAYER_HOOKS = (
    Hook("runner", "init_decode_cuda_graph", _on.capturing, _on.captured),
    Hook("runner", "init_prefill_cuda_graph", _on.capturing, _on.captured),
)
WEIGHT_HOOKS = (
    Hook("updater", "begin_weight_update", _on.weights_changing),
    Hook("updater", "check_weights", _on.weights_changing),  # It can overwrite them.
    Hook("updater", "release_memory_occupation", _on.weights_changing),
    Hook("updater", "update_weights_from_disk", _on.weights_changing),
    Hook("updater", "update_weights_from_distributed", _on.weights_changing),
    Hook("updater", "update_weights_from_ipc", _on.weights_changing),
    Hook("updater", "update_weights_from_tensor", _on.weights_changing),
)
# SGLang 0.5 lacks these.
NEWER_WEIGHT_HOOKS = (Hook("updater", "plugin_weight_update", _on.weights_changing),)


def served_model(config: Any) -> ModelKey:
    """The version of a model from the hub is its commit, whatever revision was asked for."""
    from huggingface_hub import try_to_load_from_cache  # SGLang depends on it.
    from sglang.srt.runtime_context import get_serving

    version, cached = config.revision, None
    if not os.path.exists(config.model_path):
        with contextlib.suppress(OSError, ValueError):  # The name is not of the hub's form.
            cached = try_to_load_from_cache(config.model_path, "config.json", revision=version)
    if isinstance(cached, str):
        version = os.path.basename(os.path.dirname(cached))
    return get_serving().served_model_name, version


def world_rank() -> int:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    return int(parallel.pp_rank * parallel.tp_size + parallel.tp_rank)


def _leads_its_ranks() -> bool:
    """Whether this is the first of the ranks that have the same batches."""
    from sglang.srt.runtime_context import get_parallel

    return not (get_parallel().attn_tp_rank or get_parallel().attn_cp_rank)


def _times(sequence: Any, label: labels.Label) -> Usage:
    """The times in queue and to the first token, which the front end knows only with metrics on."""
    stats = sequence.time_stats
    if label.arrival is None:
        return NO_USAGE
    first_token = None
    if stats.prefill_finished_time:
        first_token = time.time() - label.arrival
        first_token -= time.perf_counter() - stats.prefill_finished_time
    return Usage.of(queue_seconds=stats.get_queueing_time(), first_token_seconds=first_token)


def _layer_outputs(arguments: tuple[Any, ...], output: Any) -> Any:
    """Most layers return only what they add, and keep the residual in the batch. It is traced.

    While the ranks have yet to sum what they add, that is in a wrapper.
    """
    if hasattr(output, "contribution"):
        output = output.contribution.value
    if not isinstance(output, tuple):
        for argument in arguments:
            if (stream := getattr(argument, "residual_stream", None)) is not None:
                return output, stream.residual
    return output


def _language_model(model: Any) -> list[str]:
    """Name the children of `model` whose layers get probes, or warn and name none.

    An image or audio encoder is left out, since its rows are not the batch's tokens.
    """
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.runtime_context import get_exec, get_parallel

    parallel, run = get_parallel(), get_exec()
    if run.overlap.enable_two_batch_overlap or run.kernel.enable_nvidia_megakernel:
        _layers.is_unavailable("two-batch overlap and megakernels do not call the layers")
    elif (
        max(parallel.attn_dp_size, parallel.attn_cp_size) > 1
        or parallel.enable_layernorm_sp
        or parallel.enable_attn_tp_input_scattered
        or run.moe.moe_a2a_backend != "none"
    ):
        _layers.is_unavailable("each rank holds only some of a batch's tokens")
    else:
        return [
            name
            for name, child in model.named_children()
            if any(isinstance(module, RadixAttention) for module in child.modules())
        ]
    return []


def _shard() -> str:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    shard = f"rank {world_rank()} of tp {parallel.tp_size}, pp {parallel.pp_size}"
    if parallel.attn_dp_size > 1 or parallel.ep_size > 1:  # These split the weights otherwise.
        shard += f", attention dp {parallel.attn_dp_size}, ep {parallel.ep_size}"
    return shard


def _wants_checksums() -> bool:
    from sglang.srt.runtime_context import get_exec, get_parallel

    if not _checksums.is_wanted(_CHECKSUMS):
        return False
    moe, offload = get_exec().moe, get_exec().offload
    moves_experts = moe.enable_eplb or moe.elastic_ep_backend or get_parallel().dwdp_size > 1
    if moves_experts or offload.cpu_offload_gb > 0 or offload.offload_group_size > 0:
        _checksums.is_unavailable("moving experts and offloading rewrite weights in place")
        return False
    return True
