"""`%` formatting that never raises and never reads a tensor."""

import re
from collections.abc import Mapping
from typing import Any

from tensortap._guard import count
from tensortap._values import PLAIN_TYPES, text, without_tensors

_PLACEHOLDER = re.compile(r"%%|%[-+#0]*\d{0,9}(?:\.\d+)?[diouxXeEfFgGcrsa]")


def format_message(message: object, arguments: tuple[Any, ...]) -> str:
    """Format as `logging` does. Arguments that do not fit their placeholders are still shown."""
    template = message if type(message) is str else text(message)
    if not arguments:
        return template
    try:
        if PLAIN_TYPES.issuperset(map(type, arguments)):
            return template % arguments
        safe = tuple(map(without_tensors, arguments))
        by_name = len(safe) == 1 and isinstance(safe[0], Mapping) and "%(" in template
        return template % (safe[0] if by_name else safe)
    except Exception:  # noqa: BLE001 - an argument's __str__ may raise anything
        count("logs.misformatted")

    remaining = map(text, arguments)
    filled = _PLACEHOLDER.sub(
        lambda match: "%" if match[0] == "%%" else next(remaining, match[0]), template
    )
    return " ".join([filled, *remaining])
