"""Writes each step into the ring of last steps, as it begins and as it ends.

Only the first step takes a lock. Threads share a queue of free slots, and the next ids' place.
"""

import math
import re
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from tensortap._base import memory, redaction
from tensortap._base.guard import count
from tensortap._core.step import ModelKey, Step
from tensortap._delivery.spool import step_ring as layout
from tensortap._delivery.spool.step_ring import (
    BEGINNING,
    BEGINNING_AT,
    END,
    END_AT,
    IDS,
    IDS_AT,
    LOAD,
    LOAD_AT,
    SEPARATOR,
    SHAPE,
    SHAPE_AT,
    UNKNOWN,
)
from tensortap_proto.request_ids import shortened
from tensortap_proto.wire import utf8

# Reading memory takes system calls, so after a burst of steps it is done once in this long.
_READING_GAP_NS, _READING_BURST = 200_000_000, 32
_KNOWN_IDS = 4096
_LONGEST_IDS = IDS // 2
# The usual ids, which no rule for credentials changes, and which those would take long to read.
_RANDOM_ID = re.compile(r"(?:cmpl-|chatcmpl-)?[0-9a-f][-0-9a-f]{0,63}")
_MAX_MODELS = 256
_LARGEST = 2**63 - 1


@dataclass(slots=True)
class _Model:
    name: bytes
    steps: int = 0  # that succeeded
    largest: int = 0  # of those


class StepLog:
    """One agent's last steps. Only `snapshot` is for other threads than the models'."""

    def __init__(self) -> None:
        self.share: Callable[[], memoryview | None] = lambda: None  # memory that outlives us
        self._ring = memoryview(b"")  # until the first step, which many processes never have
        self._starting = threading.RLock()
        self._free = deque(range(layout.SLOTS_AT, layout.MARKS_AT, layout.SLOT))
        self._open: dict[Hashable, int] = {}  # each one's slot
        self._models: dict[ModelKey | None, _Model] = {}
        self._safe: dict[str, str] = {}  # ids, as they may be written
        self._ids: tuple[tuple[str, ...], int, int] = ((), 0, 0)  # the latest, and where they are
        self._head = self._largest = self._reading_due_ns = self._readings = 0
        self._marks: list[bytes] = []
        self._readings_per_mark = 1

    def begin(self, step: Step) -> None:
        ring = self._ring or self._start()
        # A thread has one plain call of a model at a time, so its next follows an interrupted one.
        key = (step.model, step.thread) if step.owner else step.id
        if key in self._open:
            self._give_up(key)
        try:
            at = self._free.popleft()
        except IndexError:
            count("last_steps.no_room")
            return
        self._open[key] = at
        ring[at] = 0
        ids, start, length = self._ids
        if step.request_ids is not ids and step.request_ids != ids:
            ids, start, length = self._ids = self._write_ids(step.request_ids)
        model = self._models.get(step.model) or self._add_model(step.model)
        BEGINNING.pack_into(
            ring,
            at + BEGINNING_AT,
            step.id,
            step.start_ns,
            start,
            length,
            len(ids),
            model.steps,
            model.largest,
            model.name,
        )
        self._write_load(step, at)
        ring[at + SHAPE_AT] = 0
        ring[at] = layout.OPEN

    def update(self, step: Step) -> None:
        """An open step's load or shape has become known."""
        if at := self._open.get((step.model, step.thread) if step.owner else step.id):
            self._write_load(step, at)
            if shape := step.shape[: layout.DIMENSIONS]:
                unused = (0,) * (layout.DIMENSIONS - len(shape))
                SHAPE.pack_into(self._ring, at + SHAPE_AT, len(shape), *shape, *unused)

    def end(self, step: Step, find_device: Callable[[], str | None]) -> None:
        if not (at := self._open.pop((step.model, step.thread) if step.owner else step.id, 0)):
            return
        self._write_load(step, at)
        END.pack_into(self._ring, at + END_AT, step.end_ns, 0, 0)
        self._ring[at] = layout.FAILED if step.failed else layout.ENDED
        if not step.failed and (model := self._models.get(step.model)):
            model.steps += 1
            size = step.load if step.load is not None else step.shape and math.prod(step.shape)
            if size and model.largest < size < _LARGEST:
                model.largest, self._largest = size, max(size, self._largest)
        if step.end_ns >= self._reading_due_ns and not step.captured:
            self._read_memory(step, at, find_device())
        self._free.append(at)

    def snapshot(self) -> bytes:
        """Empty before the first step."""
        return self._ring.tobytes()

    def _start(self) -> memoryview:
        with self._starting:
            if not self._ring:
                ring = self.share() or memoryview(bytearray(layout.SIZE))
                ring[: len(layout.MAGIC)] = layout.MAGIC
                self._ring = ring
        return self._ring

    def _give_up(self, key: Hashable) -> None:
        if at := self._open.pop(key, 0):
            self._ring[at] = layout.UNSEEN
            self._free.append(at)

    def _add_model(self, key: ModelKey | None) -> _Model:
        if len(self._models) >= _MAX_MODELS:
            self._models = {}
        return self._models.setdefault(key, _Model(utf8(redaction.redact(key[0] if key else ""))))

    def _write_load(self, step: Step, at: int) -> None:
        load, queued, kv_cache = step.load, step.queued, step.kv_cache_usage
        try:
            LOAD.pack_into(
                self._ring,
                at + LOAD_AT,
                step.phase.encode() if step.phase else b"",
                UNKNOWN if load is None else load,
                step.sequences,
                step.context,
                UNKNOWN if queued is None else queued,
                UNKNOWN if kv_cache is None else kv_cache,
            )
        except (struct.error, OverflowError):  # The program has given an absurd load.
            LOAD.pack_into(self._ring, at + LOAD_AT, b"", UNKNOWN, 0, 0, UNKNOWN, UNKNOWN)

    def _write_ids(self, ids: tuple[str, ...]) -> tuple[tuple[str, ...], int, int]:
        if not ids:
            return ids, 0, 0
        written = utf8(SEPARATOR.join(self._made_safe(ids)))
        if len(written) > _LONGEST_IDS:
            written = written[:_LONGEST_IDS].rpartition(SEPARATOR.encode())[0]
        length, start = len(written), self._head
        if start % IDS + length > IDS:
            start += IDS - start % IDS
        self._head = start + length  # No call has come between, so no other thread has.
        layout.HEAD.pack_into(self._ring, layout.HEAD_AT, self._head)
        at = IDS_AT + start % IDS
        self._ring[at : at + length] = written
        return ids, start, length

    def _made_safe(self, ids: tuple[str, ...]) -> Sequence[str]:
        """Redacted before they reach the disk, and each only once."""
        if len(self._safe) > _KNOWN_IDS + len(ids):
            self._safe = {}
        safe = self._safe
        for one in reversed(ids):  # New requests are usually the last.
            if one in safe:
                break
            safe[one] = _safe_id(one)
        try:
            return itemgetter(*ids)(safe) if len(ids) > 1 else (safe[ids[0]],)
        except KeyError:
            safe.update({one: _safe_id(one) for one in set(ids).difference(safe)})
            return itemgetter(*ids)(safe)  # type: ignore[no-any-return]

    def _read_memory(self, step: Step, at: int, device: str | None) -> None:
        """Between steps, where a leak shows and a step's own tensors mostly do not."""
        earliest = step.end_ns - _READING_BURST * _READING_GAP_NS
        self._reading_due_ns = max(self._reading_due_ns, earliest) + _READING_GAP_NS
        host, gpu = memory.own()[0], _allocated_on(device)
        END.pack_into(self._ring, at + END_AT, step.end_ns, host, gpu)
        if step.failed:
            return
        self._readings += 1
        if self._readings % self._readings_per_mark:
            return
        marks = [*self._marks, layout.MARK.pack(step.end_ns, host, gpu, self._largest)]
        if len(marks) >= layout.MARKS:  # So they span the worker's life, however long.
            marks, self._readings_per_mark = marks[1::2], 2 * self._readings_per_mark
        self._marks = marks
        padded = b"".join(marks).ljust(IDS_AT - layout.MARKS_AT, b"\0")
        self._ring[layout.MARKS_AT : IDS_AT] = padded


def _safe_id(request_id: str) -> str:
    if not redaction.patterns and _RANDOM_ID.fullmatch(request_id):
        return request_id
    return shortened(redaction.redact(request_id)).replace(SEPARATOR, "\N{REPLACEMENT CHARACTER}")


def _allocated_on(device: str | None) -> int:
    """A count that torch's allocator keeps on the host, so there is no wait for the GPU."""
    if not (device and device.startswith("cuda") and (torch := sys.modules.get("torch"))):
        return 0
    try:
        figures = torch.cuda.memory_stats_as_nested_dict(device)
        return int(figures["allocated_bytes"]["all"]["current"])
    except (KeyError, RuntimeError):  # An allocator of the program's own keeps none.
        return 0
