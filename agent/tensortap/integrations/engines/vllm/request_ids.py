"""From the ids that vLLM's workers see to those that its clients know."""

import functools
import re

from tensortap.integrations.engines.vllm.patching import Feature
from tensortap_proto.request_ids import is_of_server, without_prompt_number

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
_SAMPLE = re.compile(r"\A\d+_")  # with n > 1
_BEAM = re.compile(r"-[0-9a-f]{16,}-beam-\d+\Z")
# These routes number every prompt, even a lone one, so the last number is never the client's.
_NUMBERED = re.compile(
    r"((?:cmpl|embd|pooling|classify|score|generative-scoring|decision)-.+?)"
    r"(?:-prompt-\d+-chunk-\d+|-\d+)",
    re.DOTALL,
)
# Requests that the server makes on behalf of a client's.
_AUXILIARY = re.compile(
    r"(decision-.+)-prefix|((?:transcribe|translate)-.+)-(?:fallback-\d+|lang_detect)|(resp_.+)_\d+"
)
_feature = Feature("request_ids")


@functools.lru_cache(maxsize=8192)
def external(request_id: str) -> str:
    randomized = True
    with _feature:
        from vllm import envs

        randomized = not envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    if randomized:
        request_id = _RANDOM_SUFFIX.sub("", request_id)
    # Only in the server's own ids is a number known to be one that it added.
    if not is_of_server(bare := _SAMPLE.sub("", request_id)):
        return request_id
    bare = _BEAM.sub("", bare)
    if auxiliary := _AUXILIARY.fullmatch(bare):
        return without_prompt_number("".join(auxiliary.groups("")))
    numbered = _NUMBERED.fullmatch(bare)
    return numbered[1] if numbered else without_prompt_number(bare)
