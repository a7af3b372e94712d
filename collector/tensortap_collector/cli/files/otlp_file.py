"""Files of OTLP/JSON: a request on each line, or requests spread over many lines."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from tensortap.profiler.chrome_trace import MAX_BYTES
from tensortap_collector.otlp import json as otlp_json
from tensortap_collector.otlp.batch import Batch, Signal

Source = io.BufferedReader | gzip.GzipFile

# JSON does not keep a batch's bytes, by which a store knows a repeat. So a line names the batch
# that it came from, with a checksum that voids the name once the line is edited.
_ORIGIN = "tensortapBatch"

_SIGNALS = {
    **dict.fromkeys(("resourceSpans", "resource_spans"), Signal.TRACES),
    **dict.fromkeys(("resourceLogs", "resource_logs"), Signal.LOGS),
    **dict.fromkeys(("resourceMetrics", "resource_metrics"), Signal.METRICS),
}
_KEY = f'"({"|".join(_SIGNALS)})"\\s*:'
_HEAD = 8192
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were joined have a BOM each.
_TOO_BIG = f"too big: one request may take {MAX_BYTES >> 20} MiB; put several on a line each"


@dataclass(frozen=True, slots=True)
class Entry:
    """One request of a file, and the line on which it begins."""

    line: int
    batch: Batch
    origin: str | None  # the id of the stored batch that it was exported from


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a line could not be read."""

    line: int
    reason: str


def line_for(batch: Batch, origin: str) -> bytes:
    batch.request.DiscardUnknownFields()  # JSON has no names for them.
    document = otlp_json.to_json(batch.request)
    document[_ORIGIN] = f"{origin}-{xxhash.xxh32_hexdigest(batch.request.SerializeToString())}"
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def is_otlp(source: Source) -> bool:
    head = source.peek(_HEAD)[:_HEAD]
    return bool(re.search(_KEY, head.decode(json.detect_encoding(head), "replace")))


def read_entries(source: Source) -> Iterator[Entry | Problem]:
    """A bad line does not end the reading."""
    encoding = json.detect_encoding(source.peek(4))
    text = io.TextIOWrapper(source, encoding, errors="surrogateescape")
    lines = _Lines(text)
    try:
        yield from _entries(lines)
    except EOFError:
        yield Problem(lines.number + 1, "cut short: the gzip data breaks off")
    except (gzip.BadGzipFile, zlib.error) as error:
        yield Problem(lines.number + 1, f"damaged gzip data: {error}")
    except UnicodeDecodeError:
        yield Problem(lines.number + 1, f"not {encoding} text")
    except _TooBig:
        yield Problem(lines.number, _TOO_BIG)


class _TooBig(Exception):
    pass


class _Lines:
    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text
        self.number = 0

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank."""
        while line := self._text.readline(MAX_BYTES + 1):
            self.number += 1
            if len(line) > MAX_BYTES:
                raise _TooBig
            if _NOT_SPACE.search(line):
                yield self.number, line

    def rest(self) -> str:
        rest = self._text.read(MAX_BYTES + 1)
        if len(rest) > MAX_BYTES:
            raise _TooBig
        return rest


def _entries(lines: _Lines) -> Iterator[Entry | Problem]:
    for first in itertools.islice(lines, 1):
        # An indented document opens a bracket on its first line, and goes on in the next.
        if first[1].rstrip().endswith(("{", "[", ",")) and len(first[1]) < 100:
            yield from _parse(first[0], first[1] + lines.rest())
        else:
            for number, line in itertools.chain([first], lines):
                yield from _parse(number, line)


def _parse(line: int, text: str) -> Iterator[Entry | Problem]:
    """Each document in a text that begins at `line`."""
    first_line, start, end = line, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            parsed, end = json.JSONDecoder().raw_decode(text, start)
            text[start:end].encode()
        except json.JSONDecodeError as error:
            last_line = first_line + text.rstrip().count("\n")
            yield Problem(min(first_line + error.lineno - 1, last_line), _explain(error))
            return
        except UnicodeEncodeError as error:
            at = line + text.count("\n", start, start + error.start)
            yield Problem(at, "not UTF-8 text; save the file as UTF-8")
            continue
        except (RecursionError, ValueError):
            yield Problem(line, "its nesting or a number is out of all range")
            return
        for document in parsed if isinstance(parsed, list) else [parsed]:
            try:
                yield from _requests(line, document)
            except ValueError as error:
                yield Problem(line, f"not OTLP/JSON: {str(error)[:300]}")


def _explain(error: json.JSONDecodeError) -> str:
    # The parser reports the token in which the text ends.
    if not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated"):
        return "cut short: the JSON breaks off"
    return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno:,}"


def _requests(line: int, document: object) -> Iterator[Entry]:
    if not isinstance(document, dict) or (document and not document.keys() & _SIGNALS):
        raise ValueError("it has no resourceSpans, resourceLogs or resourceMetrics")
    origin, _, checksum = str(document.get(_ORIGIN)).partition("-")
    for key in filter(_SIGNALS.__contains__, document):
        signal, groups = _SIGNALS[key], document[key]
        # Unknown keys are ignored, so these would pass for empty requests.
        if isinstance(groups, list) and any(map(_is_outdated, groups)):
            raise ValueError("rename instrumentationLibrary… to scope…, as OTLP has since 2022")
        request = otlp_json.from_document({key: groups}, signal.request_type)
        data = request.SerializeToString()
        intact = checksum == xxhash.xxh32_hexdigest(data) and re.fullmatch("[0-9a-f]{32}", origin)
        yield Entry(line, Batch(signal, data, request), origin if intact else None)


def _is_outdated(group: object) -> bool:
    keys = group if isinstance(group, dict) else {}
    return any(key.startswith("instrumentation") for key in keys) and not any(
        key.startswith("scope") for key in keys
    )
