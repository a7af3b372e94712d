"""Turns TensorRT's error texts into a `Status`, and counts an error that comes two ways once."""

import re
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from tensortap.errors import status as reporting
from tensortap.errors.status import Code, ErrorRecorder, RuntimeCode, Status
from tensortap_proto import attributes as names

CATEGORY = "tensorrt"

_CODE = re.compile(r"Error Code (\d{1,2}):")
_PLACE = re.compile(r"\bIn (\S{1,200}) at (\S{1,400}):(\d{1,9})")
_SAME_ERROR_SECONDS = 1.0


class _Arrival(NamedTuple):
    route: str
    text: str
    time: float


class _Thread(threading.local):
    """TensorRT calls back on the thread that failed."""

    def __init__(self) -> None:
        self.unpaired: deque[_Arrival] = deque(maxlen=16)
        self.held: list[Status] | None = None  # the logger's errors, while a model is parsed


thread = _Thread()


def status_of(description: str, code: Code | None = None) -> Status:
    if code is None:
        number = int(found[1]) if (found := _CODE.search(description)) else 0
        known = 0 < number < len(RuntimeCode)
        code = RuntimeCode(number) if known else RuntimeCode.UNSPECIFIED_ERROR
    if place := _PLACE.search(description):
        return Status(code, description, function=place[1], file=place[2], line=int(place[3]))
    return Status(code, description)


def is_repeat(route: str, text: str) -> bool:
    """Whether the other route has just brought this error. Either may shorten or prefix it."""
    now = time.monotonic()
    for earlier in reversed(thread.unpaired):
        recent = earlier.route != route and now - earlier.time < _SAME_ERROR_SECONDS
        if recent and text and (text in earlier.text or earlier.text in text):
            thread.unpaired.remove(earlier)
            return True
    if text:
        thread.unpaired.append(_Arrival(route, text, now))
    return False


def report(status: Status, own: Iterable[ErrorRecorder] = (), *, echo: bool = False) -> None:
    """The open recorders have an echo's error already, so only `own` ones get it."""
    opened = reporting.recorders.get()
    chain = [one for one in own if one not in opened] if echo else [*own, *opened]
    attributes: dict[str, object] = {names.CATEGORY: CATEGORY}
    if echo:
        attributes[names.ERROR_ECHO] = True
    reporting.report(status, chain, None, attributes)
