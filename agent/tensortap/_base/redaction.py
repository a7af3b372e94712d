"""Takes credentials, printed tensors and the user's patterns out of text.

The encoders call this, so it covers all that is sent or spooled. Every built-in rule takes linear
time, and runs only on text that holds one of its hints.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensortap._base import env

MARK = "[REDACTED]"
SHORTEST_TOKEN = 16  # Without punctuation, no shorter text matches a built-in rule.

_SECRET_NAME = (
    r"pass(?:word|wd|phrase)|secret|credentials?|(?:api|access|account|private|secret)[_.-]?key"
    r"|(?:access|api|auth|bearer|bot|github|hf|hub|refresh|security|session|tensortap)[_.-]?token"
)
_HEADER_NAME = r"authorization|cookie"
_IS = r"""\\?["']?[ \t]{0,3}[=:][ \t]{0,3}(?:b?\\?["'])?"""
# To the closing quote, or else to the end of the word.
_VALUE = r"""(?:(?<=")(?:\\.|[^"\n])++|(?<=')(?:\\.|[^'\n])++|[^\s"'&,;)}]++)"""
# In inference a bare "token" is mostly a word, a number or a cost for each token, and those stay.
_QUANTITY = (
    r"[-+]?\d{1,12}+(?:\.\d{1,20}+)?+(?:e[-+]\d{1,3}+)?+"
    r"(?:[num]?s|sec|[kmg]i?b|bytes)?+\.?+(?![\w.~+/-])"
)
_OPAQUE = (
    rf"(?=[\w.~+/-]{{8}})(?!{_QUANTITY})"
    r"(?=[\d.+-]*+[a-z_~/])(?=[a-z_.~+/-]*+\d|[\w.~+/-]{20})[\w.~+/-]++=*+"
)
_ISSUED = (
    r"(?:AKIA|ASIA)[0-9A-Z]{16}",  # AWS
    r"AIza[\w-]{35}",  # Google
    r"(?:hf|gh[pousr]|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{16,}+",  # Hugging Face, GitHub, Stripe
    r"(?:github_pat_|glpat-|nvapi-|sk-|xox[abeprs]-)[\w-]{16,}+",
    r"eyJ[\w-]{13,}+\.[\w-]++\.[\w-]*+",  # a JSON web token
)


class _Rule(NamedTuple):
    hints: tuple[str, ...]  # in lower case
    kept: str  # what comes before the secret
    secret: str
    after_hint: str = ""  # To seek a hint and this is far quicker than to seek the whole rule.


_RULES = (
    _Rule(
        ("private key",),
        r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY[A-Z ]{0,8}-----",
        r"(?:[^-]++|-(?!----))*+",
    ),
    _Rule(("@",), r"""://[^\s:/@"']*+:""", r"""[^\s/"']+(?=@)"""),
    _Rule(("@",), r"://", r"[\w-]{20,}+(?=@)"),
    _Rule(("hooks.slack.com",), r"hooks\.slack\.com/services/", r"[\w/]++"),
    _Rule(("authorization", "cookie"), f"(?i:{_HEADER_NAME}){_IS}", r"""[^\s"'][^\r\n"']*+"""),
    # gRPC's metadata and ASGI's headers are printed as pairs.
    _Rule(
        ("')",),
        rf"\(b?'[\w-]{{0,32}}(?i:{_HEADER_NAME}|{_SECRET_NAME})', b?'",
        r"[^'\n]++(?='\))",
    ),
    _Rule(("bearer ",), r"(?i:bearer) ", f"(?i:{_OPAQUE})"),
    _Rule(
        ("passw", "passp", "secret", "credential", "key", "token"),
        f"(?i:{_SECRET_NAME}){_IS}",
        rf"(?!(?:None|True|False|null|true|false)(?:[\s,;)}}]|$)){_VALUE}",
        f"(?:(?<=passw)(?:or)?d|(?<=passp)hrase|(?<=ial)s)?{_IS}",
    ),
    # In a connection string it is a password. Elsewhere it may be the working directory.
    _Rule(("pwd",), r"; ?(?i:pwd) ?= ?", r"""\{(?:[^}\n]|\}\})*+\}?|[^\s;"']++""", _IS),
    _Rule(("pwd",), f"(?<![A-Za-z])(?i:pwd)(?>{_IS})", rf"(?!/|[A-Za-z]:\\){_VALUE}", _IS),
    _Rule(("token",), f"(?i:token){_IS}", f"(?i:{_OPAQUE})", _IS),
    _Rule(("--",), f"--(?i:{_SECRET_NAME}|token) ", r"[^\s-]\S*+", "[a-z]"),
    _Rule(("sig=", "signature="), r"[?&](?i:sig|(?:x-amz-|x-goog-)?signature)=", r"[\w%+/=-]++"),
    _Rule(
        (
            "akia",
            "asia",
            "aiza",
            "hf_",
            "gh",
            "k_live_",
            "k_test_",
            "pat",
            "nvapi-",
            "sk-",
            "xox",
            "eyj",
        ),
        r"(?<![\w-])",
        "|".join(_ISSUED),
        r"(?:(?<=gh)[pousr]_|(?<=pat)[_-]|(?<!gh)(?<!pat))[\w-]{13}",
    ),
    # What an f-string, or an object's own __repr__, has made of a tensor.
    _Rule(
        ("tensor([", "array(["),
        r"\b(?:tensor|[aA]rray)\((?=\[)",
        r"(?:(?:[][\s,]|\\n)*+(?:[-+.\d][-+.\dej]*+|nan|inf|True|False))++\]*+",
    ),
)
_is_secret_name = re.compile(f"(?:{_SECRET_NAME}|{_HEADER_NAME})$", re.IGNORECASE).search
_is_opaque = re.compile(_OPAQUE, re.IGNORECASE).fullmatch

# Every rule needs one of a few signs, or a long word. Both show in one pass over the bytes.
_COLON = ord(":")
_CLASSES = bytes(
    _COLON if char in ":=[" else ord("a") if char.isalnum() or char in "_-" else 0
    for char in map(chr, range(256))
)
_LONG_WORD = b"a" * SHORTEST_TOKEN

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


def may_need_redaction(text: str) -> bool:
    """A quick test, which may be given many texts joined."""
    if patterns:
        return True
    classes = text.encode("ascii", "replace").translate(_CLASSES)
    return (
        _COLON in classes
        or classes.find(_LONG_WORD) >= 0
        or "--" in text
        or "')" in text
        or "earer " in text
        or "EARER " in text
    )


def redact(text: str) -> str:
    if not may_need_redaction(text):
        return text
    for pattern in patterns:  # First, so that they see the text as the user knows it.
        text = pattern.sub(_mark_unless_empty, text)
    lowered = text.lower()
    for rule in _RULES:
        for hint in rule.hints:
            if hint in lowered and _seeker(hint, rule.after_hint)(lowered):
                text = _compiled(rule).sub(_mark_secret, text)
                break
    return text


def may_name_secret(key: str) -> bool:
    return key[-5:].lower() == "token" or _is_secret_name(key[-32:]) is not None


def is_secret(key: str, value: object) -> bool:
    """Whether an attribute, whose key `may_name_secret`, is to be replaced whole."""
    if _is_secret_name(key[-32:]):
        return type(value) is not bool
    return type(value) is str and _is_opaque(value) is not None


@functools.cache
def _seeker(hint: str, after: str) -> Callable[[str], object]:
    return re.compile(re.escape(hint) + after).search


@functools.cache
def _compiled(rule: _Rule) -> re.Pattern[str]:
    return re.compile(f"({rule.kept})(?:{rule.secret})", re.ASCII)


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
