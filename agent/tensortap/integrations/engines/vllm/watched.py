"""What `watch` is given in place of vLLM's model: a module that is itself never called."""

from typing import Any

import torch
from torch import nn

from tensortap.integrations.engines.vllm.patching import Feature


def no_layers(model: nn.Module) -> nn.Module:
    """Tell the watch which devices and dtypes to prepare for, and let it hook nothing."""
    holder = nn.Module()
    kinds = {(weight.device, weight.dtype) for weight in model.parameters()}
    for index, (device, dtype) in enumerate(kinds):
        holder.register_buffer(f"like_{index}", torch.empty(0, device=device, dtype=dtype))
    return holder


def layers(model: Any, config: Any) -> nn.Module | None:
    """Hold the language model's layers under their own names, or warn and return None.

    An image or audio encoder is left out, since its rows are not the batch's tokens.
    """
    if obstacle := _obstacle(config):
        Feature("layers").is_unavailable(obstacle)
        return None
    language = model.get_language_model() if hasattr(model, "get_language_model") else model
    holder = nn.Module()
    for name, child in model.named_children():
        if language is model or language in child.modules():
            holder.add_module(name, child)
    return holder


def _obstacle(config: Any) -> str | None:
    from vllm import envs

    parallel = config.parallel_config
    if not envs.VLLM_DISABLE_COMPILE_CACHE:
        return "vLLM's compile cache is on, and its graphs have no probes"
    if parallel.use_ubatching:
        return "microbatches run the layers on other threads"
    if parallel.use_sequence_parallel_moe or parallel.prefill_context_parallel_size > 1:
        return "each rank holds only some of a batch's tokens"
    return None
