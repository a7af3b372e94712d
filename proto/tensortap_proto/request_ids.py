"""Request ids: the attributes that hold one, and the spellings that vLLM's server gives it.

vLLM's `/v1/responses` ignores the client's X-Request-Id, and so does all of SGLang. Such a request
is found only by the id of its response, or by SGLang's `rid`.
"""

import re

from tensortap_proto.attributes import REQUEST_ID

MAX_LENGTH = 256

# A span or log record belongs to the requests in any of these. The first is the one to show.
ATTRIBUTES = (
    REQUEST_ID,
    "gen_ai.request.id",
    "request_id",
    "request.id",
    "requestId",
    "requestID",
    "RequestId",
    "request-id",
    "http.request.id",
    "http.request_id",
    "x-request-id",
    "x_request_id",
    "guid:x-request-id",  # Envoy
    "http.request.header.x-request-id",
    "http.request.header.x_request_id",
    "http.request.header.request-id",
    "http.response.header.x-request-id",
    "http.response.header.x_request_id",
    "gen_ai.response.id",
)

# A response's id is one of these and the client's X-Request-Id, or 16 random digits.
_ROUTE = (
    r"(?:cmpl|chatcmpl|embd|pooling|classify|score|transcribe|translate|decision"
    r"|generate-tokens|generative-scoring)-"
)
_OF_SERVER = re.compile(rf"{_ROUTE}(.+)", re.DOTALL)
_WITH_RANDOM_ID = re.compile(rf"((?:{_ROUTE}|resp_)[0-9a-f]{{16}})(?:[-_]\d+)?")


def shortened(request_id: str) -> str:
    """At most MAX_LENGTH characters, from both ends, since either may set an id apart."""
    if len(request_id) <= MAX_LENGTH:
        return request_id
    return f"{request_id[: MAX_LENGTH // 2]}…{request_id[1 - MAX_LENGTH // 2 :]}"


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
