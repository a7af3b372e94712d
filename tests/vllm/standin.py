"""The parts of vLLM that the plugin touches, around a tiny real model on the CPU.

It keeps what makes vLLM hard to instrument: flattened and padded batches, NaN in padding and in
dummy data, a worker that reorders requests, warm-up through the real entry points, logits that are
masked in place, a compile cache that ignores hooks, and logging that is configured again and again.
It is for what a CPU cannot show; tests/engines has the real program.
"""

import logging.config
import os
import sys
import types
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

VOCABULARY, WIDTH, PADDED_TO = 32, 8, 8
GARBAGE = 0  # the token of padding and dummy data, whose embedding is NaN
POISON = 1  # makes a NaN in the second layer


class DecoderLayer(nn.Module):
    def __init__(self, poisoned):
        super().__init__()
        self.mlp, self.poisoned = nn.Linear(WIDTH, WIDTH), poisoned

    def forward(self, input_ids, hidden, residual):
        output = self.mlp(hidden).tanh()
        if self.poisoned:
            output = torch.where((input_ids == POISON)[:, None], torch.nan, output)
        return output, residual + output


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.embed_tokens.weight.data[GARBAGE] = torch.nan
        self.layers = nn.ModuleList(DecoderLayer(index == 1) for index in range(3))
        self.compiled, self.cache = None, None

    def forward(self, input_ids):
        hidden = residual = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden, residual = layer(input_ids, hidden, residual)
        return hidden + residual

    def __call__(self, input_ids):
        """Like vLLM's decorated class, this skips its own hooks and compiles once, unguarded."""
        if self.cache is None:
            return self.forward(input_ids)
        if self.compiled is None:
            cache = {} if sys.modules["vllm.envs"].VLLM_DISABLE_COMPILE_CACHE else self.cache
            if "graph" not in cache:
                options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
                cache["graph"] = torch.compile(
                    self.forward, fullgraph=True, dynamic=True, backend="aot_eager", options=options
                )
            self.compiled = cache["graph"]
        return self.compiled(input_ids)


class CausalLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.lm_head = Decoder(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids):
        return self.model(input_ids)

    def compute_logits(self, hidden_states):
        return self.lm_head(hidden_states)


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.language_model = CausalLM()
        self.compute_logits = self.language_model.compute_logits

    def get_language_model(self):
        return self.language_model

    def forward(self, input_ids):
        for block in self.visual:
            block(torch.ones(40, WIDTH))
        return self.language_model(input_ids)


@dataclass
class NewRequestData:
    req_id: str
    prompt_token_ids: list


@dataclass
class SchedulerOutput:
    num_scheduled_tokens: dict
    scheduled_new_reqs: list = field(default_factory=list)
    _tokens: dict = field(default_factory=dict)
    _drafts: dict = field(default_factory=dict)
    finished_req_ids: set = field(default_factory=set)


@dataclass
class InputBatch:
    req_ids: list
    num_tokens: int
    num_draft_tokens: int
    query_start_loc_np: np.ndarray
    input_ids: torch.Tensor
    logits_indices: torch.Tensor
    is_prefilling_np: np.ndarray

    @property
    def has_prefill(self):
        return self.is_prefilling_np.any()


class ExecuteModelState(NamedTuple):
    input_batch: InputBatch
    hidden_states: torch.Tensor | None


class ModelState:
    def __init__(self, model):
        self.model = model

    def compute_sample_logits(self, hidden_states):
        return self.model.compute_logits(hidden_states)


class GPUModelRunner:
    def __init__(self, vllm_config):
        self.vllm_config = vllm_config
        self.batch_sharder = self.adaptive_verification = self.execute_model_state = None
        self.is_last_pp_rank = True

    def load_model(self):
        torch.manual_seed(0)
        self.model = self.vllm_config.architecture()
        if self.vllm_config.compile_cache is not None:
            self.model.model.cache = self.vllm_config.compile_cache
        self.model_state = ModelState(self.model)

    @torch.inference_mode()
    def _dummy_run(self, num_tokens):
        return self.model(torch.full((num_tokens,), GARBAGE))

    @torch.inference_mode()
    def capture_model(self):
        self.model(torch.full((PADDED_TO,), GARBAGE))

    def prepare_inputs(self, scheduler_output):
        counts = scheduler_output.num_scheduled_tokens
        req_ids = sorted(counts, key=counts.get)  # decodes first
        tokens = [token for one in req_ids for token in scheduler_output._tokens[one]]
        starts = np.cumsum([0, *(counts[one] for one in req_ids)])
        drafts = [scheduler_output._drafts.get(one, 0) for one in req_ids]
        ends = zip(starts[1:], drafts, strict=True)
        return InputBatch(
            req_ids=req_ids,
            is_prefilling_np=np.diff(starts) > np.array(drafts) + 1,
            num_tokens=len(tokens),
            num_draft_tokens=sum(drafts),
            query_start_loc_np=np.pad(starts, (0, 2), mode="edge"),
            input_ids=torch.tensor(tokens + [GARBAGE] * (PADDED_TO - len(tokens) % PADDED_TO)),
            logits_indices=torch.tensor([i for end, n in ends for i in range(end - n - 1, end)]),
        )

    def execute_model(self, scheduler_output):
        if not scheduler_output.num_scheduled_tokens:
            return {}
        batch = self.prepare_inputs(scheduler_output)
        hidden_states = self.model(batch.input_ids)
        self.execute_model_state = ExecuteModelState(
            batch, hidden_states if self.is_last_pp_rank else None
        )
        return None

    def sample(self, hidden_states, input_batch, grammar_output):
        chosen = hidden_states[input_batch.logits_indices]
        if self.batch_sharder is None:
            logits = self.model_state.compute_sample_logits(chosen)
        else:
            logits = self.model.compute_logits(chosen)
        logits[:, :2] = -torch.inf
        return logits.argmax(-1).tolist()

    def sample_tokens(self, grammar_output):
        state, self.execute_model_state = self.execute_model_state, None
        if not self.is_last_pp_rank:
            return []
        return self.sample(state.hidden_states, state.input_batch, grammar_output)

    def pool(self):
        state, self.execute_model_state = self.execute_model_state, None
        return state.hidden_states[state.input_batch.logits_indices].tolist()


class Worker:
    def __init__(self, vllm_config, rank):
        self.vllm_config, self.rank, self.device = vllm_config, rank, None
        self._updating = False

    def init_device(self):
        self.device, self.model_runner = torch.device("cpu"), GPUModelRunner(self.vllm_config)

    def load_model(self, *, load_dummy_weights=False):
        self.model_runner.load_model()

    def get_model(self):
        return self.model_runner.model

    def determine_available_memory(self):
        self.model_runner._dummy_run(2 * PADDED_TO)

    def compile_or_warm_up_model(self):
        self.model_runner.capture_model()

    @torch.inference_mode()
    def execute_model(self, scheduler_output):
        output = self.model_runner.execute_model(scheduler_output)
        if self.vllm_config.pooling and output is None:
            return self.model_runner.pool()
        return output

    @torch.inference_mode()
    def sample_tokens(self, grammar_output):
        return self.model_runner.sample_tokens(grammar_output)

    def sleep(self, level=1):
        pass

    def reset_weights(self):
        pass

    def discard(self, tags):
        pass

    checkpoint_prepare = reload_weights = start_draft_weight_update = reset_weights

    def start_weight_update(self):
        self._updating = True

    def finish_weight_update(self):
        self._updating = False

    def has_incomplete_weight_update(self):
        return self._updating

    def execute_dummy_batch(self):
        self.model_runner._dummy_run(PADDED_TO)

    def shutdown(self):
        del self.model_runner.model, self.model_runner.model_state


class CPUWorker(Worker):
    def compile_or_warm_up_model(self):
        """Overrides without calling its base, and warms up through the real entry points."""
        self.model_runner.capture_model()
        tokens = {"_warmup_0_": [GARBAGE] * 2}
        if self.execute_model(SchedulerOutput({"_warmup_0_": 2}, _tokens=tokens)) is None:
            self.sample_tokens(None)


class WorkerWrapperBase:
    def init_worker(self, all_kwargs):
        self.worker = CPUWorker(**all_kwargs[0])

    def init_device(self):
        self.worker.init_device()

    def __getattr__(self, attr):
        return getattr(self.worker, attr)


class BackgroundResources:
    def validate_alive(self, frames):
        if frames == [b"ENGINE_CORE_DEAD"]:
            raise sys.modules["vllm.v1.engine.exceptions"].EngineDeadError


def configure_logging():
    logging.config.dictConfig(
        {
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"vllm": {"class": "logging.NullHandler"}},
            "loggers": {"vllm": {"handlers": ["vllm"], "level": "INFO", "propagate": False}},
        }
    )


def _variable(name):
    if name not in ("VLLM_DISABLE_COMPILE_CACHE", "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"):
        raise AttributeError(f"module 'vllm.envs' has no attribute {name!r}")
    return bool(int(os.environ.get(name, "0")))


def modules():
    """Return what to put in `sys.modules`. The classes that get patched are new each time."""
    contents = {
        "vllm": {},
        "vllm.envs": {"__getattr__": _variable},
        "vllm.v1": {},
        "vllm.v1.engine": {},
        "vllm.v1.engine.core_client": {
            "BackgroundResources": type("BackgroundResources", (BackgroundResources,), {}),
            "MPClient": type("MPClient", (), {"shutdown": lambda self: None}),
        },
        "vllm.v1.engine.exceptions": {"EngineDeadError": type("EngineDeadError", (Exception,), {})},
        "vllm.v1.worker": {},
        "vllm.v1.worker.worker_base": {
            "WorkerWrapperBase": type("WorkerWrapperBase", (WorkerWrapperBase,), {})
        },
    }
    made = {name: types.ModuleType(name) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(made[parent], child, module)
    return made


class Engine:
    """Starts a worker in the order that vLLM does, and runs steps on it."""

    def __init__(
        self, *, architecture=CausalLM, compile_cache=None, pooling=False, runner=(), **parallel
    ):
        usual = {
            "use_ubatching": False,
            "use_sequence_parallel_moe": False,
            "prefill_context_parallel_size": 1,
            "tensor_parallel_size": 4,
            "pipeline_parallel_size": 1,
            "data_parallel_size": 1,
            "enable_eplb": False,
        }
        config = SimpleNamespace(
            model_config=SimpleNamespace(served_model_name="tiny", revision="v2"),
            parallel_config=SimpleNamespace(**{**usual, **parallel}),
            offload_config=SimpleNamespace(prefetch=SimpleNamespace(offload_group_size=0)),
            architecture=architecture,
            compile_cache=compile_cache,
            pooling=pooling,
        )
        self.worker = sys.modules["vllm.v1.worker.worker_base"].WorkerWrapperBase()
        self.worker.init_worker([{"vllm_config": config, "rank": 3}])
        self.worker.init_device()
        vars(self.worker.model_runner).update(runner)
        self.worker.load_model()
        self.worker.determine_available_memory()
        self.worker.compile_or_warm_up_model()
        self._internal = {}

    def step(self, requests, drafts=()):
        """`requests` has each request's tokens, and `drafts` how many of them are drafts."""
        new = [one for one in requests if one not in self._internal]
        for one in new:
            plain = _variable("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION")
            self._internal[one] = one if plain else f"{one}-{uuid.uuid4().hex:.8}"
        tokens = {self._internal[one]: requests[one] for one in requests}
        output = self.worker.execute_model(
            SchedulerOutput(
                {one: len(tokens[one]) for one in tokens},
                [NewRequestData(self._internal[one], requests[one]) for one in new],
                tokens,
                {self._internal[one]: drafts[one] for one in drafts},
            )
        )
        return self.worker.sample_tokens(None) if output is None else output
