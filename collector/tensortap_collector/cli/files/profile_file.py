"""A profile's file as one trace, whose ids depend only on the spans in it."""

import contextlib
import hashlib
import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tensortap.profiler.chrome_trace import Profile, ProfileError, parse_profile
from tensortap.profiler.span import Attributes, AttributeValue, FullSpan, SpanRecord
from tensortap_proto import attributes as names

_DATED_NAME = re.compile(r"_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d)(?:_(\d{3}))?\.json")
_TOP = 1  # The other spans' ids count on from it.


@dataclass(frozen=True, slots=True)
class ProfileTrace:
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
