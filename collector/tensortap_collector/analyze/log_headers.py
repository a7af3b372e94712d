"""Takes the header off a log line, by the form of its fields and whichever logger wrote it."""

import functools
import re

from tensortap_collector.analyze.message_rules import EXCEPTION_NAME

_LEVELS = "trace|debug|info|notice|warn|warning|err|error|crit|critical|severe|fatal|panic|ftl|wrn"
_CLOCK = r"\d\d?:\d\d:\d\d"
_PLACE = r"[\w./\\@+~:-]{1,200}\.[a-z]{1,5} {0,30}(?::\w{0,40}:? ?\d+|\(\d+\))(?::\d+)?"
# Also as syslog, a terminal's copy or JSON spells them.
COLOURS = re.compile(
    r"(?:\x1b|#033|←|\^\[|\\u001b|\\x1b)\[[\d;]{0,20}[A-Za-z]|\[\d[\d;]{0,9}m(?!\])"
)
# The parts of a header, each with the spaces after it. The first kind that fits is taken.
_FIELD = re.compile(
    rf"(?:(?P<level>(?:{_LEVELS.upper()})(?:\t|:(?:[\w.]{{1,100}}:)?(?!:)|(?![^ |\[]))"
    rf"|(?i:{_LEVELS})(?=\t| +\||  | \[[A-Za-z]+\] )|\*ERROR\*"
    r"|[EWIFD]/[\w.#-]{1,60} {0,30}\( {0,6}\d+\):)"  # Android's
    r"|(?P<letter>[EWIFD](?= ))"
    rf"|(?P<time>(?:[EWIF]?[\d/.:T_-]{{0,20}}?{_CLOCK}[\d.,:Z+-]{{0,20}}(?: (?:[AP]M|UTC|GMT)\b)?"
    r"|\d+(?:\.\d+){3}(?= [EWIFD] )|\d{6,}d? us:|\d{10}(?:\d{3}|\.\d+)?(?=\s)))"
    # Some brackets open the message itself.
    r"|(?P<tag>(?!\[(?:\{|Errno|WinError|enforce|ONNXRuntimeError|StatusCode|SSL|[A-Z]+_[A-Z_]+\]))"
    r"(?:\[(?:[^\[\]]|\[[^\[\]]{0,60}\]){0,200}+\]|<\w{1,12}>"
    r"|\w{1,20} \d{4}:\w\w:\w\w\.\d(?=:)"  # the kernel's driver and device
    r"|std(?:out|err) [FP](?= )|\([\w.:/-]{1,60}\)(?= )"
    r"|\([^()]{0,100}\b(?:pid|ip)=[^()]{0,100}\)):?)"
    rf"|(?P<place>{_PLACE}(?:[:\]]|(?=\t| +[-|:] )))"
    r"|(?P<span>[\w:]{1,200}+\{.{0,4000}?\}:(?:[\w:]{0,200}:)?(?= ))"
    r"|(?P<bar>(?:\||-{1,3}|:|>|»)(?=\s))"
    r"|(?P<number>[EWIF]?[\d:#][\d/.,:-]{0,30}(?=\s)"
    r"|(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec),?(?= ))"
    r"|(?P<name>[^\s|'\"]{1,120}+))(?P<gap>\s*)"
)
_TELLING_TAG = re.compile(
    rf"{_CLOCK}|(?i:\b(?:{_LEVELS})\b)|pid=|\.\w{{1,4}}:\d|[A-Za-z] ?\d+\W*\Z|\A\[\d{{10}}\]"
)
_CODE_LIKE = re.compile(r"\w[._/:=(\[-]+\w|\d|[a-z][A-Z]")
_LOGGER = re.compile(r"[a-z_][\w-]*(?:(?:\.|::)[a-z_][\w-]*)+:|\w+=[^\s=]+|[\w.-]+\[\d+\]:")
_TARGET = re.compile(r"(?:[a-z_\d]+::?)+|[a-z-]+:")
_SPAN_NAME = re.compile(r"[a-z:-]+: [a-z]+(?:_|::)[\w:]+: ")  # ahead of the target
_TRACING = re.compile(rf"\S{{11}}{_CLOCK}\.\d{{6}}Z +[A-Z]{{4,5}} ")  # Rust's always has a target
_RAISES = re.compile(rf"(?:{EXCEPTION_NAME})(?:\(\w+\))?:?")
_AFTER_LETTER = re.compile(rf"   | [a-z]+_\w+ *: | srv | {_PLACE}")  # "I cannot" has no level
_PROGRESS_BAR = re.compile(r".{0,100}?\d%\|.{0,400}?(?:it/s|s/it)\] ?(?=\S)")  # it ends no line
_MAX_FIELDS = 24
_MAX_NAMES = 6


@functools.lru_cache(maxsize=512)  # a stack's lines recur, whatever its message
def without_header(line: str) -> str:
    """A header is a run of fields, of which one is a time, a level or a place in the source.

    A name may as well be the message's first word, so it is a field only before another field.
    """
    if bar := _PROGRESS_BAR.match(line):
        line = line[bar.end() :]
    end = at = 0
    is_header = False
    names: list[str] = []
    previous = ""
    for _ in range(_MAX_FIELDS):
        if not (field := _FIELD.match(line, at)):
            break
        at, text = field.end(), field[0].rstrip()
        kind = next(kind for kind, found in field.groupdict().items() if found)
        if kind == "letter" and not names and not field.start():
            is_header = bool(_AFTER_LETTER.match(line, 1))
        if kind == "letter" and (names or not is_header):
            kind = "name"
        if kind == "number":
            continue
        if kind == "name":
            if text.endswith(("Error:", "Exception:")) or len(names) == _MAX_NAMES:
                break
            is_target = previous in ("level", "span") and _TRACING.match(line)
            if is_target and _SPAN_NAME.match(line, field.start()):
                kind = "span"
            is_logger = _LOGGER.fullmatch(text) or (is_target and _TARGET.fullmatch(text))
            if not (is_header and not names and (is_logger or "\t" in field["gap"])):
                names.append(text)
                continue
        elif names and not _are_fields(names, kind, text, after_bar=previous == "bar"):
            break
        is_header = is_header or kind in ("level", "time", "place")
        is_header = is_header or (kind == "tag" and bool(_TELLING_TAG.search(text)))
        names, previous = [], kind
        if is_header:
            end = field.start("gap") + bool(field["gap"])
    if not end or (end >= len(line) and previous == "name"):
        return line
    return line[end:]


def _are_fields(names: list[str], kind: str, text: str, *, after_bar: bool) -> bool:
    """Whether the words before a field of this kind are a host's, a thread's or a logger's name."""
    if _RAISES.fullmatch(names[0]) and names[0].endswith(":"):
        return False
    is_alone, are_code = len(names) == 1, all(map(_CODE_LIKE.search, names))
    if kind == "bar":
        return are_code or (is_alone and (after_bar or text == "|"))
    if kind in ("level", "time"):  # but not "CUDA ERROR: "
        return are_code or (is_alone and names[0].islower())
    if kind == "tag":
        return are_code and bool(re.search(_CLOCK, text) or re.search(_PLACE, text))
    if kind == "place" and text[-1].isdigit():  # in a column of its own
        return True
    return are_code and not names[-1].isupper()
