"""The tokens of a text model's canary."""

from collections.abc import Callable, Sequence

TEXT = (
    "The children went to school in the morning and came back home in the afternoon. "
    "After dinner, they brushed their teeth, said good night and went to bed."
)
LENGTH = 32  # tokens
# A tokenizer that needs more has seen little English, and so has its model, which may be sound.
_MOST_TOKENS = round(1.5 * len(TEXT.split()))


def plain_tokens(
    encode: Callable[[str], Sequence[int]] | None, vocabulary: int
) -> tuple[list[int], bool]:
    """At most `LENGTH` ids, and whether they are text that a sound model predicts well."""
    ids = [] if encode is None else list(encode(TEXT))
    words = len(set(TEXT.split()))
    # One that lacks its vocabulary gives every word the same id.
    if words <= len(set(ids)) and len(ids) <= _MOST_TOKENS and max(ids) < vocabulary:
        return ids[:LENGTH], True
    # Special and unused tokens are at the two ends of a vocabulary.
    low, span = vocabulary // 8, max(vocabulary // 2, 1)
    return [low + (7919 * place + 31 * place**2) % span for place in range(LENGTH)], False
