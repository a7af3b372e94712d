"""The vLLM plugin. vLLM imports this in all its processes, so the rest waits to be enabled."""

import functools

from tensortap._base import env
from tensortap._base.guard import guard, warn_once

_MODES = ("0", "false", "1", "true", "layers")


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM catches nothing that this raises."""
    with guard:
        try:
            mode = env.choice("TENSORTAP_VLLM", among=_MODES, default="0")
            if mode not in ("0", "false"):
                _enable(layers=mode == "layers")
        except ValueError as error:
            warn_once("vllm settings", f"tensortap's vLLM plugin is off: {error}")


@functools.cache
def _enable(*, layers: bool) -> None:
    from tensortap.engines.vllm import plugin

    plugin.enable(layers=layers)
