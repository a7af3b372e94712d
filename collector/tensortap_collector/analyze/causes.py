"""Reduces an error's type, message and stack to what all occurrences of its cause share."""

import functools
import re
from typing import NamedTuple

from tensortap_collector.analyze import message_rules as rules
from tensortap_collector.analyze import tracebacks
from tensortap_collector.analyze.gists import MAX_STATEMENT, Gist, gist_of, shape_of
from tensortap_collector.analyze.tracebacks import Raised

_MAX_DEPTH = 8  # of prefixes on a line, and of wrappers around a message
_MAX_TEXT = 2_000  # a cause is stated early, even after a C++ signature
_LONG_SPACE = re.compile(r"[^\S\n]{2,}")


class Cause(NamedTuple):
    # What happened, as it was said, without prefixes and wrappers.
    type: str
    message: str
    origin: str  # the text of the exception that began it, by which its other forms are known
    depth: int  # of its stack
    # What it shares with others.
    gist: Gist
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
    raised = root if len(chain) == 1 or gist_of(root.message).library else _unwrapped(chain[-1])
    return Cause(
        type=raised.type,
        message=raised.message,
        origin=root.message[:MAX_STATEMENT] or root.type.rpartition(".")[2],
        depth=len(chain[-1].frames),
        gist=gist_of(raised.message),
        place=tracebacks.place(raised.frames),
    )


def _without_prefixes(text: str) -> str:
    return text and "\n".join(map(_bare_line, rules.COLOURS.sub("", text).splitlines())).strip()


@functools.lru_cache(maxsize=512)  # a stack's lines recur, whatever its message
def _bare_line(line: str) -> str:
    for _ in range(_MAX_DEPTH):
        if not (match := rules.PREFIX.match(line)):
            break
        line = line[match.end() :]
    return line.rstrip()


def _unwrapped(raised: Raised) -> Raised:
    is_bare = len(raised.message) <= _MAX_TEXT and _is_bare(shape_of(raised.message))
    return raised if is_bare else _unwrap(raised)


@functools.lru_cache(maxsize=1024)
def _is_bare(shape: str) -> bool:
    return _unwrap(Raised("", shape, [])).message == shape


def _unwrap(raised: Raised) -> Raised:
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
