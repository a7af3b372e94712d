"""Reads stack traces, whether they came as an attribute or inside a message's text.

Those of Python, Java, JavaScript and Go's panics give a place. So a panic's log record needs an
`exception.stacktrace` too, or it has none if it arrives before its span.
"""

import functools
import itertools
import re
from typing import NamedTuple

_HEADER = "Traceback (most recent call last):"
_CAUSED = "The above exception was the direct cause"
_DURING = "During handling of the above exception"
_PYTHON_FRAME = re.compile(r' *File "([^"]+)", line \d+, in (\S+)')
_RAISED = re.compile(r"([A-Za-z_][\w.<>]*)(?:: ?(.*)|\Z)")
_MEMBER_RULE = re.compile(r"(?m)^[ |]*\+(-\+)?-{16}.*$")  # the first member's has a corner
# Java, Node.js, and Rust's anyhow, which numbers its causes if there are several.
_NEXT_CAUSE = re.compile(
    r"(?m)^(?:Caused by:\s+(?:0: )?| +\[cause\]: | +\[errors\]: \[\s+| {4}\d: (?=.* .* )(?!0x))"
)
_GROUP_LINE = re.compile(r"(?m)^ *\|.*")
_GROUP_MARGIN = re.compile(r"(?m)^ *[|+](?: |-.*|$)")
# Java, then JavaScript. Both print the innermost frame first.
_OTHER_FRAME = re.compile(
    r"\s+at (?:([\w.$/<>]+)\(([^():]+)(?::\d+)?\)|(?:async )?(\S+) \((\S+):\d+:\d+\))"
)
# JavaScript's that have no name, or more than one word for it.
_ODD_FRAME = re.compile(
    r"(?m)^ {1,16}at (?:async )?(?:(?P<file>[^\s()]+:\d+:\d+)$"
    r"|(?:new )?(?P<name>\S+)(?: \[as \S+\])? \((?P<named_file>\S+:\d+:\d+)\))"
)
_GO_FRAME = re.compile(r"(?m)^(\S+)\([^()\n]*\)\n\t(\S+\.go):\d+")
_GO_LIBRARY = re.compile(r"/pkg/mod/|/go[\d.-]*/src/[^./]+/|(?:\A|/)runtime/")
_FIRST_OTHER_FRAME = re.compile(r"\n[ \t]{1,16}at \S[^\n]{0,300}(?:\)|:\d)")
# Known by name and not by `site-packages`, where an application may be installed too.
_LIBRARY = re.compile(
    r"\A<|/(?:lib|Lib)(?:64)?/(?:python[\d.]+/)?(?!python|site-packages|dist-packages)"
    r"(?:(?<=\d/)|(?<=Lib/))|node_modules|\Anode:"
    r"|-packages/(?:torch|numpy|transformers|tokenizers|safetensors|onnx|onnxruntime|tensorrt"
    r"|triton|numba|scipy|pandas|PIL|pydantic|starlette|fastapi|uvicorn|anyio|aiohttp|httpx"
    r"|httpcore|requests|urllib3|grpc|ray|redis|opentelemetry|tensortap)/"
)
_JAVA_LIBRARY = ("java.", "javax.", "jdk.", "sun.", "kotlin.", "scala.", "io.opentelemetry.")


class Frame(NamedTuple):
    file: str  # without its directory
    function: str
    in_app: bool


class Raised(NamedTuple):
    type: str
    message: str
    frames: list[Frame]  # outermost first


def chain_in(text: str) -> list[Raised]:
    """The last Python exception in the text, after those that it was raised `from`.

    An exception group gives its last member. The list is empty when no traceback is complete.
    """
    if "Exception Group Traceback" in text:
        text = _GROUP_MARGIN.sub("", text)
    chain: list[Raised] = []
    linked = False
    for section in text.split(_HEADER)[1:]:
        own, caused, _ = section.partition(_CAUSED)
        if raised := _raised(own.partition(_DURING)[0]):
            if not linked:
                chain.clear()
            chain.append(raised)
        linked = bool(caused)
    return chain


def first_member(text: str) -> list[Raised]:
    """As `chain_in`, with the member that failed first for a group. Empty without a group."""
    rules = list(_MEMBER_RULE.finditer(text))
    if not rules:
        return []
    text, rest = text[: rules[-1].end()], text[rules[-1].end() :]
    rest = _GROUP_LINE.sub("", rest)  # of a member that was cut short
    if _DURING in rest or (_HEADER in rest and _CAUSED not in rest):
        return []
    # Groups that this one was raised after are printed ahead of it, without a margin between.
    start = max(text.rfind(f"\n{link}") for link in (_CAUSED, _DURING))
    for rule, following in itertools.pairwise(rule for rule in rules if rule.start() > start):
        if not following[1]:
            member = _GROUP_MARGIN.sub("", text[rule.end() : following.start()]).strip()
            # One that was never raised has no traceback.
            chain = chain_in(member) or chain_in(f"{_HEADER}\n{member}")
            return chain and chain + chain_in(rest)
    return []


def causes_in(text: str) -> list[Raised]:
    """The causes that another language lists under an error, innermost first."""
    sections = _NEXT_CAUSE.split(text)[1:]
    if "Caused by:" not in text and "]: " not in text:
        return []
    return [Raised("", part.partition("\n")[0], all_frames_in(part)) for part in sections[::-1]]


def without_frames(raised: Raised) -> Raised:
    """Moves another language's frames out of a message that was printed with them."""
    if not (first := _FIRST_OTHER_FRAME.search(raised.message)):
        return raised
    frames = raised.frames or all_frames_in(raised.message)
    return Raised(raised.type, raised.message[: first.start()], frames)


def before(text: str) -> str:
    """What a message says ahead of its traceback."""
    return text.partition(_HEADER)[0].strip()


def frames_in(text: str) -> list[Frame]:
    """The frames of a stack that is not a whole Python traceback, outermost first."""
    python, others = [], []
    for line in text.split("\n") if text else ():
        if match := _PYTHON_FRAME.match(line):
            python.append(_frame(*match.groups()))
        elif match := _OTHER_FRAME.match(line):
            method, file, function, path = match.groups()
            others.append(
                Frame(file, method, not method.startswith(_JAVA_LIBRARY))
                if method
                else _frame(path, function)
            )
    return python or others[::-1]


def all_frames_in(text: str) -> list[Frame]:
    """As `frames_in`, on which stored ids depend, with the frames that it misses."""
    # Any other stack of Go's shows where its error was recorded, and not where it arose.
    _, panicked, below = text.rpartition("\npanic(")
    if panicked:
        return [
            Frame(path.rpartition("/")[2], name.rpartition("/")[2], not _GO_LIBRARY.search(path))
            for name, path in reversed(_GO_FRAME.findall(below.partition("\n")[2]))
        ]
    return frames_in(_ODD_FRAME.sub(_usual_frame, text))


def _usual_frame(odd: re.Match[str]) -> str:
    return f"    at {odd['name'] or '<anonymous>'} ({odd['file'] or odd['named_file']})"


def place(frames: list[Frame]) -> str:
    """The application's innermost frame. Outer ones depend on where the error was caught."""
    chosen = [frame for frame in frames if frame.in_app] or frames
    return f"{chosen[-1].function} in {chosen[-1].file}" if chosen else ""


def _raised(section: str) -> Raised | None:
    frames = []
    lines = section.split("\n")[1:]
    is_source = False
    for index, line in enumerate(lines):
        if match := _PYTHON_FRAME.match(line):
            frames.append(_frame(*match.groups()))
            is_source = line.startswith("File")  # with no indents, source looks like an exception
        elif (match := _RAISED.match(line)) and not (is_source and line[0].islower()):
            message = "\n".join([match[2] or "", *lines[index + 1 :]])
            return Raised(match[1], message.strip(), frames)
        else:
            is_source = False
    return None


@functools.lru_cache(maxsize=512)
def _frame(path: str, function: str) -> Frame:
    path = path.replace("\\", "/")
    return Frame(path.rpartition("/")[2], function, not _LIBRARY.search(path))
