"""The vLLM plugin. vLLM imports this in all its processes, so the rest waits to be enabled."""

from tensortap.engines import enable


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    enable("vLLM", "TENSORTAP_VLLM")
