"""Text that cannot command a terminal. Needs no extra."""

import re

# C0 and C1 controls, line separators, the marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(value: object, *, lines: bool = False) -> str:
    """`value` with its control characters spelled out. `lines` keeps line breaks and tabs."""
    if lines:
        return "\n".join(printable(line.expandtabs()) for line in re.split("\r?\n", str(value)))
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(value))
