"""Takes credentials, printed tensors and the user's patterns out of text.

The encoders call this, so it covers all that is sent or spooled. The rules for credentials are
those that the collector applies too.

The built-in rules take linear time. The user's run on every text, and for an error on the thread
that reports it, so one that backtracks holds up the worker.
"""

import re
from collections.abc import Iterable, Sequence

from tensortap._base import env
from tensortap_proto import redaction as credentials
from tensortap_proto.redaction import MARK

# The rest of a header's line goes too. The ids of the issues that agents have raised rest on that.
_HEADER = re.compile(
    r"""((?i:authorization|cookie)\\?["']?[ \t]{0,3}[=:][ \t]{0,3}(?:b?\\?["'])?"""
    r"""|(?i:authorization|cookie)', b?'(?=[^'\n]{1,4096}'\)))"""
    r"""(?![(\[]+b?\\?["'])[^\s"'][^\r\n"']*+""",
    re.ASCII,
)
# What an f-string, or an object's own __repr__, has made of a tensor.
_TENSOR = re.compile(
    r"(\b(?:tensor|[aA]rray)\()(?=\[)"
    r"(?:(?:[][\s,]|\\n)*+(?:[-+.\d][-+.\dej]*+|nan|inf|True|False))++\]*+",
    re.ASCII,
)

patterns: Sequence[re.Pattern[str]] = ()  # the user's, which `init` sets


def use_patterns(chosen: Sequence[re.Pattern[str]]) -> None:
    global patterns
    patterns = chosen


def read_patterns(given: Iterable[str | re.Pattern[str]] | str | None) -> list[re.Pattern[str]]:
    """Those of `init` and of the variable both apply. Raises ValueError for a bad one."""
    if isinstance(given, str | re.Pattern) or not isinstance(given, Iterable | None):
        given = [given]
    found = [_compile("redact", place, each) for place, each in enumerate(given or (), 1)]
    if setting := env.first("TENSORTAP_REDACT"):
        lines = filter(None, setting.value.removeprefix("\ufeff").splitlines())
        found += (_compile(setting.name, place, line) for place, line in enumerate(lines, 1))
    return found


def are_harmless(texts: Sequence[str]) -> bool:
    """True only if `redact` would change none. One look at all costs far less than one at each."""
    if patterns:
        return False
    return credentials.are_plain_words(texts) or not credentials.may_hold_secret(" ".join(texts))


def redact(text: str) -> str:
    if not (patterns or credentials.may_hold_secret(text)):
        return text
    for pattern in patterns:  # First, so that they see the text as the user knows it.
        text = pattern.sub(_mark_unless_empty, text)
    text = credentials.redact(text)
    lowered = text.lower()
    if "authorization" in lowered or "cookie" in lowered:
        text = _HEADER.sub(_mark_secret, text)
    if "tensor([" in lowered or "array([" in lowered:
        text = _TENSOR.sub(_mark_secret, text)
    return text


def _mark_secret(match: re.Match[str]) -> str:
    return match[1] + MARK


def _mark_unless_empty(match: re.Match[str]) -> str:
    return MARK if match[0] else ""


def _compile(name: str, place: int, pattern: object) -> re.Pattern[str]:
    # The errors leave the pattern out, since it may spell the secret.
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise ValueError(f"{name} must hold regular expressions as text; item {place} is not one")
    try:
        return re.compile(pattern)  # type: ignore[call-overload, no-any-return]
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{name}: item {place} is no regular expression: {error}") from None
