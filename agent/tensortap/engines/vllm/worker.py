"""Follows one of vLLM's workers: its hooks, and its batches as steps.

A step is a call of `execute_model` and, if that returns None, one of `sample_tokens`. It covers a
forward pass and its logits, so a fault is one anomaly. Layers and hidden states have a row for each
token. The logits have one for each request, or one for each token when all requests verify drafts,
and the watch tells these apart by count.

The old model runner, from before 0.35, has no hooks for probes or verdicts, and its steps have no
phase. Pooling models and batch-sharded sampling have only their hidden states probed.
"""

import functools
import operator
import re
import sys
from collections.abc import Sequence
from typing import Any

from tensortap._base.patch import Patch
from tensortap._core.step import ModelKey, Step
from tensortap.engines.engine import Engine, Feature, Hook, repeats_itself
from tensortap.engines.entropy import EntropySampler
from tensortap.engines.vllm import configuration
from tensortap.engines.vllm.canary_core import Turn, turn_of
from tensortap.engines.vllm.scheduler import LOAD_FIELD
from tensortap.integrations import collectives
from tensortap_proto.request_ids import is_of_server, without_prompt_number

OLD_RUNNER = "vllm.v1.worker.gpu_model_runner"
OLD_RUNNER_ADVICE = (
    "the old model runner has no hooks; use vLLM 0.36, or VLLM_USE_V2_MODEL_RUNNER=1"
)

_steps, _request_ids = Feature("vLLM", "steps"), Feature("vLLM", "request_ids")
_probes, _logits = Feature("vLLM", "probes"), Feature("vLLM", "logits")
_step_load = Feature("vLLM", "step_load")
_layers, _checksums = Feature("vLLM", "layers"), Feature("vLLM", "checksums")
_entropy, _waits = Feature("vLLM", "entropy"), Feature("vLLM", "waits")


class WorkerAdapter:
    """Turns one worker's calls into an `Engine`'s steps: the callbacks of the hooks below."""

    def __init__(self, worker: Any, engine: Engine) -> None:
        self._worker, self._engine = worker, engine
        self._repetitive: set[str] = set()  # requests, by vLLM's own ids
        self._preempted: set[str] = set()
        self._ids = _ClientIds()
        self._probing = self._with_layers = False
        self._follows_weights = False  # whether every way of disturbing the weights is hooked
        self._entropy: EntropySampler | None = None  # in one of the ranks that have logits
        self._batch: Any = None  # that is being sampled
        self._rank_group: tuple[int, ...] = ()

    def attach(self, *, layers: bool) -> None:
        owners = {"worker": self._worker}
        _probes.attach(MODEL_HOOKS, owners, self)
        if not _steps.attach(STEP_HOOKS, owners, self):
            _probes.is_unavailable("steps cannot be followed")
            return
        _steps.works()
        with _waits:
            self._rank_group = _time_collectives(self._worker.vllm_config)
        self._follows_weights = _checksums.attach(WEIGHT_HOOKS, owners, self)
        with _probes:
            runner = owners["runner"] = self._worker.model_runner
            if any(kind.__module__ == OLD_RUNNER for kind in type(runner).__mro__):
                for feature in (_probes, _logits, *[_layers] * layers):
                    feature.is_unavailable(OLD_RUNNER_ADVICE)
                return
            _step_load.attach(LOAD_HOOKS, owners, self)
            self._probing = _probes.attach(OUTPUT_HOOKS, owners, self)
            self._with_layers = layers and _layers.attach(LAYER_HOOKS, owners, self)

    def loaded(self, result: Any, error: BaseException | None) -> None:
        """The weights' memory pool is closed by now, and memory is yet to be measured."""
        self._engine.close()
        if error is not None:
            return
        worker = self._worker
        configuration.report(worker)
        model, layers, shard, checksums = worker.get_model(), [], None, False
        if self._with_layers:
            with _layers:
                layers = _language_model(model, worker.vllm_config)
        self._with_layers = bool(layers)
        with _checksums:
            shard = _shard(worker)
            checksums = self._follows_weights and _wants_checksums(worker.vllm_config)
        self._engine.model_loaded(model, layers=layers, checksums=checksums, shard=shard)
        self._engine.waits_for(self._rank_group)
        if self._follows_weights:
            # Warm-up may still repack weights, and does so alike in all replicas.
            self._engine.weights_changing(revision="")
        if self._probing:
            with _logits:
                runner = worker.model_runner
                _logits.works()
                _logits.attach(LOGITS_HOOKS, {"model_state": runner.model_state}, self)
                if runner.batch_sharder is not None:
                    _logits.is_unavailable("sampling is sharded by batch")
            with _entropy:
                config = worker.vllm_config
                if worker.rank % config.parallel_config.tensor_parallel_size == 0:
                    self._entropy = EntropySampler(model_key(config.model_config))

    def shutting_down(self, *_: Any, **__: Any) -> None:
        self._engine.close()

    def warming_up(self, *_: Any, **__: Any) -> None:
        self._engine.begin_warmup()

    def dummy_run_ended(self, result: Any, error: BaseException | None) -> None:
        self._engine.end_warmup()

    def warmed_up(self, result: Any, error: BaseException | None) -> None:
        self._engine.end_warmup()
        if error is None:
            self._settle_weights()

    def weights_changing(self, *_: Any, **__: Any) -> None:
        self._engine.weights_changing()

    def executing(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        engine = self._engine
        if engine.warming_up:
            return
        if engine.step:
            engine.end_step()
        new: Sequence[str] = ()
        canary = turn_of(scheduler_output)
        try:  # Unlike a `with`, this is free while nothing goes wrong.
            if (
                scheduler_output.finished_req_ids
                or scheduler_output.scheduled_new_reqs
                or getattr(scheduler_output, "preempted_req_ids", None)
            ):
                new = self._note_changes(scheduler_output, canary)
        except Exception:
            with _request_ids:
                raise
        if not canary and (tokens := scheduler_output.num_scheduled_tokens):
            if engine.updating:
                self._settle_weights()  # A real step is the only sure sign that they are back.
            step = Step(self._ids.of(list(tokens)))
            step.load = sum(tokens.values())
            step.queued, step.kv_cache_usage = getattr(scheduler_output, LOAD_FIELD, (None, None))
            if self._preempted and (resumed := self._preempted.intersection(tokens)):
                self._preempted -= resumed
                step.resumed = [*map(client_id, resumed)]
            engine.begin_step(step, new_requests=new)
            engine.begin_call("execute_model")

    def executed(self, result: Any, error: BaseException | None) -> None:
        if result is None and error is None:
            self._engine.end_call()
        else:
            self._engine.end_step(error)

    def sampling_tokens(self, *_: Any, **__: Any) -> None:
        self._engine.begin_call("sample_tokens")

    def sampled_tokens(self, result: Any, error: BaseException | None) -> None:
        self._engine.end_step(error)

    def preparing(self, scheduler_output: Any, state: Any, batch_desc: Any, *_: Any) -> None:
        if step := self._engine.step:
            step.graph = batch_desc.cg_mode._name_ != "NONE"  # `name` takes two calls.

    def prepared(self, batch: Any, error: BaseException | None) -> None:
        """Every stage of a pipeline comes here, though only the last one samples.

        A step that is not timed needs its load too, to be found stuck within seconds.
        """
        if error is not None:
            return
        try:
            if step := self._engine.step:
                # As lists, since NumPy's arithmetic costs more when its code is cold.
                known = batch.num_computed_tokens_np.tolist()
                step.sequences = len(known)
                if step.load == len(known):  # Each has one token.
                    step.context = step.attended = sum(known) + len(known)
                else:
                    tokens = batch.num_scheduled_tokens.tolist()
                    lengths = list(map(operator.add, known, tokens))
                    step.context = sum(lengths)
                    step.attended = sum(map(operator.mul, tokens, lengths))
        finally:
            if self._with_layers:
                self._start_checking(batch)

    def sampling(self, hidden_states: Any, input_batch: Any, *_: Any, **__: Any) -> None:
        self._batch = input_batch
        self._start_checking(input_batch)
        self._engine.observe("hidden_states", hidden_states)

    def pooling(self, *_: Any, **__: Any) -> None:
        if (state := self._worker.model_runner.execute_model_state) is not None:
            self.sampling(state.hidden_states, state.input_batch)

    def logits_computed(self, logits: Any, error: BaseException | None) -> None:
        self._engine.observe("logits", logits)  # before masks and penalties change them in place
        batch, self._batch = self._batch, None
        if self._entropy and self._engine.step and batch and not error and self._entropy.is_due():
            with _entropy:
                self._entropy.sample(logits, _owners_of_logits(batch, self._ids.of(batch.req_ids)))

    def _note_changes(self, scheduler_output: Any, canary: Turn | None) -> list[str]:
        """Follow the requests that have ended, been preempted or come. Return the last."""
        if finished := scheduler_output.finished_req_ids:
            self._repetitive -= finished
            self._preempted -= finished
            clients = finished - {canary.request_id} if canary else finished
            self._engine.requests_finished(map(self._ids.take, clients))
        if preempted := getattr(scheduler_output, "preempted_req_ids", None):
            self._preempted.update(preempted)
        new = []
        for request in () if canary else scheduler_output.scheduled_new_reqs:
            new.append(self._ids[request.req_id])
            if repeats_itself(request.prompt_token_ids):
                self._repetitive.add(request.req_id)
        return new

    def _start_checking(self, batch: Any) -> None:
        """Fill in the step's rows, whose order only the model runner's batch knows."""
        engine = self._engine
        if engine.warming_up or (engine.step and engine.step.checked):
            return
        if (step := engine.step) is None:  # The scheduler's output could not be read.
            engine.begin_step(step := Step())
        step.request_ids, step.phase, step.typical = (), "mixed", False
        try:
            step.request_ids = self._ids.of(batch.req_ids)
            requests = len(step.request_ids)
            if step.load == requests:
                step.row_ends = _one_row_each(requests)
            # Adaptive verification shares out the draft tokens on the GPU, unseen by the host.
            elif self._worker.model_runner.adaptive_verification is None or (
                not batch.num_draft_tokens
            ):
                step.row_ends = tuple(batch.query_start_loc_np[1 : requests + 1].tolist())
            step.typical = not self._repetitive or self._repetitive.isdisjoint(batch.req_ids)
            if not batch.has_prefill:
                step.phase = "decode"
            elif all(batch.is_prefilling_np.tolist()):
                step.phase = "prefill"
        except Exception:
            with _request_ids:
                raise
        try:
            step.live_rows = int(batch.num_tokens)
            engine.start_checking()
        except Exception:
            with _probes:
                raise

    def _settle_weights(self) -> None:
        if self._engine.updating:
            with _checksums:
                if not self._worker.has_incomplete_weight_update():
                    self._engine.weights_settled()


_on = WorkerAdapter
STEP_HOOKS = (
    Hook("worker", "compile_or_warm_up_model", _on.warming_up, _on.warmed_up),
    Hook("worker", "execute_model", _on.executing, _on.executed),
    Hook("worker", "sample_tokens", _on.sampling_tokens, _on.sampled_tokens),
)
MODEL_HOOKS = (
    Hook("worker", "load_model", after=_on.loaded),
    Hook("worker", "shutdown", _on.shutting_down),
)
OUTPUT_HOOKS = (Hook("runner", "sample", _on.sampling), Hook("runner", "pool", _on.pooling))
LOAD_HOOKS = (Hook("runner", "prepare_inputs", _on.preparing, _on.prepared),)
LOGITS_HOOKS = (Hook("model_state", "compute_sample_logits", after=_on.logits_computed),)
# Without all of these, a layer's probe would take padding or dummy data for real.
LAYER_HOOKS = (
    Hook("worker", "determine_available_memory", _on.warming_up, _on.dummy_run_ended),
    Hook("runner", "_dummy_run", _on.warming_up, _on.dummy_run_ended),
    Hook("runner", "capture_model", _on.warming_up, _on.dummy_run_ended),
    Hook("runner", "prepare_inputs"),  # whose hook above then turns the probes on
)
WEIGHT_HOOKS = (
    Hook("worker", "sleep", _on.weights_changing),
    Hook("worker", "discard", _on.weights_changing),
    Hook("worker", "checkpoint_prepare", _on.weights_changing),
    Hook("worker", "reset_weights", _on.weights_changing),
    Hook("worker", "reload_weights", _on.weights_changing),
    Hook("worker", "start_weight_update", _on.weights_changing),
    Hook("worker", "start_draft_weight_update", _on.weights_changing),
    Hook("worker", "has_incomplete_weight_update"),  # only called
)


def model_key(config: Any) -> ModelKey:
    """A hub's revision equals what was asked for, such as "main", and knows its commit."""
    return config.served_model_name, getattr(config.revision, "resolved", config.revision)


@functools.lru_cache(maxsize=64)
def _one_row_each(requests: int) -> tuple[int, ...]:
    return tuple(range(1, requests + 1))


def _owners_of_logits(batch: Any, request_ids: Sequence[str]) -> Sequence[str | None]:
    """By row, the request whose next token comes from it. Rows that follow a draft have none."""
    if batch.num_admitted_draft_tokens is not None:  # Only the GPU knows the rows.
        return []
    starts = batch.cu_num_logits_np.tolist()
    has_one_each = tuple(starts[1:]) == _one_row_each(len(request_ids))
    if has_one_each and not batch.has_prefill:
        return request_ids
    computed = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
    are_ready = (computed >= batch.prefill_len_np).tolist()
    if has_one_each and all(are_ready):
        return request_ids
    owners: list[str | None] = [None] * starts[-1]
    for index, is_ready in enumerate(are_ready):
        if is_ready and starts[index] < starts[index + 1]:
            owners[starts[index]] = request_ids[index]
    return owners


def _language_model(model: Any, config: Any) -> list[str]:
    """Name the children of `model` whose layers get probes, or warn and name none.

    An image or audio encoder is left out, since its rows are not the batch's tokens.
    """
    from vllm import envs

    parallel = config.parallel_config
    if not envs.VLLM_DISABLE_COMPILE_CACHE:
        _layers.is_unavailable("vLLM's compile cache is on, and its graphs have no probes")
    elif parallel.use_ubatching:
        _layers.is_unavailable("microbatches run the layers on other threads")
    elif parallel.use_sequence_parallel_moe or parallel.prefill_context_parallel_size > 1:
        _layers.is_unavailable("each rank holds only some of a batch's tokens")
    else:
        language = model.get_language_model() if hasattr(model, "get_language_model") else model
        children = model.named_children()
        return [
            name for name, child in children if language is model or language in child.modules()
        ]
    return []


def _time_collectives(config: Any) -> tuple[int, ...]:
    """Hook the tensor-parallel group's all-reduce, and return its ranks if there are several."""
    if config.parallel_config.tensor_parallel_size < 2:
        return ()
    from vllm.distributed.parallel_state import get_tp_group

    group = get_tp_group()
    ranks = tuple(group.ranks)
    # Compiled code reaches the communicator through vLLM's operator, or else would trace our hook.
    if group.use_custom_op_call or config.model_config.enforce_eager:
        Patch(group.device_communicator, "all_reduce", collectives.timing(ranks)).apply()
    return ranks


def _shard(worker: Any) -> str:
    parallel = worker.vllm_config.parallel_config
    shard = (
        f"rank {worker.rank} of tp {parallel.tensor_parallel_size}, "
        f"pp {parallel.pipeline_parallel_size}"
    )
    if parallel.data_parallel_size > 1:  # Experts are spread over these ranks too.
        shard += f", dp {parallel.data_parallel_rank} of {parallel.data_parallel_size}"
    return shard


def _wants_checksums(config: Any) -> bool:
    if not _checksums.is_wanted("TENSORTAP_VLLM_CHECKSUMS"):
        return False
    if config.parallel_config.enable_eplb or config.offload_config.prefetch.offload_group_size:
        reason = "expert load balancing and prefetch offloading rewrite weights in place"
        _checksums.is_unavailable(reason)
        return False
    return True


_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
# What the rules below come to for nearly every id, in one look.
_USUAL = re.compile(r"(?:(chatcmpl-[0-9a-f]{16})|(cmpl-[0-9a-f]{16})-\d+)-[0-9a-f]{8}")
_SAMPLE = re.compile(r"\A\d+_")  # with n > 1
_BEAM = re.compile(r"-[0-9a-f]{16,}-beam-\d+\Z")
# These routes number every prompt, even a lone one, so the last number is never the client's.
_NUMBERED = re.compile(
    r"((?:cmpl|embd|pooling|classify|score|generative-scoring|decision)-.+?)"
    r"(?:-prompt-\d+-chunk-\d+|-\d+)",
    re.DOTALL,
)
# Requests that the server makes on behalf of a client's.
_AUXILIARY = re.compile(
    r"(decision-.+)-prefix|((?:transcribe|translate)-.+)-(?:fallback-\d+|lang_detect)|(resp_.+)_\d+"
)


def is_beam(request_id: str) -> bool:
    """Whether vLLM's own id is that of one token of a beam search."""
    return "-beam-" in request_id and any(
        map(_BEAM.search, (request_id, _RANDOM_SUFFIX.sub("", request_id)))
    )


_MAX_KNOWN_IDS = 65536  # in case the end of some is never announced


class _ClientIds(dict[str, str]):
    """The `client_id` of each request that a worker runs."""

    def __init__(self) -> None:
        # Most steps have the batch of the one before, in the scheduler's order and the runner's.
        self._latest: list[tuple[list[str], tuple[str, ...]]] = []

    def __missing__(self, own_id: str) -> str:
        if len(self) >= _MAX_KNOWN_IDS:
            self.clear()
        return self.setdefault(own_id, client_id(own_id))

    def of(self, own_ids: list[str]) -> tuple[str, ...]:
        for known, found in self._latest:
            if own_ids == known:
                return found
        found = tuple(map(self.__getitem__, own_ids))
        self._latest = [(list(own_ids), found), *self._latest[:1]]
        return found

    def take(self, own_id: str) -> str:
        """For a request that has ended."""
        return self.pop(own_id, None) or client_id(own_id)


@functools.lru_cache(maxsize=8192)
def client_id(request_id: str) -> str:
    """Turn the id that vLLM's workers see into the one that its client knows."""
    randomized = True
    try:
        vllm: Any = sys.modules.get("vllm")  # An `import` would run importlib's code each time.
        randomized = not vllm.envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    except Exception:
        with _request_ids:
            raise
    if randomized:
        if usual := _USUAL.fullmatch(request_id):
            return usual[1] or usual[2]
        request_id = _RANDOM_SUFFIX.sub("", request_id)
    # Only in the server's own ids is a number known to be one that it added.
    if not is_of_server(bare := _SAMPLE.sub("", request_id)):
        return request_id
    bare = _BEAM.sub("", bare)
    if auxiliary := _AUXILIARY.fullmatch(bare):
        return without_prompt_number("".join(auxiliary.groups("")))
    numbered = _NUMBERED.fullmatch(bare)
    return numbered[1] if numbered else without_prompt_number(bare)
