"""From the ids that vLLM's workers see to those that its clients know."""

import functools
import re

from tensortap.integrations.vllm.patching import Feature

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
# With n > 1 each sample is "<index>_<id>". Only the server's own ids are safe to tell from that.
_SAMPLE_INDEX = re.compile(r"\A\d+_(?=(chat)?cmpl-)")
_feature = Feature("request ids")


@functools.lru_cache(maxsize=8192)
def external(request_id: str) -> str:
    randomized = True
    with _feature:
        from vllm import envs

        randomized = not envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    if randomized:
        request_id = _RANDOM_SUFFIX.sub("", request_id)
    return _SAMPLE_INDEX.sub("", request_id)
