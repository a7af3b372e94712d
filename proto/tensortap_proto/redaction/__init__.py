"""Takes credentials out of text. The agent and the collector both use this, in linear time.

Only the credential goes, and the words around it stay: grouping masks the mark as it would the
value, so an error has the same issue id with and without redaction.

No rule finds a secret with neither a name nor a known shape, or one inside base64. Nor is a URL's
password found if it holds a space, or in an `http` URL if it begins like a port and a path.
"""

from collections.abc import Iterator, Sequence

from tensortap_proto import attributes
from tensortap_proto.redaction import named, shapes
from tensortap_proto.redaction.named import MARK, Span, Strength, strength_of

__all__ = [
    "LISTS_OF_IDS",
    "MARK",
    "SHORTEST_TOKEN",
    "SIGNS",
    "are_plain_words",
    "is_secret",
    "may_hold_secret",
    "may_name_secret",
    "redact",
    "secret_arguments",
]

SHORTEST_TOKEN = 16  # Without punctuation or spaces, no shorter text holds a credential.

# These are not a command's arguments: a client's id, such as `--token`, must not hide the next.
LISTS_OF_IDS = frozenset(
    {
        attributes.REQUEST_ID,
        attributes.REQUESTS_IDS,
        attributes.ANOMALY_REQUEST_IDS,
        attributes.STEP_NEW_REQUEST_IDS,
    }
)

# For RE2, ignoring case. It is found in every text that `redact` changes, and in every encoded
# attribute that `is_secret`.
SIGNS = "|".join((named.SIGN, *shapes.SIGNS))

# Every rule needs some punctuation, a long word, or one of a few words.
_PUNCTUATION = ord(":")
_CLASSES = bytes(
    _PUNCTUATION if char in ":=[<%\"'&\\" else ord("a") if char.isalnum() or char in "_.-" else 0
    for char in map(chr, range(256))
)
_IN_WORDS = bytes(code for code in range(128) if _CLASSES[code] == ord("a"))
_LONG_WORD = b"a" * SHORTEST_TOKEN


def may_hold_secret(text: str) -> bool:
    """A quick test, which may be given many texts joined."""
    plain = text.encode("ascii", "replace")
    classes = plain.translate(_CLASSES)
    if _PUNCTUATION in classes or classes.find(_LONG_WORD) >= 0 or " -" in text or "--" in text:
        return True
    lowered = text.lower()
    return "bearer " in lowered or "pass" in lowered


def are_plain_words(texts: Sequence[str]) -> bool:
    """Whether all are single words that hold no credential, as most ids are, however long."""
    lines = "\n" + "\n".join(texts)
    others = lines.encode("ascii", "replace").translate(None, _IN_WORDS)
    return len(others) == len(texts) and not shapes.may_be_in_words(lines)


def redact(text: str) -> str:
    if not may_hold_secret(text):
        return text
    plain = text.encode("ascii", "replace")  # Unlike `str.lower`, this keeps every position.
    lowered = plain.lower().decode()
    spans = [*named.find(text, lowered), *shapes.find(text, lowered)]
    for start, end in _long_words(plain.translate(_CLASSES)):
        spans += shapes.issued_keys(text, start, end)
    if not spans:
        return text
    kept, done = [], -1
    for start, end in sorted(spans):
        if start > done:
            kept.append(text[max(done, 0) : start])
        done = max(done, end)
    return MARK.join([*kept, text[done:]])


def may_name_secret(key: str) -> bool:
    return strength_of(key[-named.LONGEST_NAME :]) is not None


def is_secret(key: str, value: object) -> bool:
    """Whether an attribute's value is to be replaced whole."""
    strength = strength_of(key[-named.LONGEST_NAME :])
    if strength is None or isinstance(value, bool):
        return False
    if strength >= Strength.ANY:
        return True
    items = value if isinstance(value, tuple | list) else (value,)
    return any(isinstance(item, str) and named.looks_secret(item, strength) for item in items)


def secret_arguments(items: Sequence[object]) -> set[int]:
    """The places in a list that the items before them give away, as in a command's arguments."""
    words = [item if isinstance(item, str) else "" for item in items]
    joined = " ".join(words).lower()  # Most lists are numbers or ids, and may be long.
    if not any(hint in joined for hint in (" -", *named.STEMS)):
        return set()
    found = set(shapes.passwords_of_tools(words))
    for place, word in enumerate(words[:-1], 1):
        if not may_name_secret(word) or words[place].startswith("-"):
            continue
        if named.is_flag_for_secret(word):
            found.add(place)
            while (place := place + 1) < len(words) and named.is_random(words[place]):
                if place in found:
                    break
                found.add(place)
        elif is_secret(word, words[place]):
            # It may be a list of names, or of ids, unless it is a pair.
            is_pair, is_strong = len(words) == 2, is_secret(word, "")
            is_opaque = named.looks_secret(words[place].rpartition(" ")[2], Strength.OPAQUE)
            if (is_opaque and (is_pair or is_strong)) or (is_pair and " " in words[place]):
                found.add(place)
    return found


def _long_words(classes: bytes) -> Iterator[Span]:
    classes = classes.replace(b":", b"\0") + b"\0"
    end = 0
    while (start := classes.find(_LONG_WORD, end)) >= 0:
        end = classes.index(0, start)
        yield start, end
