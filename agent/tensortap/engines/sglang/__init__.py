"""The SGLang plugin. SGLang imports this in all its processes, so the rest waits to be enabled."""

from tensortap.engines import enable


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    enable("SGLang", "TENSORTAP_SGLANG")
