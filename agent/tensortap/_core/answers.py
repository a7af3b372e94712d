"""A finished answer, and the numbers that say whether it is degenerate."""

from collections.abc import Sequence
from typing import NamedTuple


class Answer(NamedTuple):
    """One finished sequence. Only numbers about it leave the process."""

    token_ids: Sequence[int]  # what was generated, without the prompt
    prompt: Sequence[int] | str | None = None  # token ids, or else its text
    text: str | None = None  # if the engine has decoded it anyway; it shows a loop of blanks
    temperature: float | None = None  # 0 for greedy decoding, also by top_k=1
    # The client bent the answer: ignore_eos, min_tokens, a logit bias, allowed tokens or a grammar.
    forced: bool = False
