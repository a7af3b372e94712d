"""Reads query parameters, and says what is wrong with a bad one."""

import base64
import re
import time
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime

from starlette.requests import Request

from tensortap_collector.analyze.logs import MAX_SEVERITY, SEVERITIES

_DEFAULT_LIMIT = 100
_MAX_LIMIT = 1000
_MAX_TEXT = 1000
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class BadParameter(ValueError):
    pass


class Parameters:
    """An empty value is the same as none."""

    def __init__(self, request: Request, *known: str) -> None:
        self._values = request.query_params
        # A misspelt filter would otherwise pass for one that matches everything.
        if unknown := sorted(set(self._values) - set(known)):
            raise BadParameter(
                f"unknown parameter {unknown[0]!r}; this route takes {', '.join(known) or 'none'}"
            )
        # Only the last value would count.
        if repeated := [name for name in self._values if len(self._values.getlist(name)) > 1]:
            raise BadParameter(f"{repeated[0]} must be given only once")

    def text(self, name: str) -> str | None:
        value = self._values.get(name)
        if value and len(value) > _MAX_TEXT:
            raise BadParameter(f"{name} must be at most {_MAX_TEXT} characters long")
        return value or None

    def choices(self, name: str, allowed: Sequence[str]) -> frozenset[str]:
        """Of a list with commas between its values."""
        chosen = frozenset((self.text(name) or "").lower().replace(",", " ").split())
        if not chosen <= set(allowed):
            raise BadParameter(f"{name} must be one or more of {', '.join(allowed)}")
        return chosen

    def limit(self) -> int:
        value = self.text("limit") or str(_DEFAULT_LIMIT)
        if not (value.isdecimal() and 1 <= int(value) <= _MAX_LIMIT):
            raise BadParameter(f"limit must be a whole number from 1 to {_MAX_LIMIT}")
        return int(value)

    def cursor(self) -> bytes | None:
        if not (value := self._values.get("cursor")):
            return None
        try:
            position = base64.urlsafe_b64decode(value + "==")[:-4]
        except ValueError:
            position = None
        if cursor_for(position) != value:
            raise BadParameter("cursor must be the next_cursor of an earlier answer")
        return position

    def severity(self) -> int:
        if not (value := self.text("severity")):
            return 0
        number = int(value) if value.isdecimal() else SEVERITIES.get(value.lower(), 0)
        if not 1 <= number <= MAX_SEVERITY:
            raise BadParameter(
                "severity must be verbose, debug, info, warning, error, fatal,"
                f" or a number from 1 to {MAX_SEVERITY}"
            )
        return number

    def since(self, name: str = "since") -> int:
        """In Unix microseconds."""
        if not (value := self.text(name)):
            return 0
        if age := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd])", value):
            seconds = time.time() - float(age[1]) * _SECONDS[age[2]]
        else:
            try:
                # In a URL, an offset's + reads as a space unless it was escaped.
                moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? ", r"\1+", value))
            except ValueError:
                raise BadParameter(
                    f"{name} must be an age such as 15m, or a time such as 2026-03-01T10:00:00Z"
                ) from None
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return max(0, round(seconds * 1e6))

    def trace(self) -> bytes | None:
        value = self.text("trace")
        return trace_id(value) if value else None


def trace_id(value: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{32}", value):
        raise BadParameter("a trace id must be 32 hex digits")
    return bytes.fromhex(value)


def cursor_for(position: bytes | None) -> str | None:
    """With a checksum, so that a cursor which was cut short is refused instead of misread."""
    if position is None:
        return None
    checked = position + zlib.crc32(position).to_bytes(4)
    return base64.urlsafe_b64encode(checked).decode().rstrip("=")
