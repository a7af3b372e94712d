"""An event's category, name and attributes. They usually repeat, so they are encoded once."""

from functools import lru_cache
from typing import Any

from tensortap._values import PLAIN_TYPES
from tensortap_proto import attributes as names

_LONGEST_CACHED_TEXT = 256


class Shape:
    """Shared between events and threads, so only the encoder may change it, and only `heads`."""

    __slots__ = ("_under", "attributes", "category", "heads", "name", "request_id")

    def __init__(self, category: str, name: str, attributes: dict[str, Any]) -> None:
        self.category = category
        self.name = name
        self.attributes = attributes
        self.request_id: str | None = attributes.get(names.REQUEST_ID)
        # Who encoded it, and all that precedes the ids of a root span and of a child span.
        self.heads: tuple[object, bytes, bytes] = (None, b"", b"")
        self._under: tuple[object, Shape | None] = (None, None)  # the latest `under_model`

    def with_attributes(self, attributes: dict[str, Any]) -> "Shape":
        return Shape(self.category, self.name, {**self.attributes, **attributes})

    def under_model(self, model: tuple[str, str | None]) -> "Shape":
        """Add a model's name and version, unless the event names a model itself."""
        known, shape = self._under
        if shape is None or known != model:
            if names.MODEL_NAME in self.attributes:
                return self
            added = {names.MODEL_NAME: model[0]}
            if model[1] is not None:
                added[names.MODEL_VERSION] = model[1]
            shape = self.with_attributes(added)
            self._under = (model, shape)
        return shape


@lru_cache(maxsize=2048, typed=True)  # Typed, because 1, 1.0 and True are equal.
def shared_shape(category: str, name: str, /, **attributes: Any) -> Shape:
    """Raises for values that need cleaning or that the cache must not keep, such as prompts."""
    if type(category) is not str or type(name) is not str:
        raise TypeError
    for value in (name, *attributes.values()):
        kind = type(value)
        if kind not in PLAIN_TYPES or (kind is str and len(value) > _LONGEST_CACHED_TEXT):
            raise TypeError
    return Shape(category, name, attributes)
