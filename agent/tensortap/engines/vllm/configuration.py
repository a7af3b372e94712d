"""Reports vLLM's flags, and the back ends that it has chosen."""

from typing import Any

from tensortap._core import configuration
from tensortap.engines.engine import Feature

_feature = Feature("vLLM", "configuration")

_OMITTED = (
    # The model reports these itself, and speculative decoding's settings repeat the others.
    *("hf_config", "hf_text_config", "target_model_config", "target_parallel_config"),
    *("draft_model_config", "draft_parallel_config", "draft_load_config"),
    # These do not bear on the answers.
    *("logging_config", "observability_config", "profiler_config"),
    *("kv_events_config", "ec_events_config"),
    # This is settled only later, unless the user has given it.
    "block_size",
)


def report(worker: Any) -> None:
    """Call this when the model is loaded: from then on vLLM writes measurements into its flags."""
    with _feature:
        config = worker.vllm_config
        configuration.note("vllm", config, omit=_OMITTED)
        cache = config.cache_config
        block_size = cache.block_size if cache.user_specified_block_size else None
        configuration.note("vllm.cache", {"block_size": block_size})
        layers = config.compilation_config.static_forward_context.values()
        backends = {one.get_attn_backend() for one in layers if hasattr(one, "get_attn_backend")}
        chosen = sorted(backend.__name__ for backend in backends)
        configuration.note("vllm.attention", {"chosen_backends": chosen})
