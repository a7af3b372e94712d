"""How figures and times read on a page. Each is a filter of the templates, under its own name."""

import math
import re
import time
from datetime import UTC, datetime

from markupsafe import Markup

UNKNOWN = "\N{EN DASH}"
_AGES = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
# Controls that would be invisible, and those that turn the text around them backwards.
_HIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def number(value: float | str | None) -> str:
    """Whole numbers in full, others to four digits. The API's "NaN" stays as it is."""
    if value is None or isinstance(value, str):
        return value or UNKNOWN
    if isinstance(value, int):
        return f"{value:,}"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{'-' * (value < 0)}Infinity"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounded to none or to all."""
    if 0 < share < 0.01:
        return "<1%"
    return f"{min(round(share * 100), 100 if share >= 1 else 99)}%"


def size(count: float | None) -> str:
    if count is None:
        return UNKNOWN
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):,.1f} {unit}"
    return f"{count:.0f} B"


def moment(when: str | int) -> datetime:
    """Of a time of the API, or of Unix microseconds."""
    if isinstance(when, str):
        return datetime.fromisoformat(when)
    return datetime.fromtimestamp(when / 1e6, UTC)


def stamp(when: str | int) -> str:
    return f"{moment(when):%Y-%m-%d %H:%M:%S} UTC"


def clock(when: str | int) -> str:
    return f"{moment(when):%H:%M:%S.%f}"[:-3]


def ago(when: str | int | None) -> str:
    if not when:
        return UNKNOWN
    then = moment(when)
    age = time.time() - then.timestamp()
    text = next(
        (f"{age // step:.0f} {unit} ago" for unit, step in _AGES if age >= step), "just now"
    )
    # Nothing here is a user's text, and Markup.format would take a fifth of a list's rendering.
    exact = then.isoformat(timespec="seconds")
    return Markup(f'<time datetime="{exact}" title="{stamp(when)}">{text}</time>')


def visible(value: object) -> object:
    """Applied to all that a template prints."""
    if value is None:
        return UNKNOWN
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], value)
    return value


FILTERS = {each.__name__: each for each in (number, counted, percent, size, stamp, clock, ago)}
