"""The faults that the tests and the drill plant in a served model, in its server's environment."""

import contextlib
import copy
import ctypes
import fcntl
import gc
import itertools
import threading
import time

import torch

_planted = contextlib.ExitStack()  # what undoes them


def plant(model, fault, *arguments):
    """The arguments are text, and the first names a module or a parameter."""
    _FAULTS[fault](model, *arguments)


def _after(model, module, change):
    found = model.get_submodule(module)
    hook = found.register_forward_hook(lambda _module, _inputs, output: change(output))
    _planted.callback(hook.remove)


def _beside(model, module, work):
    def run(output):
        work()

    _after(model, module, run)


def _replace(owner, name, value):
    _planted.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _on_rank(model, rank, *fault):
    if torch.distributed.get_rank() == int(rank):
        plant(model, *fault)


def _scale_output(model, module, factor):
    _after(model, module, lambda output: output * float(factor))


def _raise_in(model, module):
    def fail(output):
        raise RuntimeError("a planted failure")

    _after(model, module, fail)


def _fail_canary(model, module):
    from tensortap.tensors.canary.history import sketching

    def fail(output):
        if sketching.get():
            raise RuntimeError("a planted failure")

    _after(model, module, fail)


def _stall_in(model, module):
    _after(model, module, lambda output: time.sleep(300))


def _scale_weight(model, parameter, factor):
    model.get_parameter(parameter).data.mul_(float(factor))


def _hasten_canary(model):
    """One round is due at once. Steps are so slow here that the next would be minutes away."""
    from tensortap.tensors.canary.pace import Pace

    due, charge = Pace.due, Pace.charge

    def charge_once(*arguments):
        Pace.due, Pace.charge = due, charge
        charge(*arguments)

    Pace.due, Pace.charge = (lambda *_: True), charge_once


def _mismatch_shapes(model, module):
    _after(model, module, lambda output: output + output[..., 1:])


def _exhaust_memory(model, module):
    _beside(model, module, lambda: torch.empty(2**46))


def _read_null(model, module):
    _beside(model, module, lambda: ctypes.string_at(0))


def _add_token(server, text):
    """The tokenizer learns one that the model has no embedding for."""
    _replace(server, "tokenizer", copy.deepcopy(server.tokenizer))
    server.tokenizer.add_tokens([text])


def _scramble_tokens(server):
    _after(server, "sampler", lambda tokens: torch.randint_like(tokens, len(server.tokenizer)))


def _overflow_channel(model, module, channel, period):
    calls = itertools.count()

    def overflow(output):
        if next(calls) % int(period) == 0:
            output[..., int(channel)] = torch.inf

    _after(model, module, overflow)


def _spoil_token(server, embedding, module, text):
    """Only the rows of that token get a NaN."""
    (token,), rows = server.tokenizer.encode(text), None

    def find(_module, inputs):
        nonlocal rows
        rows = inputs[0] == token

    _planted.callback(server.get_submodule(embedding).register_forward_pre_hook(find).remove)
    _after(server, module, lambda output: output.masked_fill(rows.unsqueeze(-1), torch.nan))


def _spoil_cache(model, attention):
    """As a stray write would, after each use of one of vLLM's attention layers."""
    _beside(model, attention, lambda: model.get_submodule(attention).kv_cache.fill_(torch.nan))


def _clean_caches(model):
    """vLLM reuses blocks as they are, so a NaN would outlive its cause."""
    with torch.inference_mode():
        for module in model.modules():
            if hasattr(module, "kv_cache"):
                module.kv_cache.nan_to_num_(0, 0, 0)


def _value(model, parameter, position):
    """A view of one of its values, which is put back afterwards."""
    weight = model.get_parameter(parameter).data
    value = weight[tuple(int(position) % size for size in weight.shape)]
    _planted.callback(value.copy_, value.clone())
    return value


def _spoil_weight(model, parameter, position):
    _value(model, parameter, position).fill_(torch.nan)


def _flip_bit(model, parameter, position, bit):
    _value(model, parameter, position).view(torch.int32).bitwise_xor_(1 << int(bit))


def _scale_attention(model, attention, factor):
    kernel = model.get_submodule(attention).impl
    _replace(kernel, "scale", kernel.scale * float(factor))


def _collect_garbage(model, module, objects):
    """Each step makes a full collection, of a heap that has grown by so many objects."""
    heap = [[] for _ in range(int(objects))]
    _planted.callback(heap.clear)
    _beside(model, module, gc.collect)


def _contend_for_gil(model, seconds):
    """Another thread computes in Python for so long after each step has begun."""
    until, begun, ended = 0.0, threading.Event(), threading.Event()

    def compute():
        while begun.wait() and not ended.is_set():
            begun.clear()
            while time.monotonic() < until and not ended.is_set():
                sum(range(1000))

    def begin(*_):
        nonlocal until
        until = time.monotonic() + float(seconds)
        begun.set()

    threading.Thread(target=compute, daemon=True).start()
    _planted.callback(begun.set)
    _planted.callback(ended.set)
    _planted.callback(model.register_forward_pre_hook(begin).remove)


def _delay(model, module, seconds):
    _beside(model, module, lambda: time.sleep(float(seconds)))


def _recompile(model, module):
    def compile_anew(output):
        torch.compiler.reset()
        return torch.compile(lambda values: values * 1, backend="aot_eager")(output)

    _after(model, module, compile_anew)


def _wait_for_lock(model, module, path):
    """Until the process that has locked that file lets go."""
    file = _planted.enter_context(open(path))  # noqa: SIM115

    def take_lock():
        fcntl.flock(file, fcntl.LOCK_SH)

    _beside(model, module, take_lock)


def _wait_with_gil(model, module, path):
    """The same in native code that keeps the GIL."""
    file = _planted.enter_context(open(path))  # noqa: SIM115

    def take_lock():
        ctypes.PyDLL(None).flock(file.fileno(), fcntl.LOCK_SH)

    _beside(model, module, take_lock)


def _remove_hooks(model):
    """Undoes all that was planted, except a weight's scaling."""
    _planted.close()


_FAULTS = {
    fault.__name__.removeprefix("_"): fault
    for fault in (
        *(_on_rank, _hasten_canary, _remove_hooks, _clean_caches),
        *(_raise_in, _fail_canary, _mismatch_shapes, _exhaust_memory, _read_null, _add_token),
        *(_overflow_channel, _spoil_token, _spoil_cache, _spoil_weight),
        *(_scale_output, _scale_weight, _scale_attention, _flip_bit, _scramble_tokens),
        *(_collect_garbage, _contend_for_gil, _delay, _recompile),
        *(_stall_in, _wait_for_lock, _wait_with_gil),
    )
}
