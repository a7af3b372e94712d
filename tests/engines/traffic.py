"""Sound but varied requests, and the mistakes that clients make."""

import random

_USER = [{"role": "user", "content": "Hello"}]
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
_COMPLETE, _CHAT = "/v1/completions", "/v1/chat/completions"
MISTAKES = [
    (_COMPLETE, {"model": "another", "prompt": "Hello"}),
    (_CHAT, {"model": "another", "messages": _USER}),
    ("/v1/responses", {"model": "another", "input": "Hello"}),
    ("/tokenize", {"model": "another", "prompt": "Hello"}),
    (_COMPLETE, {"prompt": "word " * 2000}),
    (_CHAT, {"messages": [{"role": "user", "content": "word " * 2000}]}),
    (_CHAT, {"messages": _USER, "max_tokens": 100_000, "stream": True}),
    (_COMPLETE, {"prompt": ""}),
    (_COMPLETE, {"prompt": [10**9]}),
    (_COMPLETE, {"prompt": "Hello", "temperature": -1}),
    (_COMPLETE, {"prompt": "Hello", "logprobs": 10_000}),
    (_COMPLETE, {"prompt": {"not": "text"}}),
    (_CHAT, {"messages": "Hello"}),
    (_CHAT, {"messages": [{"role": "user", "content": [_IMAGE]}]}),
    (_CHAT, {"messages": _USER, "chat_template": "{% if"}),
    (_CHAT, {"messages": _USER, "structured_outputs": {"regex": "(("}}),
    (_CHAT, {"messages": _USER, "tool_choice": "required"}),
    ("/v1/nowhere", {}),
]

_PROSE = (
    "The harbour was quiet that morning, and the fishermen mended their nets while gulls circled "
    "overhead. A ferry left for the islands with the post, two crates of oranges and a piano. "
    "Nobody remembered who had ordered it, but the schoolteacher said that she could play. "
    "By noon the wind had turned, and the baker closed early to bring in her washing."
)
_CODE = "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <"


def prompt(rng: random.Random, *, shared_prefix: bool) -> str:
    words = _PROSE.split()
    start = rng.randrange(len(words) - 12)
    own = rng.choice(
        [
            " ".join(words[start : start + rng.randint(2, 12)]),
            " ".join(words[start:]),
            _CODE,
            " ".join(str(rng.randrange(1000)) for _ in range(6)),
            "今天天气很好，我们去公园散步。",  # noqa: RUF001
            " the" * rng.randint(1, 30),
        ]
    )
    return f"{_PROSE}\n{own}" if shared_prefix else own


def send(server, seed, *, shared_prefix, longest):
    """One request: mostly sound, and sometimes aborted or mistaken."""
    rng = random.Random(seed)
    text, length = prompt(rng, shared_prefix=shared_prefix), rng.randint(1, longest)
    roll = rng.random()
    if roll < 0.1:
        path, body = rng.choice(MISTAKES)
        assert server.post(path, **body).is_error
    elif roll < 0.2:
        with server.streaming(text):
            pass
    elif roll < 0.4:
        server.chat(text, max_tokens=length, temperature=0)
    else:
        server.complete(text, max_tokens=length, temperature=rng.choice([0, 1]))
