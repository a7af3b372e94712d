"""Reduces a message, without prefixes and wrappers, to what its cause's other messages share."""

import functools
import re
from typing import NamedTuple

from tensortap_collector.analyze import message_rules as rules

MAX_STATEMENT = 500

_MAX_WORDS = 40
_MAX_SENTENCES = 3
_ENOUGH_WORDS = 4
_ANNOUNCEMENT_WORDS = 7
_FRAGMENT_WORDS = 2
_WORD = re.compile(r"[^\W\d]\w*|(?<= )[<>]=?(?= )")


class Gist(NamedTuple):
    library: str
    codes: tuple[str, ...]
    names: tuple[str, ...]  # operators, and names that say what is broken
    statement: str  # with placeholders for values
    words: str  # of the statement, each once, so that a list's length does not matter
    says_little: bool


@functools.lru_cache(maxsize=1)  # asked for twice in a row
def shape_of(message: str) -> str:
    """With nines for the digits of its numbers, so that a storm's messages have few shapes."""
    return rules.NUMBER.sub(lambda number: "9" * len(number[0]), message)


def gist_of(message: str) -> Gist:
    return _gist_of_shape(shape_of(message)) or _reduce(message)[0]


@functools.lru_cache(maxsize=1024)
def _gist_of_shape(shape: str) -> Gist | None:
    """None if the digits that the shape hides could change the gist."""
    gist, statement = _reduce(shape)
    if rules.SPELLED_NUMBER.search(statement):
        return None
    return None if "9" in "".join((*gist.codes, *gist.names, gist.statement)) else gist


@functools.lru_cache(maxsize=128)
def _reduce(message: str) -> tuple[Gist, str]:
    """Also returns the statement with its values."""
    library, fields = _format_of(message)
    statement = _statement(fields["text"])
    template = _without_values(statement)
    words = list(dict.fromkeys(_WORD.findall(template)))[:_MAX_WORDS]
    codes = [re.sub(r" \(.*\):", "", fields.get("code", "")), *rules.CODE.findall(statement)]
    kept = (name for found in rules.KEPT_NAME.findall(statement) for name in found)
    says_little = len(words) < _ENOUGH_WORDS or bool(rules.GENERIC.search(statement))
    gist = Gist(
        library=library,
        codes=tuple(filter(None, dict.fromkeys(codes))),
        names=tuple(filter(None, dict.fromkeys([fields.get("operator", ""), *kept]))),
        statement=template,
        words=" ".join(words),
        # The GPU runs behind the CPU, so a library's error surfaces at an arbitrary frame.
        says_little=says_little and not library,
    )
    return gist, statement


def _format_of(message: str) -> tuple[str, dict[str, str]]:
    for library, pattern in rules.FORMATS:
        if match := pattern.search(message):
            return library, {"text": message[match.end() :], **match.groupdict("")}
    return "", {"text": message}


def _statement(text: str) -> str:
    """The leading sentences, up to the one that says what failed."""
    if end := rules.END.search(text):
        text = text[: end.start()]
    for pattern in rules.NOISE:
        text = pattern.sub("", text.strip())
    sentences = filter(None, rules.SENTENCE_END.split(text.strip()[:MAX_STATEMENT]))
    taken: list[str] = []
    for sentence in sentences:
        if taken and rules.ADVICE.match(sentence):
            break
        taken.append(sentence)
        if len(taken) == _MAX_SENTENCES or not _leads_on(sentence, " ".join(taken)):
            break
    return ". ".join(taken)


def _leads_on(last: str, whole: str) -> bool:
    if last.endswith(":"):
        return True
    words = len(_WORD.findall(_without_values(whole)))
    # "Inference failed." announces a cause, and "Inference failed: no memory." has given it.
    announces = ": " not in last and rules.ANNOUNCES.search(last)
    return words <= (_ANNOUNCEMENT_WORDS if announces else _FRAGMENT_WORDS)


@functools.lru_cache(maxsize=8)
def _without_values(text: str) -> str:
    for pattern in rules.VALUES:
        text = pattern.sub(rules.PLACEHOLDER, text)
    return text
