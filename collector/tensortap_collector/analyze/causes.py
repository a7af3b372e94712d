"""Reduces an error's type, message and stack to what all occurrences of its cause share."""

import functools
import re
from dataclasses import dataclass

from tensortap_collector.analyze import message_rules as rules
from tensortap_collector.analyze import tracebacks
from tensortap_collector.analyze.tracebacks import Raised

_MAX_DEPTH = 8  # of prefixes on a line, and of wrappers around a message
_MAX_TEXT = 2_000  # a cause is stated early, even after a C++ signature
_MAX_STATEMENT = 500
_MAX_WORDS = 40
_MAX_SENTENCES = 3
_ENOUGH_WORDS = 4
_ANNOUNCEMENT_WORDS = 7
_FRAGMENT_WORDS = 2
_WORD = re.compile(r"[^\W\d]\w*|(?<= )[<>]=?(?= )")
_LONG_SPACE = re.compile(r"[^\S\n]{2,}")


@dataclass(frozen=True, slots=True)
class Cause:
    # What happened, as it was said, without prefixes and wrappers.
    type: str
    message: str
    origin: str  # the text of the exception that began it, by which its other forms are known
    depth: int  # of its stack
    # What it shares with others.
    library: str
    codes: tuple[str, ...]
    names: tuple[str, ...]  # operators, and names that say what is broken
    statement: str  # with placeholders for values
    words: str  # of the statement, each once, so that a list's length does not matter
    says_little: bool
    place: str


@functools.lru_cache(maxsize=512)
def cause_of(error_type: str, message: str, stack: str = "") -> Cause:
    message, stack = _without_prefixes(message), _without_prefixes(stack)
    # A traceback in the message is the real error: it came from a log line or another process.
    chain = tracebacks.chain_in(message)
    if not chain:
        chain = tracebacks.chain_in(stack)
        frames = chain[-1].frames if chain else tracebacks.frames_in(stack)
        if (error_type and message) or not chain:
            chain[-1:] = [Raised(error_type, tracebacks.before(message) or message, frames)]
    root = _unwrapped(chain[0])
    # An error raised from a library's error is only its consequence.
    raised = root if len(chain) == 1 or _format_of(root.message)[0] else _unwrapped(chain[-1])
    library, fields = _format_of(raised.message)
    statement = _statement(fields["text"])
    template = _without_values(statement)
    words = list(dict.fromkeys(_WORD.findall(template)))[:_MAX_WORDS]
    codes = [re.sub(r" \(.*\):", "", fields.get("code", "")), *rules.CODE.findall(statement)]
    kept = (name for found in rules.KEPT_NAME.findall(statement) for name in found)
    says_little = len(words) < _ENOUGH_WORDS or bool(rules.GENERIC.search(statement))
    return Cause(
        type=raised.type,
        message=raised.message,
        origin=root.message[:_MAX_STATEMENT] or root.type.rpartition(".")[2],
        depth=len(chain[-1].frames),
        library=library,
        codes=tuple(filter(None, dict.fromkeys(codes))),
        names=tuple(filter(None, dict.fromkeys([fields.get("operator", ""), *kept]))),
        statement=template,
        words=" ".join(words),
        # The GPU runs behind the CPU, so a library's error surfaces at an arbitrary frame.
        says_little=says_little and not library,
        place=tracebacks.place(raised.frames),
    )


def _without_prefixes(text: str) -> str:
    lines = rules.COLOURS.sub("", text).splitlines()
    for index, line in enumerate(lines):
        for _ in range(_MAX_DEPTH):
            if not (match := rules.PREFIX.match(line)):
                break
            line = line[match.end() :]
        lines[index] = line.rstrip()
    return "\n".join(lines).strip()


def _unwrapped(raised: Raised) -> Raised:
    error_type, message = raised.type, raised.message
    frames = rules.FRAMES.search(message)
    if frames and (match := rules.ERROR_AFTER_FRAMES.search(message, frames.end())):
        message = message[match.start() :]
    message = _LONG_SPACE.sub(" ", message[:_MAX_TEXT])
    for _ in range(_MAX_DEPTH):
        line_end = len(message.partition("\n")[0])
        match = rules.WRAPPER.search(message, 0, line_end + 40)
        if match is None or match.start() > line_end or match.end() == len(message):
            match = rules.NAMED_EXCEPTION.search(message, 0, line_end + 1)
            if match is None and (match := rules.EXCEPTION_REPR.search(message, 0, line_end)):
                message = rules.REPR_END.sub("", message)
            # Further in, a name without a message of its own is the detail and not the error.
            if match is None or (match.start() and match.end() == len(message)):
                break
            error_type = match["type"]
        message = _without_prefixes(message[match.end() :])
    return Raised(error_type, message, raised.frames)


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
    sentences = filter(None, rules.SENTENCE_END.split(text.strip()[:_MAX_STATEMENT]))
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
