"""`tensortap import`: stores a file of OTLP/JSON or a profile, and no record twice.

That holds while the collector has the batch. It is stored again once it has been trimmed, if its
line was edited or given another `--service`, or if it also comes by `export --to` or cut down by
`export --service`. Imported records keep their own times, and retention counts from the import.
"""

import contextlib
import dataclasses
import gzip
import hashlib
import itertools
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from io import BufferedReader
from pathlib import Path

from tensortap._base.records import Attributes, AttributeValue, FullSpan, SpanRecord
from tensortap._delivery.encode import Envelope, Limits, SpanEncoder
from tensortap.profiler.chrome_trace import Profile, ProfileError, parse_profile, read_content
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.files import otlp_file
from tensortap_collector.cli.files.otlp_file import Entry, Problem, Source
from tensortap_collector.cli.files.tally import Show, Tally, progress
from tensortap_collector.export.client import halve
from tensortap_collector.formats import printable
from tensortap_collector.otlp.batch import SERVICES, Batch, Signal, items_in
from tensortap_collector.store.ingest import digest_of
from tensortap_proto import attributes as names
from tensortap_proto import wire

_DATED_NAME = re.compile(r"_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d)(?:_(\d{3}))?\.json")
_TOP = 1  # The other spans' ids count on from it.


@dataclass(frozen=True, slots=True)
class ProfileTrace:
    """A PyTorch or ONNX Runtime profile, as the spans of one trace."""

    id: str
    resource: Attributes
    spans: Sequence[FullSpan]
    dropped: int


def parse_trace(content: bytes, path: Path, *, service: str | None, max_spans: int) -> ProfileTrace:
    """Raises ProfileError or OSError."""
    profile = parse_profile(content, max_spans=max_spans)
    if not profile.spans:
        raise ProfileError("not a PyTorch or ONNX Runtime profile, or one in which nothing ran")
    trace_id = _identify(profile)
    shift = 0 if profile.dated else _guess_start_ns(path, profile)
    attributes: Attributes = {
        names.CATEGORY: "session",
        names.PROFILE_RUNTIME: profile.runtime,
        names.PROFILE_DROPPED: profile.dropped,
    }
    top = SpanRecord(path.name, profile.start_ns + shift, profile.end_ns + shift, None, attributes)
    spans = [FullSpan(top, trace_id, _TOP.to_bytes(8), b"")]
    for span in profile.tree(itertools.count(_TOP + 1).__next__, shift_ns=shift):
        parent_id = (span.parent_id or _TOP).to_bytes(8)
        spans.append(FullSpan(span.record, trace_id, span.span_id.to_bytes(8), parent_id))
    resource: dict[str, AttributeValue] = {names.SERVICE_NAME: service or profile.runtime}
    if profile.rank is not None:
        resource[names.RANK] = profile.rank
    return ProfileTrace(trace_id.hex(), resource, spans, profile.dropped)


def _identify(profile: Profile) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for span in profile.spans:
        thread = span.attributes.get(names.THREAD_ID)
        digest.update(ascii((span.name, span.start_ns, span.end_ns, thread)).encode())
    return digest.digest()


def _guess_start_ns(path: Path, profile: Profile) -> int:
    """ONNX Runtime puts the local time of the start in the name, and writes the file at the end."""
    if match := _DATED_NAME.search(path.name):
        with contextlib.suppress(ValueError):
            start = datetime.strptime(match[1], "%Y-%m-%d_%H-%M-%S")
            if 1971 < start.year < 2200:
                return int(start.timestamp()) * 10**9 + int(match[2] or 0) * 10**6
    written = path.stat().st_mtime_ns if path.is_file() else time.time_ns()
    return max(written - profile.end_ns, 0)


_PROFILE_BATCH = 500  # spans, so that a batch of the largest ones stays under 3 MiB
_LIMITS = Limits(count=128, length=512)
_LARGEST_REQUEST = 4 << 20
_MOST_NOTES = 10


@dataclass(slots=True)
class Imported:
    """The counts of one file's import."""

    path: Path
    read: Tally = field(default_factory=Tally)
    sent: int = 0  # records that the collector lacked, and took
    rejected: int = 0
    problems: int = 0
    trace_id: str | None = None  # of a profile
    dropped: int = 0  # of a profile's spans

    def note_problem(self, message: str) -> None:
        self.problems += 1
        if self.problems <= _MOST_NOTES:
            _note(self.path, message)

    def document(self) -> Document:
        outcome = {key: getattr(self, key) for key in ("sent", "rejected", "dropped", "problems")}
        counts = dataclasses.asdict(self.read)
        return {"file": str(self.path), "trace_id": self.trace_id, **counts, **outcome}

    def __str__(self) -> str:
        outcome = str(self.read)
        if known := self.read.total - self.sent - self.rejected:
            outcome += ", already stored" if known == self.read.total else f", {known:,} known"
        if self.rejected:
            outcome += f", {self.rejected:,} rejected"
        return "  ".join(filter(None, (self.trace_id, outcome, str(self.path))))


def import_file(api: Api, path: Path, *, service: str | None, max_spans: int) -> Imported | None:
    """None if the file could not be read at all. Each problem gets a line on stderr."""
    result = Imported(path)
    try:
        with _open(path) as file, progress(path.name) as show:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            if otlp_file.is_otlp(source):
                _import_otlp(api, source, file, service, result, show)
            else:
                trace = parse_trace(
                    read_content(source), path, service=service, max_spans=max_spans
                )
                _import_profile(api, trace, result, show)
    except (ProfileError, OSError, EOFError, zlib.error) as error:
        _note(path, _explain(error))
        return None
    if result.problems > _MOST_NOTES:
        _note(path, f"and {result.problems - _MOST_NOTES:,} more problems")
    if result.dropped:
        _note(path, f"left out the {result.dropped:,} shortest spans; see --max-spans")
    return result


@contextlib.contextmanager
def _open(path: Path) -> Iterator[BufferedReader]:
    is_piped = str(path) == "-"
    with open(0 if is_piped else path, "rb", 1 << 16, closefd=not is_piped) as file:
        assert isinstance(file, BufferedReader)
        yield file


def _explain(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "cut short: the gzip data breaks off"
    if isinstance(error, gzip.BadGzipFile | zlib.error):
        return f"damaged gzip data: {error}"
    reason = getattr(error, "strerror", None) or str(error)
    if reason.startswith("not a") or "Extra data" in reason:
        return f"{reason}. Nor does it begin like OTLP/JSON."
    return (
        f"{reason}, and an export of no records is empty" if reason.startswith("empty") else reason
    )


def _note(path: Path, message: str) -> None:
    print(printable(f"tensortap: {path}: {message}"), file=sys.stderr)


def _import_profile(api: Api, trace: ProfileTrace, result: Imported, show: Show) -> None:
    result.trace_id, result.dropped, result.read.spans = trace.id, trace.dropped, len(trace.spans)
    api.get("status")  # Its messages explain a wrong URL.
    # Batches are known again only by their bytes, which another version or file name changes.
    stored = api.span_ids(trace.id)
    missing = [span for span in trace.spans if span.span_id.hex() not in stored]
    encoder = SpanEncoder(_LIMITS, _LIMITS, lambda: None)
    for start in range(0, len(missing), _PROFILE_BATCH):
        spans = missing[start : start + _PROFILE_BATCH]
        encoded = encoder.encode(spans)
        request = Envelope(trace.resource).wrap(encoded, sum(map(len, encoded)))
        _send(api, Signal.TRACES, request, len(spans), result)
        show(f"{result.sent:,} spans", start + len(spans), len(missing))


def _import_otlp(
    api: Api,
    source: Source,
    file: BufferedReader,
    service: str | None,
    result: Imported,
    show: Show,
) -> None:
    size = os.fstat(file.fileno()).st_size if file.seekable() else None
    for entry in otlp_file.read_entries(source):
        if isinstance(entry, Problem):
            result.note_problem(f"line {entry.line:,}: {entry.reason}")
            continue
        entry = _renamed(entry, service) if service else entry
        signal, items = entry.batch.signal, items_in(entry.batch.signal, entry.batch.request)
        result.read.add(signal, items)
        if items and not (entry.origin and _holds(api, entry.origin)):
            for piece, count in _pieces(entry.batch, items):
                if not _holds(api, digest_of(piece).hex()):
                    _send(api, signal, piece.data, count, result, f"line {entry.line:,}: ")
        show(str(result.read), file.tell() if size else 0, size)


def _renamed(entry: Entry, service: str) -> Entry:
    signal, request = entry.batch.signal, entry.batch.request
    for group in getattr(request, SERVICES[signal].nesting[0]):
        pairs = group.resource.attributes
        named = [pair for pair in pairs if pair.key == names.SERVICE_NAME]
        for pair in named or [pairs.add(key=names.SERVICE_NAME)]:
            pair.value.string_value = service.encode(errors="replace").decode()
    data = request.SerializeToString()
    return (
        entry if data == entry.batch.data else Entry(entry.line, Batch(signal, data, request), None)
    )


def _pieces(batch: Batch, items: int) -> Iterator[tuple[Batch, int]]:
    """Always cut in the same places, so that a second import makes repeats."""
    is_large = len(batch.data) > _LARGEST_REQUEST
    if is_large and (halves := halve(batch.signal, wire.Batch(batch.data, items))):
        for half in halves:
            yield from _pieces(Batch(batch.signal, half.payload), half.records)
    else:
        yield batch, items


def _holds(api: Api, batch_id: str) -> bool:
    return bool(api.get("batches", batch_id)["held"])


def _send(
    api: Api, signal: Signal, data: bytes, items: int, result: Imported, where: str = ""
) -> None:
    partial = SERVICES[signal].response_type.FromString(api.send(signal, data)).partial_success
    rejected = getattr(partial, SERVICES[signal].rejected_field)
    result.sent += items - rejected
    result.rejected += rejected
    if rejected:
        result.note_problem(f"{where}the collector {partial.error_message}")
