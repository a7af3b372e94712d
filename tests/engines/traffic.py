"""Sound but varied requests, and the mistakes that clients make."""

import random

USER = [{"role": "user", "content": "Hello"}]
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
_MISTAKES = (
    (COMPLETE, {"prompt": "word " * 2000}),
    (CHAT, {"messages": [{"role": "user", "content": "word " * 2000}]}),
    (COMPLETE, {"prompt": ""}),
    (COMPLETE, {"prompt": "Hello", "temperature": -1}),
    (COMPLETE, {"prompt": {"not": "text"}}),
    (CHAT, {"messages": "Hello"}),
    (CHAT, {"messages": USER, "tool_choice": "required"}),
    ("/v1/nowhere", {}),
)

PROSE = (
    "The harbour was quiet that morning, and the fishermen mended their nets while gulls circled "
    "overhead. A ferry left for the islands with the post, two crates of oranges and a piano. "
    "Nobody remembered who had ordered it, but the schoolteacher said that she could play. "
    "By noon the wind had turned, and the baker closed early to bring in her washing."
)
_CODE = "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <"


def mistakes(server):
    return _MISTAKES + server.MISTAKES


def make_mistakes(server):
    for path, body in mistakes(server):
        answer = server.post(path, **body)
        assert answer.is_client_error or answer.status_code == 501, (body, answer.text)


def prompt(rng: random.Random, *, shared_prefix: bool) -> str:
    words = PROSE.split()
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
    return f"{PROSE}\n{own}" if shared_prefix else own


def send(server, seed, *, shared_prefix, longest):
    """One request: mostly sound, and sometimes aborted or mistaken."""
    rng = random.Random(seed)
    text, length = prompt(rng, shared_prefix=shared_prefix), rng.randint(1, longest)
    roll = rng.random()
    if roll < 0.1:
        path, body = rng.choice(mistakes(server))
        assert server.post(path, **body).is_error
    elif roll < 0.2:
        with server.streaming(text):
            pass
    elif roll < 0.4:
        server.chat(text, max_tokens=length, temperature=0)
    else:
        server.complete(text, max_tokens=length, temperature=rng.choice([0, 1]))
