"""The ids that vLLM's server builds around the one which a client sends or gets."""

import re

# A response's id is one of these and the client's X-Request-Id, or 16 random digits.
_ROUTE = (
    r"(?:cmpl|chatcmpl|embd|pooling|classify|score|transcribe|translate|decision"
    r"|generate-tokens|generative-scoring)-"
)
_OF_SERVER = re.compile(rf"{_ROUTE}(.+)", re.DOTALL)
_WITH_RANDOM_ID = re.compile(rf"((?:{_ROUTE}|resp_)[0-9a-f]{{16}})(?:[-_]\d+)?")


def is_of_server(request_id: str) -> bool:
    return request_id.startswith("resp_") or _OF_SERVER.fullmatch(request_id) is not None


def spellings(request_id: str) -> list[str]:
    """What finds a request: its id, and the X-Request-Id which that was made from."""
    match = _OF_SERVER.fullmatch(request_id)
    return [request_id, match[1]] if match else [request_id]


def without_prompt_number(request_id: str) -> str:
    """vLLM's own logs and spans number a request's prompts, as in `cmpl-X-0`.

    An id that a client chose stays whole, since it may end with a number of its own.
    """
    match = _WITH_RANDOM_ID.fullmatch(request_id)
    return match[1] if match else request_id
