"""vLLM's worker extension in the tests, which fits it to the borrowed kernels and plants faults.

It runs in vLLM's environment. The tests call its methods through `POST /collective_rpc`.
"""

import ctypes
import importlib.util
import os

import faults
import torch
import vllm._cpu_ops
from vllm.v1.sample.ops import topk_topp_sampler as truncation
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.utils import KVBlockZeroer

# The only library that the tests install. On a CPU with AVX-512, vLLM looks for another.
torch.ops.load_library(importlib.util.find_spec("vllm._C_AVX2").origin)
torch.cpu._is_amx_tile_supported = lambda: False  # or bf16 would need kernels that it lacks


def _sample(logits, slots, temperatures, *_, **__):
    """vLLM's Triton kernel takes seconds in the interpreter, which also raises on a NaN."""
    noise = -torch.rand_like(logits).clamp(min=1e-20).log().neg().log()
    is_random = temperatures[slots.long()].gt(0).unsqueeze(1)
    return torch.where(is_random, logits + noise, logits).argmax(-1)


def _zero_blocks(zeroer, block_ids):
    """The interpreter takes seconds for each block. Strides and sizes are in 32-bit words."""
    segments = zip(*(column.tolist() for column in (zeroer._meta or ())[:3]), strict=True)
    for address, stride, size in segments:
        for block in block_ids:
            ctypes.memset(address + 4 * block * stride, 0, 4 * size)


sampler.gumbel_sample = _sample
sampler.get_num_nans = lambda logits: logits.isnan().sum(-1).int()  # The interpreter has no isnan.
KVBlockZeroer.zero_block_ids = _zero_blocks
truncation.apply_top_k_top_p_cpu = truncation.apply_top_k_top_p_pytorch  # a kernel that is newer
# Without oneDNN, weights stay in their parameters, as on a GPU.
vllm._cpu_ops._supports_onednn = bool(os.environ.get("PACK_WEIGHTS"))


class Extension:
    def plant(self, *arguments):
        faults.plant(self.get_model(), *arguments)
