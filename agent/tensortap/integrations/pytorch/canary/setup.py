"""What a canary needs to know about a module, and its outputs do not show."""

from typing import NamedTuple

import torch
from torch import nn

# Of batch, instance and spectral norms, which each call in training mode moves.
_LEARNING = frozenset({"running_mean", "weight_u", "_u"})


class Setup(NamedTuple):
    gpus: list[torch.device]
    dtypes: set[str]  # that it computes in
    places: list[int]  # of its weights in memory
    adapters: list[str]  # those of PEFT's that are active
    learns: bool  # from its traffic, so that no two runs need agree


def setup_of(model: nn.Module) -> Setup:
    gpus, dtypes, places, adapters = set(), set(), [], set()
    learns = False
    if getattr(getattr(model, "config", None), "quantization_config", None):
        dtypes.add("int8")
    for module in model.modules():
        own = vars(module)
        if module.training:
            learns |= any(module._buffers.get(name) is not None for name in _LEARNING)
        if ".quantized" in type(module).__module__:
            dtypes.add("int8")
        if "_active_adapter" in own and not own.get("_disable_adapters"):
            adapters.add(str(own["_active_adapter"]))
        for weight in module._parameters.values():
            if weight is None or nn.parameter.is_lazy(weight):
                continue
            places.append(weight.data_ptr() if type(weight) is nn.Parameter else id(weight))
            if weight.dim() >= 2 and not weight.is_complex():
                dtypes.add(str(weight.dtype))
            if weight.is_cuda:
                gpus.add(weight.device)
                if weight.dim() >= 3:  # A convolution uses it unless told not to.
                    dtypes.add("tfloat32")
    return Setup(list(gpus), dtypes, places, sorted(adapters), learns)
