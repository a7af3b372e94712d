"""Which model each span of a batch belongs to.

Reading each span's attributes would double the cost of a batch; searching its bytes does not.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat

from tensortap_collector.analyze.origin import Origin
from tensortap_collector.analyze.values import by_key
from tensortap_collector.outline import Scope
from tensortap_proto import attributes as names

_MODEL = names.MODEL_NAME.encode() + b"\x12"  # an attribute's key, and the tag of its value
_PROFILE = names.PROFILE_KIND.encode() + b"\x12"


class SpanModels:
    def __init__(self, data: bytes) -> None:
        self._has_profile = _PROFILE in data
        self._first = first = _model_mark(data)
        self._has_one = (
            bool(first) and not self._has_profile and data.count(_MODEL) == data.count(first)
        )

    def of(self, scope: Scope, origin: Origin) -> str | Sequence[str | None]:
        """The model of all the scope's spans, or that of each. A captured profile's have None."""
        usual = origin.source.model
        if not (self._first or self._has_profile):
            return usual
        if self._has_one:
            # Not `in`, which first tries the needle as an integer and takes twice as long.
            places = list(map(bytes.rfind, scope.encoded, repeat(_MODEL)))
            first = next((index for index, place in enumerate(places) if place >= 0), None)
            if first is None:
                return usual
            if names.MODEL_NAME in (attributes := by_key(scope.span(first).attributes)):
                model = origin.source_of(attributes).model
                if model == usual or -1 not in places:
                    return model
                return [usual if place < 0 else model for place in places]
        return list(self._of_each(scope, origin))

    def _of_each(self, scope: Scope, origin: Origin) -> Iterator[str | None]:
        known = {b"": origin.source.model}
        for index, data in enumerate(scope.encoded):
            if self._has_profile and _PROFILE in data:
                yield None
                continue
            # A mark may be inside some text, so the first span with each is read properly.
            if (model := known.get(mark := _model_mark(data))) is None:
                attributes = by_key(scope.span(index).attributes)
                model = origin.source_of(attributes).model
                if names.MODEL_NAME in attributes:
                    known[mark] = model
            yield model


def _model_mark(data: bytes) -> bytes:
    """The first model attribute's key with its value, as encoded, or nothing."""
    at = data.find(_MODEL, 0, len(data) - 1)
    return data[at : at + len(_MODEL) + 1 + data[at + len(_MODEL)]] if at >= 0 else b""
