"""Which occurrences are one issue: reduces each to its cause, and hashes that.

Ids are stored, so an error is read twice: by the listed rules, which never change, and with the
general ones. The first reading finds an issue from before a general rule. A `Rule` is a user's own,
from a `[[grouping]]` table of the collector's config file.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import re2
import xxhash
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tensortap_collector.analyze import log_headers, tracebacks, wrappers
from tensortap_collector.analyze import message_rules as rules
from tensortap_collector.analyze.tracebacks import Raised
from tensortap_collector.analyze.values import clip
from tensortap_proto.stored_pb2 import ErrorStatus

MAX_STATEMENT = 500

_MAX_WORDS = 40
_MAX_SENTENCES = 3
_ENOUGH_WORDS = 4
_ANNOUNCEMENT_WORDS = 7
_FRAGMENT_WORDS = 2
_WORD = re.compile(r"[^\W\d]\w*|(?<= )[<>]=?(?= )")


class NormalizedMessage(NamedTuple):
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


def normalize(message: str) -> NormalizedMessage:
    return _normalize_shape(shape_of(message)) or _reduce(message)[0]


@functools.lru_cache(maxsize=1024)
def _normalize_shape(shape: str) -> NormalizedMessage | None:
    """None if the digits that the shape hides could change the result."""
    normalized, statement = _reduce(shape)
    if rules.SPELLED_NUMBER.search(statement):
        return None
    return (
        None
        if "9" in "".join((*normalized.codes, *normalized.names, normalized.statement))
        else normalized
    )


@functools.lru_cache(maxsize=128)
def _reduce(message: str) -> tuple[NormalizedMessage, str]:
    """Also returns the statement with its values."""
    library, fields = _format_of(message)
    statement = _statement(fields["text"])
    template = _without_values(statement)
    words = list(dict.fromkeys(_WORD.findall(template)))[:_MAX_WORDS]
    codes = [re.sub(r" \(.*\):", "", fields.get("code", "")), *rules.CODE.findall(statement)]
    kept = (name for found in rules.KEPT_NAME.findall(statement) for name in found)
    says_little = len(words) < _ENOUGH_WORDS or bool(rules.GENERIC.search(statement))
    normalized = NormalizedMessage(
        library=library,
        codes=tuple(filter(None, dict.fromkeys(codes))),
        names=tuple(filter(None, dict.fromkeys([fields.get("operator", ""), *kept]))),
        statement=template,
        words=" ".join(words),
        # The GPU runs behind the CPU, so a library's error surfaces at an arbitrary frame.
        says_little=says_little and not library,
    )
    return normalized, statement


def _corrected(message: str) -> NormalizedMessage:
    """As `normalize`, with the values that it misses and the names that it loses."""
    normalized = normalize(message)
    if normalized.library or not _needs_correction(shape_of(message)):
        return normalized
    return _correct(message)


@functools.lru_cache(maxsize=1024)
def _needs_correction(shape: str) -> bool:
    return _correct(shape) != _reduce(shape)[0]


def _correct(message: str) -> NormalizedMessage:
    normalized, statement = _reduce(message)
    masked = statement
    for pattern in rules.MISSED_VALUES:
        masked = pattern.sub(_without_value, masked)
    if masked != statement:
        template = _without_values(masked)
        words = list(dict.fromkeys(_WORD.findall(template)))[:_MAX_WORDS]
        normalized = normalized._replace(statement=template, words=" ".join(words))
    if not normalized.library and rules.MISSED_GENERIC.search(statement):
        normalized = normalized._replace(says_little=True)
    known = (normalized.statement, *normalized.codes, *normalized.names)
    found = (name for groups in rules.MISSED_NAMES.findall(masked) for name in groups if name)
    lost = [name for name in dict.fromkeys(found) if not any(name in part for part in known)]
    return normalized._replace(names=(*normalized.names, *lost))


def _without_value(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start("value")] + rules.PLACEHOLDER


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
    normalized: NormalizedMessage
    place: str
    listed: "Cause | None" = None  # by the listed rules alone, if they read it otherwise


@functools.lru_cache(maxsize=512)
def cause_of(error_type: str, message: str, stack: str = "") -> Cause:
    has_shape = not stack and _has_shape(message)
    if has_shape and (alike := _cause_of_shape(error_type, shape_of(message))):
        return Cause(error_type, message, message[:MAX_STATEMENT], 0, alike.normalized, alike.place)
    return _read_cause(error_type, message, stack)


def _has_shape(message: str) -> bool:
    # The status that says nothing is the one number that the general rules tell from others.
    return len(message) <= _MAX_TEXT and not wrappers.SERVER_ERROR.search(message)


@functools.lru_cache(maxsize=1024)
def _cause_of_shape(error_type: str, shape: str) -> Cause | None:
    """None unless every message of this shape is its own cause, whatever its digits."""
    if not (_is_plain(error_type, shape, False) and (normalized := _normalize_shape(shape))):
        return None
    bare = Cause(error_type, shape, shape[:MAX_STATEMENT], 0, normalized, "")
    return bare if _read_cause(error_type, shape, "") == bare else None


def _read_cause(error_type: str, message: str, stack: str) -> Cause:
    listed = _listed_cause(error_type, message, stack)
    if _has_shape(message) and _is_plain(error_type, shape_of(message), _has_links(stack)):
        normalized = _corrected(listed.message)
        if normalized == listed.normalized:
            return listed
        return listed._replace(normalized=normalized, listed=listed)
    chain = _whole_chain(error_type, message, stack)
    root = _peeled(chain[0])
    raised = root
    if not normalize(root.message).library:
        outer = (_peeled(link) for link in chain[:0:-1][:_MAX_DEPTH])
        raised = next((link for link in outer if not _only_wraps(link, root)), root)
    normalized = _corrected(raised.message)
    # A library's format can begin in what looks like a header.
    if listed.normalized.library not in ("", "gRPC", normalized.library):
        return listed
    cause = Cause(
        type=raised.type,
        message=raised.message,
        origin=root.message[:MAX_STATEMENT] or root.type.rpartition(".")[2],
        depth=listed.depth,
        normalized=normalized,
        place=tracebacks.place(raised.frames),
    )
    return cause if cause == listed else cause._replace(listed=listed)


@functools.lru_cache(maxsize=512)
def _has_links(stack: str) -> bool:
    """Whether the general rules find more in a stack than the listed ones."""
    return bool(stack) and (
        bool(tracebacks.first_member(stack) or tracebacks.causes_in(stack))
        or len(tracebacks.chain_in(stack)) > 1
        or tracebacks.all_frames_in(stack) != tracebacks.frames_in(stack)
    )


@functools.lru_cache(maxsize=1024)
def _is_plain(error_type: str, shape: str, has_links: bool) -> bool:
    """Whether no rule finds anything around a message, as with most exceptions."""
    alone = Raised(error_type, shape, [])
    if has_links or not shape or _whole_chain(error_type, shape, "") != [alone]:
        return False
    return _peeled(alone) == alone


def _whole_chain(error_type: str, message: str, stack: str) -> list[Raised]:
    """An error after its causes, in any language."""
    message = wrappers.unquoted(_without_headers(message))
    message, stack = _without_headers(message), _without_headers(stack)
    if members := tracebacks.first_member(message) or tracebacks.first_member(stack):
        return members
    chain = _chain(error_type, message, stack)
    if len(chain) == 1:
        causes = tracebacks.causes_in(stack or chain[0].message)
        raised = chain[0]
        if (frames := tracebacks.all_frames_in(stack)) != tracebacks.frames_in(stack):
            raised = raised._replace(frames=frames)
        return [*causes, tracebacks.without_frames(raised)]
    return chain


def _without_headers(text: str) -> str:
    lines = log_headers.COLOURS.sub("", rules.COLOURS.sub("", text)).splitlines()
    return "\n".join(map(_without_header, lines)).strip()


def _without_header(line: str) -> str:
    # Half of a listed prefix can pass for a header, and the other half is then lost on both.
    return min(_bare_line(line), _bare_line(log_headers.without_header(line)), key=len)


def _peeled(raised: Raised) -> Raised:
    """Without its wrappers, of which each may hide another kind."""
    for _ in range(_MAX_DEPTH):
        before = raised
        status = wrappers.rpc_status(raised.type, raised.message[:_MAX_TEXT])
        if status != raised.message[:_MAX_TEXT]:
            raised = raised._replace(type="", message=status)
        if (said := wrappers.unquoted(raised.message)) != raised.message:
            raised = _chain(raised.type, _without_headers(said), "")[-1]
        message = wrappers.without_afterthoughts(raised.message)
        raised = _unwrapped(Raised(raised.type, message, raised.frames or before.frames))
        if (rest := wrappers.without_opening(raised.message)) != before.message:
            raised = raised._replace(message=_without_headers(rest))
        if raised == before:
            break
    return raised


def _only_wraps(raised: Raised, root: Raised) -> bool:
    # Without a message, a type such as TimeoutError is what it says.
    if not raised.message or raised.message == "null":
        return bool(wrappers.CARRIER.search(raised.type))
    if wrappers.names_only_an_attempt(raised.message) and wrappers.stands_alone(root.message):
        return True
    return wrappers.says_nothing(raised.message)


def _chain(error_type: str, message: str, stack: str) -> list[Raised]:
    # A traceback in the message is the real error: it came from a log line or another process.
    chain = tracebacks.chain_in(message)
    if not chain:
        chain = tracebacks.chain_in(stack)
        frames = chain[-1].frames if chain else tracebacks.frames_in(stack)
        if (error_type and message) or not chain:
            chain[-1:] = [Raised(error_type, tracebacks.before(message) or message, frames)]
    return chain


def _listed_cause(error_type: str, message: str, stack: str = "") -> Cause:
    chain = _chain(error_type, _without_prefixes(message), _without_prefixes(stack))
    root = _unwrapped(chain[0])
    # An error raised from a library's error is only its consequence.
    raised = root if len(chain) == 1 or normalize(root.message).library else _unwrapped(chain[-1])
    return Cause(
        type=raised.type,
        message=raised.message,
        origin=root.message[:MAX_STATEMENT] or root.type.rpartition(".")[2],
        depth=len(chain[-1].frames),
        normalized=normalize(raised.message),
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


VERSION = 1

_MAX_REASON = 600


class IssueKey(NamedTuple):
    issue_id: str
    grouped_by: str  # the same facts, for people to read


def by_cause(service: str, cause: Cause, *, span_name: str = "") -> IssueKey:
    """`span_name` stands in for the stack, for a failed span that has none."""
    # One error arrives under several types, or none, so a type counts only as a last resort.
    error_type = place = ""
    if cause.normalized.says_little:
        error_type = re.split(r"\.|::", cause.type)[-1]
        place = cause.place or (
            span_name and f"span {_listed_cause('', span_name).normalized.statement}"
        )
    return _by_message(service, cause.normalized, error_type, place)


def earlier_id(service: str, cause: Cause, *, span_name: str = "") -> str:
    """The id by the listed rules alone, which a stored issue may have. Empty if it is the same.

    Also empty for a wrapper's own issue, which holds many causes and is titled by none.
    """
    if cause.listed is None or wrappers.says_nothing(cause.listed.message):
        return ""
    earlier = by_cause(service, cause.listed, span_name=span_name).issue_id
    return "" if earlier == by_cause(service, cause, span_name=span_name).issue_id else earlier


@functools.lru_cache(maxsize=512)
def _by_message(
    service: str, normalized: NormalizedMessage, error_type: str, place: str
) -> IssueKey:
    return _group(
        (
            "error",
            service,
            normalized.library,
            normalized.codes,
            normalized.names,
            normalized.words,
            error_type,
            place,
        ),
        library=normalized.library,
        code=", ".join(normalized.codes),
        name=", ".join(normalized.names),
        type=error_type,
        place=place,
        message=normalized.statement,
    )


def by_status(service: str, status: ErrorStatus) -> IssueKey:
    """Not by node, since a model repeats one fault in each layer, nor by exception type."""
    description = status.description
    # The operator goes too, because a node may be named after it.
    for name in filter(None, (status.node_name, status.input_name, status.operator)):
        description = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "#", description)
    normalized = _listed_cause("", description).normalized
    return _group(
        (
            "status",
            service,
            status.code,
            status.operator,
            normalized.codes,
            normalized.names,
            normalized.words,
        ),
        code=", ".join((status.code, *normalized.codes)),
        name=", ".join(filter(None, (status.operator, *normalized.names))),
        message=normalized.statement,
    )


def by_tensor(service: str, model: str, block: str) -> IssueKey:
    """Not by kind: one fault shows as an explosion, an Inf or a NaN, depending on the input."""
    return _group(("tensor", service, model, block), model=model, block=block)


def by_fingerprint(service: str, parts: Sequence[str], *, source: str = "fingerprint") -> IssueKey:
    """A rule and a record that give the same parts give the same issue."""
    return _group(("fingerprint", service, *parts), **{source: ", ".join(parts)})


def overflow_issue_id(service: str) -> str:
    return _issue_id(("overflow", service))


def _group(parts: tuple[object, ...], **reasons: str) -> IssueKey:
    said = "; ".join(f"{name}: {reason}" for name, reason in reasons.items() if reason)
    return IssueKey(_issue_id(parts), clip(said, _MAX_REASON) or "no message, type or stack")


@functools.lru_cache(maxsize=512)
def _issue_id(parts: tuple[object, ...]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([VERSION, *parts]).encode())


_Text = Annotated[str, Field(min_length=1, max_length=1_000)]


class Rule(BaseModel):
    """Errors that meet every condition given form one issue, named by `fingerprint`.

    `type`, `message` and `stack` are RE2 patterns, found anywhere in the text. RE2 never
    backtracks, so no rule can stall the collector. Each distinct text that the capturing groups
    of these patterns match makes an issue of its own.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    fingerprint: _Text = Field(
        description="Required: names the issue, with what the patterns capture."
    )
    service: _Text | None = Field(default=None, description="Only this service.")
    type: _Text | None = Field(default=None, description="An RE2 pattern for the error's type.")
    message: _Text | None = Field(default=None, description="One for its message.")
    stack: _Text | None = Field(default=None, description="One for its stack.")
    title: _Text | None = Field(default=None, description="Replaces the error's title.")

    @field_validator("type", "message", "stack")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            try:
                _compiled(pattern)
            except re2.error as error:
                raise ValueError(f"not an RE2 pattern: {error.args[0].decode()}") from None
        return pattern

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.type or self.message or self.stack):
            raise ValueError("a grouping rule needs at least one of type, message and stack")
        return self


def first_match(
    own_rules: Sequence[Rule], service: str, error_type: str, message: str, stack: str
) -> tuple[Rule, list[str]] | None:
    """The first rule that applies, with what its groups captured."""
    for rule in own_rules:
        if rule.service not in (None, service):
            continue
        captured: list[str] = []
        conditions = ((rule.type, error_type), (rule.message, message), (rule.stack, stack))
        for pattern, subject in conditions:
            if pattern is None:
                continue
            if (match := _compiled(pattern).search(subject)) is None:
                break
            captured += match.groups("")
        else:
            return rule, captured
    return None


@functools.cache
def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False  # it would print to stderr what the exception says
    return re2.compile(pattern, options)
