"""Runs the Triton kernels with no GPU: interpreted on host memory, or compiled for a target.

Triton chooses between the two at import, so these functions run in processes of their own.
"""

import contextlib
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from tensortap.tensors.probes import record
from tensortap.tensors.probes.layout import DTYPES
from tests.tensors.checksums import checksum_of, views


@contextlib.contextmanager
def process(*, interpret):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _set_mode, (interpret,)) as pool:
        yield pool


def _set_mode(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    np.seterr(all="ignore")
    gc.set_threshold(100_000)  # Importing torch makes many objects and little garbage.
    if interpret:
        _patch_once_a_launch()


def _patch_once_a_launch():
    """The interpreter patches its language again at every call in a kernel: half of its time."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()  # The last launch undid its patches.
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def interpret(case, multiprocessors=1):
    """The record that `case` leaves, by way of all three kernels."""
    from tensortap.tensors.probes import cuda_driver, gpu

    table, host, control = record.empty(2), record.empty(2), np.zeros(3, np.int64)
    bounds, seal = np.array([case.low, case.high]), 12345
    at = control.ctypes.data
    gpu.configure[(1,)](at, case.live_rows, bounds.ctypes.data, 2)
    dense = case.layout.dense and case.address % 16 == 0
    for launch in cuda_driver.plan(case.layout, case.dtype, dense, multiprocessors):
        addresses = (case.address + launch.offset, table.ctypes.data, at, at + 8)
        gpu.probe[(launch.programs,)](*addresses, case.tick, *launch.arguments)
    gpu.collect[(2,)](table.ctypes.data, host.ctypes.data, seal, at)
    assert control[0] == -1
    assert not table.any()
    assert host.sum(axis=1).tolist() == [seal, seal]
    host[:, record.SEAL] = 0
    assert not host[1].any()
    return host[0]


def checksums(array):
    """Those of the array's `views`, each in two slices."""
    from tensortap.tensors.checksums import gpu

    def kernel(region, start, stop):
        out = np.zeros(1, np.uint64)
        launched, programs, arguments = gpu.launch_of(region, start, stop, out.ctypes.data, 1)
        launched[(min(programs, 2),)](*arguments)
        return int(out[0])

    return [checksum_of(view, kernel, parts=2, on_host=False) for view in views(array)]


def known_answers(dtype):
    """Take the real driver through a kernel's test, or the checksums' for no dtype."""
    import torch

    from tensortap.tensors.probes import cuda_driver
    from tensortap.tensors.probes.known_answers import Kernels

    class OnHost(cuda_driver.Driver):
        __init__ = wait = stream = lambda self: None
        _multiprocessors = 2

        def upload(self, array):
            memory = torch.from_numpy(array.view(np.uint8)).clone()
            return memory, memory.data_ptr()

        def allocate(self, words):
            return self.upload(self.allocate_pinned(words))

        def allocate_pinned(self, words):
            return np.zeros(words, np.uint64)

        def _launch(self, kernel, variant, programs, arguments, on):
            kernel[(programs,)](*arguments)

    kernels = Kernels(OnHost(), "cuda:0")
    kernels.require_probe(DTYPES[dtype]) if dtype else kernels.require_checksums()
    return list(kernels.faults.values())


def ptx(kernel_name, capability, dtype=None, dense=None):
    import triton
    from triton.backends.compiler import GPUTarget

    from tensortap.tensors.checksums import gpu as gpu_checksum
    from tensortap.tensors.probes import cuda_driver, gpu

    kernel = getattr(gpu, kernel_name, None) or getattr(gpu_checksum, kernel_name)
    chosen = cuda_driver.constants(DTYPES[dtype], dense) if dtype else ()
    constants = dict(zip(filter(str.isupper, kernel.arg_names), chosen, strict=True))
    signature = {name: "constexpr" if name in constants else "i64" for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), gpu.OPTIONS)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]
