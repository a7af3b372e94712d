"""A stand-in for vLLM on a GPU that replays graphs, for `benchmarks.engine_step`.

It has the methods that the plugin hooks, under vLLM's names, and calls them in vLLM's order. They
do next to nothing, so that what the hooks add is not lost in noise.
"""

import enum
import functools
import gc
import itertools
import random
import sys
import time
from collections.abc import Hashable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from tensortap.engines import entropy
from tensortap.engines.serving import Enforcement
from tensortap.engines.vllm import canary_core, canary_rank, drafts, frontend, plugin, scheduler
from tensortap.engines.vllm.worker import LAYER_HOOKS, WEIGHT_HOOKS
from tensortap.integrations.pytorch import parameters, plan, timers
from tensortap.tensors.checksums import scan
from tensortap.tensors.probes import cuda, devices, layout, record
from tensortap.tensors.step_times import Gpu
from tests.tensors.fake_gpu import FakeGpu, _words

BLOCKS = 32
_WIDTH, _VOCABULARY = 16, 32000
_PROMPT_TOKENS, _ANSWER_TOKENS = (100, 500), (50, 350)
_CHECKSUM_SECONDS = 0.008  # for all weights, as for 16 GB at 2 TB/s
GraphMode = enum.Enum("GraphMode", "NONE FULL")
_PARAMS = SimpleNamespace(
    temperature=0.7,
    top_k=0,
    **dict.fromkeys(("ignore_eos", "min_tokens", "logit_bias", "allowed_token_ids")),
    **dict.fromkeys(("structured_outputs", "trace_decode_token_ids")),
)
_GRAPH = SimpleNamespace(cg_mode=GraphMode.FULL)


class Settings(SimpleNamespace):
    """Any setting that is not given is off."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class ReplayingGpu(FakeGpu):  # type: ignore[misc]
    """Once `freeze` has been called, it launches nothing and repeats its last sound table."""

    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[int, Any] = {}  # what each last held, by its address
        self._frozen: list[tuple[int, int, int, int]] | None = None

    def freeze(self) -> None:
        self._frozen = []
        self.stream, self.capturing = int, bool
        self.probe = self.configure = self.checksum = _nothing

    def collect(self, table: int, host: int, seal: int, control: int, count: int, on: int) -> None:
        if self._frozen is not None:
            self._frozen.append((table, host, seal, count))
            return

        def keep() -> None:
            self._tables[table] = _words(table, count * record.WORDS).reshape(count, -1).copy()

        self._launch(on, keep)
        super().collect(table, host, seal, control, count, on)

    def run(self, stream: int | None = None) -> None:
        super().run(stream)
        while self._frozen:
            table, host, seal, count = self._frozen.pop(0)
            # A single record is a slice of checksums, and all weights are zero.
            records = self._tables[table].copy() if count > 1 else record.empty(1)
            records[:, record.SEAL] = np.uint64(seal) - records.sum(axis=1)
            _words(host, records.size)[:] = records.ravel()


class _Timer:
    stream: Hashable = 0

    def stop(self) -> bool:
        return True

    def read(self) -> int:
        return 5_000_000


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(6))
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows + 0.1


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Block() for _ in range(BLOCKS))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            rows = layer(rows)
        return rows


class Runner:
    __module__ = canary_rank.RUNNER
    batch_sharder = adaptive_verification = None

    def __init__(self, gpu: ReplayingGpu, requests: int) -> None:
        self.model, self.replay, self._gpu = _Model(), _nothing, gpu
        self._rows = functools.cache(lambda count: self._memory[:count])
        self._memory = torch.randn(requests * (_PROMPT_TOKENS[1] + 1), _WIDTH)
        self.model_state = SimpleNamespace(compute_sample_logits=self._rows)
        self._dummy_run = self.pool = _nothing

    def capture_model(self) -> None:
        with self._gpu.capture() as self.replay:
            self.model(self._rows(1))

    def prepare_inputs(self, scheduled: Any, state: object, description: object) -> Any:
        return scheduled.batch

    def forward(self, batch: Any) -> torch.Tensor:
        self.replay()
        return self._rows(batch.num_tokens)

    def sample(self, hidden_states: torch.Tensor, input_batch: Any, grammar: object) -> None:
        self.model_state.compute_sample_logits(len(input_batch.req_ids))


class Worker:
    rank, device = 0, None

    def __init__(self, config: Settings, runner: Runner) -> None:
        self.vllm_config, self.model_runner = config, runner
        idle = {hook.method for hook in WEIGHT_HOOKS + LAYER_HOOKS if hook.owner == "worker"}
        idle |= {"load_model", "compile_or_warm_up_model", "shutdown"}
        vars(self).update(dict.fromkeys(idle, _nothing))

    def get_model(self) -> nn.Module:
        return self.model_runner.model

    def execute_model(self, scheduled: Any) -> None:
        self._batch = self.model_runner.prepare_inputs(scheduled, None, _GRAPH)
        self._hidden_states = self.model_runner.forward(self._batch)

    def sample_tokens(self, grammar: object) -> object:
        self.model_runner.sample(self._hidden_states, self._batch, grammar)
        return self._batch


class Scheduler:
    __module__ = scheduler.MODULE
    num_spec_tokens = 0
    next_batch: Any = None
    add_request = _free_request = _nothing

    def schedule(self) -> Any:
        return self.next_batch

    def get_request_counts(self) -> tuple[int, int]:
        return 0, 0

    def get_kv_cache_usage(self) -> float:
        return float(self.next_batch.cache_usage)


class OutputProcessor:
    _update_stats_from_finished = abort_requests = _nothing

    def __init__(self) -> None:
        self.request_states: dict[str, Any] = {}

    def add_request(self, request: Any) -> None:
        self.request_states[request.request_id] = request

    def _finish_request(self, request: Any) -> None:
        del self.request_states[request.request_id]


class AsyncLLM:
    def __init__(self, config: Settings, processor: OutputProcessor) -> None:
        self.model_config, self._processor = config.model_config, processor

    def add_request(self, request: Any) -> None:
        self._processor.add_request(request)


class Traffic:
    """Keeps `size` requests running. One that has its answer is replaced in the next step."""

    def __init__(self, size: int) -> None:
        self._chance = random.Random(size)
        self._running: dict[str, Any] = {}
        self._size, self._steps = size, 0
        self.ended = 0  # requests

    def next_batch(self) -> Any:
        """A scheduler's output, which also brings the runner's batch and the ended requests."""
        self._steps += 1
        running = self._running
        ended = [one for one in running.values() if one.last_step < self._steps]
        self.ended += len(ended)
        for request in ended:
            del running[request.req_id]
        new = [self._request() for _ in range(self._size - len(running))]
        tokens = dict.fromkeys(running, 1) | {one.req_id: one.prompt_len for one in new}
        computed = [one.prompt_len + self._steps - one.first_step for one in running.values()]
        running.update((one.req_id, one) for one in new)
        counts = np.array([*tokens.values()], np.int32)
        known = np.array(computed + [0] * len(new), np.int32)
        prompts = np.array([one.prompt_len for one in running.values()], np.int32)
        batch = SimpleNamespace(
            req_ids=sorted(tokens, key=tokens.__getitem__),
            num_reqs=len(tokens),
            num_tokens=int(counts.sum()),
            num_draft_tokens=0,
            num_admitted_draft_tokens=None,
            num_scheduled_tokens=counts,
            num_computed_tokens_np=known,
            num_computed_prefill_tokens_np=np.minimum(known, prompts),
            prefill_len_np=prompts,
            query_start_loc_np=np.cumsum([0, *tokens.values()], dtype=np.int32),
            cu_num_logits_np=np.arange(len(tokens) + 1, dtype=np.int32),
            has_prefill=bool(new),
            is_prefilling_np=known == 0,
        )
        return SimpleNamespace(
            num_scheduled_tokens=tokens,
            total_num_scheduled_tokens=batch.num_tokens,
            scheduled_new_reqs=new,
            finished_req_ids={one.req_id for one in ended},
            preempted_req_ids=set(),
            batch=batch,
            ended=ended,
            cache_usage=int((known + counts).sum() // 16 + self._size) / 20000,  # in whole blocks
        )

    def _request(self) -> Any:
        chance = self._chance
        name = f"chatcmpl-{chance.getrandbits(64):016x}-{chance.getrandbits(32):08x}"
        prompt, answer = (
            [int(_VOCABULARY ** chance.random()) for _ in range(chance.randint(*lengths))]
            for lengths in (_PROMPT_TOKENS, _ANSWER_TOKENS)
        )
        times = {"queued_ts": 1.0, "scheduled_ts": 1.01, "first_token_latency": 0.02}
        return SimpleNamespace(
            req_id=name,
            request_id=name,
            first_step=self._steps,
            last_step=self._steps + len(answer) - 1,
            prompt_token_ids=prompt,
            prompt_len=len(prompt),
            sampling_params=_PARAMS,
            stats=SimpleNamespace(arrival_time=time.time(), num_preemptions=0, **times),
            detokenizer=SimpleNamespace(
                output_token_ids=answer,
                output_text="word " * len(answer),
                num_output_tokens=answer.__len__,
            ),
            queue=None,
            is_prefilling=False,
            request_index=0,
            num_cached_tokens=0,
            resumable=False,
            spec_decode_metrics=None,
        )


class ReplayedEngine:
    """Front end, scheduler and worker. `mode` is that of `TENSORTAP_VLLM`.

    As in one of vLLM's processes, the plugin follows either the front end or the other two.
    """

    def __init__(self, requests: int, mode: str, *, front_end: bool = False) -> None:
        self.gpu, self.traffic, config = ReplayingGpu(), Traffic(requests), _config()
        self._scheduler, self._processor = Scheduler(), OutputProcessor()
        self._worker = Worker(config, Runner(self.gpu, requests))
        self._core = SimpleNamespace(vllm_config=config, step_fn=lambda: (None, True))
        if mode != "0":
            self._attach_plugin(layers=mode == "layers", front_end=front_end)
        self._llm = AsyncLLM(config, self._processor)
        self._worker.load_model()  # type: ignore[attr-defined]
        self._worker.model_runner.capture_model()
        self._worker.compile_or_warm_up_model()  # type: ignore[attr-defined]
        for _ in range(3):
            batch = self.traffic.next_batch()
            for part in (self.serve, self.schedule, self.execute):
                part(batch)
            self.gpu.run()
        self.gpu.freeze()
        self._worker.model_runner.replay = _nothing
        gc.freeze()  # As vLLM does, or only some runs would include a pass over all of torch.

    def serve(self, batch: Any) -> None:
        for request in batch.ended:
            self._processor._finish_request(request)
            self._processor._update_stats_from_finished(request, "stop")
        for request in batch.scheduled_new_reqs:
            self._llm.add_request(request)

    def schedule(self, batch: Any) -> None:
        self._core.step_fn()
        for request in batch.ended:
            self._scheduler._free_request(request)
        for request in batch.scheduled_new_reqs:
            self._scheduler.add_request(request)
        self._scheduler.next_batch = batch
        self._scheduler.schedule()

    def execute(self, batch: Any) -> None:
        self._worker.execute_model(batch)
        self._worker.sample_tokens(None)

    def _attach_plugin(self, *, layers: bool, front_end: bool) -> None:
        """As `plugin.enable` does, but for the hooks that run only as vLLM starts and stops."""
        envs = Settings(VLLM_DISABLE_COMPILE_CACHE=True)
        _add_module("vllm", envs=envs)
        _add_module(scheduler.MODULE, Scheduler=Scheduler)
        _add_module(canary_rank.RUNNER, dispatch_cg_and_sync_dp=_nothing)
        _add_module(frontend.PROCESSOR, OutputProcessor=OutputProcessor)
        _add_module(frontend.LLM, AsyncLLM=AsyncLLM)
        _add_module(frontend._OFFLINE, LLMEngine=type("LLMEngine", (), {"add_request": _nothing}))
        if front_end:
            frontend.attach(Enforcement(), None)
            return
        self._put_on_gpu()
        scheduler.attach(clears_blocks=False)
        drafts.attach()
        vars(self._core).update({hook.method: _nothing for hook in canary_core.CORE_HOOKS})
        driver = canary_core.CanaryDriver(self._core, [], is_text=False)
        driver._pace.charge(3600, time.monotonic())
        driver.attach()
        plugin._attach(self._worker, layers=layers, enforcement=Enforcement(), health=None)

    def _put_on_gpu(self) -> None:
        """Have the agent take every tensor for one on `gpu`."""
        gpu, form, place = self.gpu, layout._of_torch.__wrapped__, scan.Place
        weights = self._worker.get_model().parameters()
        gpu.bandwidth = sum(weight.nbytes for weight in weights) / _CHECKSUM_SECONDS

        @functools.lru_cache(maxsize=4096)
        def form_on_gpu(*arguments: Any) -> tuple[Any, ...]:
            dtype, rows, _, shape = form(*arguments)
            return dtype, rows, "cuda:0", shape

        entropies = functools.cache(lambda rows: torch.full((rows,), 2.0))
        for owner, name, value in (
            (layout, "_of_torch", form_on_gpu),
            (plan.Plan, "dtypes", lambda _: {"cuda:0": {layout.DTYPES["float32"]}}),
            (devices.Devices, "_open_gpu", lambda own, _: cuda.CudaDevice(gpu, own._slots)),
            (parameters, "Place", lambda storage, _, *rest: place(storage, "cuda:0", *rest)),
            (scan, "open_reader", lambda _: scan.GpuReader(gpu)),
            (timers, "gpu_named", lambda _: Gpu("stand-in", _Timer)),
            (entropy, "entropy_of", lambda logits: entropies(logits.shape[0])),
            (entropy, "_MAX_CPU_ROWS", entropy._MAX_ROWS),
        ):
            getattr(owner, name)
            setattr(owner, name, value)


def _config() -> Settings:
    sizes = ("tensor_parallel", "pipeline_parallel", "data_parallel", "prefill_context_parallel")
    return Settings(
        model_config=Settings(
            served_model_name="llm", revision=None, runner_type="generate", max_model_len=4096
        ),
        parallel_config=Settings(**{f"{name}_size": 1 for name in sizes}),
        scheduler_config=Settings(get_scheduler_cls=itertools.repeat(Scheduler).__next__),
        compilation_config=Settings(static_forward_context={}),
        offload_config=Settings(prefetch=Settings()),
        cache_config=Settings(),
        load_config=Settings(),
        aux_output_config=Settings(),
    )


def _add_module(name: str, **contents: object) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents)
