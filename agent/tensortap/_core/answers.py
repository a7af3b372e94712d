"""A finished answer, and the numbers that say whether it is degenerate.

The measures are for text. The sound tokens of an audio or image codec can look garbled.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tensortap_proto.request_records import Quality, Shape

HEAD, TAIL = 64, 384  # the tokens that are read, at each end
SHORTEST = 48  # Chance decides too much in fewer tokens.

_LEAST_LOOP, _LEAST_TURNS = 32, 3
_ANCHOR = 8  # the last tokens, whose earlier places are the candidates for a period
_MAX_CANDIDATES = 8
_SHORTEST_ODD_PROMPT = 32
_HOTTEST = 1.3  # Above this temperature, a sound model writes garbage.
_FEW_AT_THE_END, _FEW_IN_ALL = 4, 6  # distinct tokens
_LEAST_VOCABULARY = 200  # Sound sequences over a small alphabet, as of DNA, look random.
_BLANKS = frozenset({198, 220})  # line break and space, in GPT-2's and later byte-level BPEs
_NO_TOKENS, _ZERO = array("I"), array("I", [0])

Tokens: TypeAlias = "array[int]"
_Spread: TypeAlias = tuple[int, int, int]  # how many tokens, how many distinct ones, the largest
Spreads: TypeAlias = tuple[_Spread, _Spread]  # of an answer's tail, and of its prompt's middle


class Answer(NamedTuple):
    """One finished sequence. Only numbers about it leave the process."""

    token_ids: Sequence[int]  # what was generated, without the prompt
    prompt: Sequence[int] | str | None = None  # token ids, or else its text
    text: str | None = None  # if the engine has decoded it anyway; it shows a loop of blanks
    temperature: float | None = None  # 0 for greedy decoding, also by top_k=1
    # The client bent the answer: ignore_eos, min_tokens, a logit bias, allowed tokens or a grammar.
    forced: bool = False


def ends_of(tokens: Sequence[int]) -> Tokens:
    """A packed copy of the tokens that are read."""
    return _packed(tokens if len(tokens) <= HEAD + TAIL else [*tokens[:HEAD], *tokens[-TAIL:]])


def measure(answer: Answer, finish_reason: str = "", spreads: Spreads | None = None) -> Quality:
    """Its token ids must be plain ints, and are cut to their ends already.

    `spreads` may come from `spreads_of`, which saves most of the time.
    """
    tokens, temperature = _packed(answer.token_ids), answer.temperature or 0
    tail, prompt = tokens[-TAIL:], _tokens_of(answer.prompt)
    of_tail, of_prompt = spreads or (_spread(tail), _spread(_middle(prompt)))
    loop_tokens, period = _loop(tail)
    shape = Shape.LOOPED if period else Shape.VARIED
    if len(tokens) < SHORTEST:
        shape = Shape.LOOPED if period else Shape.SHORT
    elif _has_collapsed(tokens):
        # A sound base model that has nothing to add writes line breaks until it is stopped.
        shape = Shape.LOOPED if _ends_blank(answer) else Shape.COLLAPSED
    elif not period and _looks_random(*of_tail):
        shape = Shape.GARBLED
    is_excused = answer.forced or temperature > _HOTTEST
    is_excused = is_excused or _is_odd(prompt, of_prompt, is_text=isinstance(answer.prompt, str))
    # A loop that the model leaves by itself was asked for, as in a row of zeros.
    is_excused |= finish_reason == "stop" and shape in (Shape.LOOPED, Shape.COLLAPSED)
    # A list of keywords repeats no token either, but it ends, as random draws seldom do so soon.
    is_excused |= finish_reason == "stop" and shape == Shape.GARBLED and len(tokens) < TAIL
    return Quality(shape, is_excused, loop_tokens, period)


def spreads_of(answers: Sequence[Answer]) -> list[Spreads | None]:
    """What `measure` would work out for each, from one sort for all. None if a prompt is text."""
    import numpy as np  # Whoever has answers has imported it.

    parts: list[Tokens] = []
    for answer in answers:
        prompt = _NO_TOKENS if isinstance(answer.prompt, str) else _tokens_of(answer.prompt)
        parts += _packed(answer.token_ids)[-TAIL:], _middle(prompt)
    lengths = list(map(len, parts))
    width = max(max(lengths, default=0), 1)
    # A part's last token fills its row, which changes neither number.
    rows = [piece for one in parts for piece in (one, (one[-1:] or _ZERO) * (width - len(one)))]
    ordered = np.sort(np.frombuffer(b"".join(rows), np.uintc).reshape(-1, width))
    distinct = (ordered[:, 1:] != ordered[:, :-1]).sum(axis=1, initial=1, dtype=np.int16)
    found = zip(lengths, distinct.tolist(), ordered[:, -1].tolist(), strict=True)
    pairs = zip(answers, found, found, strict=True)
    return [None if isinstance(one.prompt, str) else (tail, middle) for one, tail, middle in pairs]


def _packed(tokens: Sequence[int]) -> Tokens:
    if type(tokens) is array and tokens.typecode == "I":
        return tokens
    try:
        return array("I", tokens)
    except OverflowError:  # Some programs pad with negative ids.
        return array("I", [token % 2**32 for token in tokens])


def _tokens_of(prompt: Sequence[int] | str | None) -> Tokens:
    if isinstance(prompt, str):
        return array("I", [hash(word) % 2**32 for word in prompt.split()])
    return _NO_TOKENS if prompt is None else _packed(prompt)


def _middle(prompt: Tokens) -> Tokens:
    """A chat template adds a few tokens at each end."""
    return prompt[len(prompt) // 8 : -len(prompt) // 8] if len(prompt) > HEAD else prompt


def _spread(tokens: Tokens) -> _Spread:
    distinct = set(tokens)
    return len(tokens), len(distinct), max(distinct, default=0)


def _loop(tokens: Tokens) -> tuple[int, int]:
    """How many of the last tokens are one run of tokens again and again, and that run's length."""
    packed = tokens[::-1]
    data, size = packed.tobytes(), packed.itemsize
    anchor, at = data[: _ANCHOR * size], 0
    for _ in range(_MAX_CANDIDATES):
        at = data.find(anchor, at + 1)
        if not 0 < at <= len(data) // _LEAST_TURNS:
            break
        period, misplaced = divmod(at, size)
        least = max(_LEAST_LOOP, _LEAST_TURNS * period)
        if not misplaced and data.startswith(data[: (least - period) * size], at):
            pairs = enumerate(zip(packed, packed[period:], strict=False), period)
            length = next((i for i, (one, other) in pairs if one != other), len(packed))
            if length >= least:
                return length, period
    return 0, 0


def _has_collapsed(tokens: Sequence[int]) -> bool:
    distinct = len(set(tokens[-_LEAST_LOOP:]))
    return distinct <= _FEW_AT_THE_END or (
        distinct <= _FEW_IN_ALL and len(set(tokens)) <= _FEW_IN_ALL
    )


def _ends_blank(answer: Answer) -> bool:
    if answer.text:
        return answer.text[-_LEAST_LOOP:].isspace()
    return _BLANKS.issuperset(answer.token_ids[-_LEAST_LOOP:])


def _looks_random(length: int, distinct: int, largest: int) -> bool:
    """Any language reuses its separators and small words, and the more so the longer it runs."""
    if (vocabulary := largest + 1) < _LEAST_VOCABULARY:
        return False
    by_chance = vocabulary * -math.expm1(-length / vocabulary)
    return distinct >= by_chance * (1 - length / 2000)


def _is_odd(prompt: Tokens, of_middle: _Spread, *, is_text: bool) -> bool:
    """Whether it is repetitive or random itself, as benchmarks' prompts are."""
    if len(prompt) < _SHORTEST_ODD_PROMPT:
        return False
    length, distinct, _ = of_middle
    is_random = not is_text and _looks_random(*of_middle)
    return is_random or 8 * distinct <= length or bool(_loop(prompt)[1])
