"""Replaces a run method on one session, and puts it back."""

from collections.abc import Callable
from typing import Any

# Each method's required parameters.
PARAMETERS = {
    "run": ("output_names", "input_feed"),
    "run_with_ort_values": ("output_names", "input_dict_ort_values"),
    "run_with_iobinding": ("iobinding",),
    "run_async": ("output_names", "input_feed", "callback", "user_data"),
}


class Method:
    """Holds its session as a bound method does, so it stays good wherever it is kept."""

    def __init__(self, session: Any, name: str, call: Callable[..., Any]) -> None:
        """`call` gets this, and a call's arguments, with the required ones by position."""
        self.session, self.name = session, name
        self.original = self.__wrapped__ = getattr(session, name)
        self._call: Callable[..., Any] | None = call
        self._was_own = name in vars(session)
        setattr(session, name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        by_keyword = PARAMETERS[self.name][len(arguments) :]
        if (call := self._call) is None or not keywords.keys() >= set(by_keyword):
            return self.original(*arguments, **keywords)
        arguments += tuple(keywords.pop(name) for name in by_keyword)
        return call(self, arguments, keywords)

    def remove(self) -> None:
        """Whatever has wrapped this since stays in place, and calls pass through."""
        self._call = None
        if vars(self.session).get(self.name) is not self:
            return
        if self._was_own:
            setattr(self.session, self.name, self.original)
        else:
            delattr(self.session, self.name)
