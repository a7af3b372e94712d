"""Runs the canary from vLLM's engine core, as a request that has the engine to itself.

Between two batches the clients' requests are put aside, and vLLM's own scheduler and executor take
the canary through a prefill and some decode steps. So it changes the shape of no client's batch,
its outputs and statistics can be dropped whole, and every rank gets it as it gets any batch.
"""

import contextlib
import functools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensortap._base.guard import count
from tensortap._base.patch import Patch, observing
from tensortap.engines.engine import Feature, Hook
from tensortap.tensors.canary.pace import RUNS, Pace
from tensortap.tensors.canary.text import plain_tokens

MODULE = "vllm.v1.engine.core"
CANARY = Feature("vLLM", "canary")

_FIELD = "tensortap_canary"  # of a batch. No client can set it, as it could a request's id.
_DECODES = 2
_LEAST_LENGTH = 64  # tokens of a request, with room for drafts
_MAX_STEPS = 256  # of one run. A pipeline has empty ones between its decode steps.
_LOOK_SECONDS = 1.0
_SCHEDULERS = ("vllm.v1.core.sched.scheduler", "vllm.v1.core.sched.async_scheduler")


class Turn(NamedTuple):
    """What the ranks are told with each batch of a canary's run."""

    request_id: str
    tokens: list[int]  # the prompt, and then those that the decode steps are given
    is_text: bool
    position: int = 0  # of the batch's first token
    rows: int = 0


def turn_of(scheduler_output: Any) -> Turn | None:
    return getattr(scheduler_output, _FIELD, None)


def is_possible(config: Any) -> bool:
    """Whether to run canaries. If not, the check says why. The core and the ranks agree."""
    if not (CANARY.is_wanted("TENSORTAP_CANARY") and CANARY.is_wanted("TENSORTAP_VLLM_CHECKSUMS")):
        return False
    if reason := next(_obstacles(config), None):
        CANARY.is_unavailable(reason)
    return not reason


def _obstacles(config: Any) -> Iterator[str]:
    model, parallel, lora = config.model_config, config.parallel_config, config.lora_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        yield "the model does not continue a text token by token"
    if config.kv_transfer_config or config.ec_transfer_config or config.aux_output_config.enabled:
        yield "a connector would take the canary for a client's request"
    if config.is_mm_encoder_only or config.cache_config.kv_sharing_fast_prefill:
        yield "a prompt's tokens do not all reach the last layer"
    if parallel.data_parallel_size > 1:  # The engines of a dense model each think they are alone.
        yield "data-parallel engines take each step together"
    if parallel.distributed_executor_backend == "external_launcher":
        yield "each rank has a scheduler of its own"
    if parallel.prefill_context_parallel_size > 1:
        yield "each rank holds only some of a prompt's tokens"
    if config.scheduler_config.get_scheduler_cls().__module__ not in _SCHEDULERS:
        yield "the scheduler is not vLLM's usual one"
    if config.gpu_iteration_timing:
        yield "it would show in vLLM's log of iterations"
    if model.max_model_len < _LEAST_LENGTH:
        yield f"a request may not have {_LEAST_LENGTH} tokens"
    if lora:
        modules = lora.target_modules
        if lora.enable_embedding_modules if modules is None else "lm_head" in " ".join(modules):
            yield "with adapters on the head, vLLM has no logits for a prompt"


class CanaryDriver:
    """Decides when one engine core runs its canary, and runs it, on the core's own thread."""

    def __init__(self, core: Any, tokens: list[int], *, is_text: bool) -> None:
        is_dummy = core.vllm_config.load_config.load_format == "dummy"
        self._core, self._tokens, self._is_text = core, tokens, is_text and not is_dummy
        self._step = core.step_fn
        self._pace = Pace()
        # Weights may be half written. Only a client's step shows that their writer is done.
        self._unsettled = is_dummy
        self._stopped = threading.Event()

    def attach(self) -> None:
        core = self._core
        if not CANARY.attach(CORE_HOOKS, {"core": core}, self):
            return
        if hasattr(core, "run_busy_loop"):  # Or else the program steps it, and it is never idle.
            Patch(core, "_notify_idle_state_callbacks", self._idling).apply()
            threading.Thread(target=self._wake, name="tensortap-canary", daemon=True).start()
        Patch(core, "step_fn", self._stepping).apply()

    def calling_ranks(self, method: object, *_: Any, **__: Any) -> None:
        self._unsettled |= method != "has_incomplete_weight_update"  # as probes of readiness ask

    def resuming(self, *_: Any, **__: Any) -> None:
        self._unsettled = True

    def stopping(self, *_: Any, **__: Any) -> None:
        self._stopped.set()

    def _wake(self) -> None:
        """An idle core waits for its input with no time limit."""
        with CANARY:
            from vllm.v1.engine import EngineCoreRequestType

            inputs = self._core.input_queue
            while not self._stopped.wait(_LOOK_SECONDS):
                if not self._unsettled and self._pace.due(time.monotonic()) and inputs.empty():
                    inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def _idling(self, original: Callable[[], None]) -> None:
        original()
        if self._is_due():
            self._run_round()

    def _stepping(self, original: Callable[[], tuple[Any, bool]]) -> tuple[Any, bool]:
        core = self._core
        if self._is_due() and core.scheduler.has_unfinished_requests():
            if core.batch_queue:  # Let the batches under way end first.
                with _replaced(core.scheduler, should_schedule=lambda: False):
                    return original()
            self._run_round()
        outputs, executed = original()
        self._unsettled &= not executed
        return outputs, executed

    def _is_due(self) -> bool:
        if self._unsettled or not self._pace.due(time.monotonic()) or CANARY.failed:
            return False
        with CANARY:
            core, scheduler = self._core, self._core.scheduler
            # A full engine has a free place after a request ends, and before the next is admitted.
            taken = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
            serving = not hasattr(core, "is_running") or core.is_running()
            return serving and taken < scheduler.max_num_running_reqs and not core.is_sleeping()
        return False

    def _run_round(self) -> None:
        began = time.monotonic()
        try:
            if not any(self._core.model_executor.collective_rpc("has_incomplete_weight_update")):
                for _ in range(RUNS):
                    self._run()
        finally:
            now = time.monotonic()
            self._pace.charge(now - began, now)

    def _run(self) -> None:
        """An exception of the engine's passes, and ends it as in a client's step."""
        scheduler, request = self._core.scheduler, None
        with contextlib.ExitStack() as stack:
            with CANARY:
                from vllm.v1.request import RequestStatus

                made = self._new_request()
                self._make_room(stack, made)
                request = made
            if request is None:
                return
            scheduler.add_request(request)
            steps = 0
            while scheduler.has_requests() or self._core.batch_queue:
                request.spec_token_ids = []  # Drafts would make the steps differ from run to run.
                self._step()
                steps += 1
                if not request.is_finished() and (steps > _MAX_STEPS or not scheduler.running):
                    count("canaries.skipped")  # The cache is full, and clients come first.
                    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def _new_request(self) -> Any:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        params = SamplingParams(
            max_tokens=_DECODES + 1,
            temperature=0,
            seed=0,  # Without one, each rank would draw it from NumPy's global stream.
            ignore_eos=True,
            skip_reading_prefix_cache=True,
        )
        secret = secrets.token_hex(16)
        return Request(
            f"tensortap-canary-{secret}",
            self._tokens[:-_DECODES],
            params,
            None,
            cache_salt=secret,
            block_hasher=self._core.request_block_hasher,
        )

    def _make_room(self, stack: contextlib.ExitStack, request: Any) -> None:
        """Until `stack` closes, the core sees no client, takes in nothing and counts nothing."""
        from vllm.v1.core.sched.request_queue import create_request_queue

        core, scheduler = self._core, self._core.scheduler
        turn = Turn(request.request_id, self._tokens, self._is_text)
        of_core = {
            "collect_stats": False,
            "_handle_inputs_while_waiting": lambda *_, **__: False,
            # An abort would free a client's blocks, and not find it in the lists below.
            "_process_aborts_queue": lambda: None,
        }
        of_scheduler = {
            "running": [],
            "waiting": create_request_queue(scheduler.policy),
            "kv_holding_waiting": create_request_queue(scheduler.policy),
            "num_waiting_for_streaming_input": 0,
            "dropped_streaming_updates": [],
            "finished_req_ids_dict": None,
            "collect_stats": False,
            "schedule": functools.partial(_schedule, scheduler.schedule, request, turn),
        }
        stack.enter_context(_replaced(core, **of_core))
        stack.enter_context(_replaced(scheduler, **of_scheduler))
        # Blocks that were never cached are the first to be used again. Recurrent layers keep books
        # in this call, so their blocks are cached, under a salt that no request will have.
        if not scheduler.has_mamba_layers:
            coordinator = scheduler.kv_cache_manager.coordinator
            stack.enter_context(_replaced(coordinator, cache_blocks=lambda *_, **__: None))


def _schedule(
    original: Callable[..., Any], request: Any, turn: Turn, /, *arguments: Any, **named: Any
) -> Any:
    position = request.num_computed_tokens
    output = original(*arguments, **named)
    setattr(
        output, _FIELD, turn._replace(position=position, rows=output.total_num_scheduled_tokens)
    )
    return output


@contextlib.contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    """Raises AttributeError, having changed nothing, if `owner` lacks one of the names."""
    for name in values:
        getattr(owner, name)
    own = {name: value for name, value in vars(owner).items() if name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            delattr(owner, name)
        vars(owner).update(own)


CORE_HOOKS = (
    Hook("core", "collective_rpc", CanaryDriver.calling_ranks),
    Hook("core", "resume_scheduler", CanaryDriver.resuming),  # after any pause or sleep
    Hook("core", "shutdown", CanaryDriver.stopping),
    Hook("core", "is_sleeping"),  # only called
)


def attach() -> None:
    def hook(module: Any) -> None:
        # A core with a process of its own may load this plugin from inside its `__init__`.
        Patch(
            module.EngineCoreProc, "run_busy_loop", observing(before=_drive, guard=CANARY)
        ).apply()
        Patch(module.EngineCore, "__init__", _init).apply()

    CANARY.after_import(MODULE, hook)


def _init(original: Callable[..., None], core: Any, /, *arguments: Any, **named: Any) -> None:
    original(core, *arguments, **named)
    if not hasattr(core, "run_busy_loop"):
        with CANARY:
            _drive(core)


def _drive(core: Any) -> None:
    if not is_possible(core.vllm_config):
        return
    if "generate" not in core.get_supported_tasks():
        CANARY.is_unavailable("the model takes no text as its prompt")
        return
    from vllm.tokenizers import cached_tokenizer_from_config

    model = core.vllm_config.model_config
    tokenizer = cached_tokenizer_from_config(model)  # which the core has loaded for grammars
    encode = None if tokenizer is None else tokenizer.encode
    tokens, is_text = plain_tokens(encode, model.get_vocab_size())
    CanaryDriver(core, tokens, is_text=is_text).attach()
