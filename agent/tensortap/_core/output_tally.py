"""Counts one model's answers for heartbeats: the recent ones, and those before them."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tensortap._base.redaction import redact
from tensortap._core.answers import Answer
from tensortap_proto.fleet_pb2 import AnswerCounts, Outputs
from tensortap_proto.request_ids import shortened
from tensortap_proto.request_records import Quality, Shape
from tensortap_proto.wire import utf8

# The recent answers are a minute's, so that one client's burst does not fill them. But they are
# at most a quarter of all, so that a young worker has a past.
_RECENT_SECONDS, _FEWEST_RECENT, _MOST_RECENT = 60, 64, 4096
_MOST_EARLIER = 16384  # Beyond it, they count half.
_EXAMPLES = 5
_NEARLY_GREEDY = 0.5
_DEGENERATE = (Shape.LOOPED, Shape.COLLAPSED, Shape.GARBLED)
_GREEDY, _SAMPLED = AnswerCounts.GREEDY, AnswerCounts.SAMPLED  # A message's names are slow to read.
_CUT_SHORT = ("length", "abort", "error")

_Kind = tuple[AnswerCounts.Decoding, int]  # and a shape


class _Judged(NamedTuple):
    kind: _Kind
    request_id: str
    time: float


class OutputTally:
    """One model's totals, and how many of its recent and earlier answers had each shape."""

    def __init__(self) -> None:
        self._totals = Outputs()
        self._recent: OrderedDict[Hashable, _Judged] = OrderedDict()
        self._earlier: Counter[_Kind] = Counter()

    def add_numbers(self, quality: Quality) -> None:
        totals = self._totals
        totals.entropy_sum += quality.entropy_millis / 1000
        totals.entropy_samples += quality.entropy_samples
        totals.drafted_tokens += quality.drafted_tokens
        totals.accepted_tokens += quality.accepted_tokens

    def add_answer(
        self, request_id: str, answer: Answer, quality: Quality, reason: str, now: float
    ) -> None:
        self._totals.answers += 1
        if reason == "length":
            self._totals.cut_off += 1
        # A short answer that ended by itself is sound. Or else, among many of those, a few that
        # run away would be all that is judged.
        if quality.is_excused or (quality.shape == Shape.SHORT and reason in _CUT_SHORT):
            return
        key, recent = _question(request_id, answer, quality), self._recent
        recent[key] = _Judged((_decoding(answer), quality.shape), shortened(request_id), now)
        recent.move_to_end(key)
        earlier = self._earlier.total()
        most = min(max(earlier // 3, _FEWEST_RECENT), _MOST_RECENT)
        while len(recent) > _FEWEST_RECENT and (
            len(recent) > most or now - next(iter(recent.values())).time > _RECENT_SECONDS
        ):
            self._earlier[recent.popitem(last=False)[1].kind] += 1
            earlier += 1
        if earlier > _MOST_EARLIER:
            self._earlier = Counter({kind: count // 2 for kind, count in self._earlier.items()})

    def describe(self, outputs: Outputs) -> None:
        recent = self._recent.values()
        outputs.MergeFrom(self._totals)
        outputs.recent.extend(_counts(Counter(one.kind for one in recent)))
        outputs.earlier.extend(_counts(self._earlier))
        degenerate = [one for one in recent if one.kind[1] in _DEGENERATE]
        degenerate.sort(key=lambda one: one.kind[1] != Shape.LOOPED)  # The worse ones last.
        examples = (one.request_id for one in degenerate[-_EXAMPLES:])
        outputs.examples.extend(utf8(redact(one)).decode() for one in examples)


def _question(request_id: str, answer: Answer, quality: Quality) -> Hashable:
    """Equal for a client's retries, of which only the last counts among the recent answers."""
    if prompt := answer.prompt:
        return hash(prompt) if isinstance(prompt, str) else _hash(prompt)
    if quality.shape == Shape.LOOPED:  # A collapsed model writes the same for any prompt.
        return _hash(answer.token_ids)
    return hash(request_id)


def _hash(tokens: Sequence[int]) -> int:
    return hash(tokens.tobytes() if isinstance(tokens, array) else tuple(tokens))


def _decoding(answer: Answer) -> AnswerCounts.Decoding:
    if answer.temperature is None:
        return AnswerCounts.UNKNOWN
    return _GREEDY if answer.temperature <= _NEARLY_GREEDY else _SAMPLED


def _counts(kinds: Counter[_Kind]) -> list[AnswerCounts]:
    return [
        AnswerCounts(
            decoding=decoding,
            judged=sum(kinds[decoding, shape] for shape in Shape),
            looped=kinds[decoding, Shape.LOOPED],
            collapsed=kinds[decoding, Shape.COLLAPSED],
            garbled=kinds[decoding, Shape.GARBLED],
        )
        for decoding in sorted({decoding for decoding, _ in kinds})
    ]
