"""A finished answer, and the numbers that say whether it is degenerate.

The measures are for text. The sound tokens of an audio or image codec can look garbled.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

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


class Answer(NamedTuple):
    """One finished sequence. Only numbers about it leave the process."""

    token_ids: Sequence[int]  # what was generated, without the prompt
    prompt: Sequence[int] | str | None = None  # token ids, or else its text
    text: str | None = None  # if the engine has decoded it anyway; it shows a loop of blanks
    temperature: float | None = None  # 0 for greedy decoding, also by top_k=1
    # The client bent the answer: ignore_eos, min_tokens, a logit bias, allowed tokens or a grammar.
    forced: bool = False


def ends_of(tokens: Sequence[int]) -> list[int]:
    """A copy of the tokens that are read."""
    return [*tokens] if len(tokens) <= HEAD + TAIL else [*tokens[:HEAD], *tokens[-TAIL:]]


def measure(answer: Answer, finish_reason: str = "") -> Quality:
    """Its token ids must be plain ints, and are cut to their ends already."""
    tokens, temperature = answer.token_ids, answer.temperature or 0
    tail = tokens[-TAIL:] if len(tokens) > TAIL else tokens
    loop_tokens, period = _loop(tail)
    shape = Shape.LOOPED if period else Shape.VARIED
    if len(tokens) < SHORTEST:
        shape = Shape.LOOPED if period else Shape.SHORT
    elif _has_collapsed(tokens):
        # A sound base model that has nothing to add writes line breaks until it is stopped.
        shape = Shape.LOOPED if _ends_blank(answer) else Shape.COLLAPSED
    elif not period and _looks_random(set(tail), len(tail)):
        shape = Shape.GARBLED
    is_excused = answer.forced or temperature > _HOTTEST or _is_odd(answer.prompt)
    # A loop that the model leaves by itself was asked for, as in a row of zeros.
    is_excused |= finish_reason == "stop" and shape in (Shape.LOOPED, Shape.COLLAPSED)
    # A list of keywords repeats no token either, but it ends, as random draws seldom do so soon.
    is_excused |= finish_reason == "stop" and shape == Shape.GARBLED and len(tokens) < TAIL
    return Quality(shape, is_excused, loop_tokens, period)


def _loop(tokens: Sequence[int]) -> tuple[int, int]:
    """How many of the last tokens are one run of tokens again and again, and that run's length."""
    if not _ends_as_before(tokens):
        return 0, 0
    packed = array("q", tokens[::-1])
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


def _ends_as_before(tokens: Sequence[int]) -> bool:
    """Whether the last three tokens also stand where a loop would have them. It is seldom so."""
    if len(tokens) < _LEAST_LOOP:
        return False
    last = [*tokens[-(len(tokens) // _LEAST_TURNS + 3) :]]
    at, ending = 2, last[-3:]
    while (at := last.index(ending[-1], at) + 1) < len(last):
        if last[at - 3 : at] == ending:
            return True
    return False


def _has_collapsed(tokens: Sequence[int]) -> bool:
    distinct = len(set(tokens[-_LEAST_LOOP:]))
    return distinct <= _FEW_AT_THE_END or (
        distinct <= _FEW_IN_ALL and len(set(tokens)) <= _FEW_IN_ALL
    )


def _ends_blank(answer: Answer) -> bool:
    if answer.text:
        return answer.text[-_LEAST_LOOP:].isspace()
    return _BLANKS.issuperset(answer.token_ids[-_LEAST_LOOP:])


def _looks_random(distinct: set[int], length: int) -> bool:
    """Any language reuses its separators and small words, and the more so the longer it runs."""
    if (vocabulary := max(distinct) + 1) < _LEAST_VOCABULARY:
        return False
    by_chance = vocabulary * -math.expm1(-length / vocabulary)
    return len(distinct) >= by_chance * (1 - length / 2000)


def _is_odd(prompt: Sequence[int] | str | None) -> bool:
    """Whether it is repetitive or random itself, as benchmarks' prompts are."""
    tokens = [hash(word) % 2**32 for word in prompt.split()] if isinstance(prompt, str) else prompt
    if not tokens or len(tokens) < _SHORTEST_ODD_PROMPT:
        return False
    # A chat template adds a few tokens at each end.
    middle = tokens[len(tokens) // 8 : -len(tokens) // 8] if len(tokens) > HEAD else tokens
    distinct = set(middle)
    is_random = not isinstance(prompt, str) and _looks_random(distinct, len(middle))
    return is_random or 8 * len(distinct) <= len(middle) or bool(_loop(tokens)[1])
