"""What each category of records does: its threshold, its sinks and what they show."""

import dataclasses
import functools
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tensortap._base import env
from tensortap._base.env import Setting
from tensortap._base.forks import reset_in_child
from tensortap._base.records import Severity

COLLECTOR, CONSOLE, LOGGING = "collector", "console", "logging"
DEFAULT = "*"

_LEVELS = {severity.name.lower(): severity for severity in Severity}
_ALIASES = {"debug": "verbose", "warn": "warning", "critical": "fatal"}


@dataclass(frozen=True, slots=True)
class Options:
    """What one rule sets. None leaves an option to a wider rule."""

    level: Severity | None = None
    sinks: frozenset[str] | None = None
    timestamp: bool | None = None
    location: bool | None = None

    def over(self, wider: "Options") -> "Options":
        given = {name: getattr(self, name) for name in self.__slots__}
        return dataclasses.replace(wider, **{k: v for k, v in given.items() if v is not None})


class Category:
    """The options in force for one name. Its loggers share it, and it changes in place."""

    __slots__ = (
        "__weakref__",
        "error",
        "info",
        "level",
        "location",
        "name",
        "sinks",
        "timestamp",
        "verbose",
        "warning",
    )

    def __init__(self, name: str | None, options: Options) -> None:
        self.name = name
        self.apply(options)

    def apply(self, options: Options) -> None:
        self.level = options.level or Severity.WARNING
        self.sinks = frozenset({COLLECTOR}) if options.sinks is None else options.sinks
        self.timestamp = options.timestamp is not False
        self.location = bool(options.location)
        # A disabled call reads one of these, and nothing else.
        self.verbose = self.takes(Severity.VERBOSE)
        self.info = self.takes(Severity.INFO)
        self.warning = self.takes(Severity.WARNING)
        self.error = self.takes(Severity.ERROR)

    def takes(self, severity: Severity) -> bool:
        return severity >= self.level and bool(self.sinks)


_lock = threading.RLock()  # Reentrant, since a signal handler may log while it is held.
_at_init: dict[str, Options] = {}  # from the environment and `init`, until `shutdown`
_configured: dict[str, Options] = {}
_live: dict[str, Options] = {}  # from the collector, over all the others
_in_use: weakref.WeakValueDictionary[str | None, Category] = weakref.WeakValueDictionary()


def configure(
    pattern: str | None = None,
    /,
    *,
    level: str | None = None,
    sinks: str | Iterable[str] | None = None,
    timestamp: bool | None = None,
    location: bool | None = None,
) -> None:
    """Set options of a category, of those that match a pattern such as `kv.*`, or the default.

    Options that are left out stay as they were, or follow the default. `*` forgets the rules of
    all categories, and then sets the default.

    `level` is the lowest severity recorded. `sinks` are any of "collector", "console" and
    "logging", or "none". `timestamp` shows the time on the console, and `location` adds the source
    line to records below warning. Raises ValueError if an option is invalid.
    """
    if pattern is not None and not (isinstance(pattern, str) and pattern):
        raise ValueError(f"pattern must be a category or a wildcard such as kv.*, not {pattern!r}")
    options = Options(
        level=None if level is None else read_level(Setting("level", str(level))),
        sinks=None if sinks is None else read_sinks("sinks", sinks),
        timestamp=timestamp,
        location=location,
    )
    with _lock:
        if pattern == DEFAULT:
            for rules in (_at_init, _configured):
                for narrower in rules.keys() - {DEFAULT}:
                    del rules[narrower]
        key = pattern or DEFAULT
        _configured[key] = options.over(_configured.get(key, Options()))
        _refresh()


@functools.lru_cache(maxsize=1024)
def category(name: str | None) -> Category:
    with _lock:
        found = _in_use.get(name)
        if found is None:
            found = _in_use[name] = Category(name, _options_of(name))
        return found


def set_initial(rules: Mapping[str, Options], *, overriding: Iterable[str] = ()) -> None:
    """Replace the rules that lie under `configure`'s, and forget its levels for `overriding`."""
    with _lock:
        _at_init.clear()
        _at_init.update(rules)
        for pattern in _configured.keys() & overriding:
            _configured[pattern] = dataclasses.replace(_configured[pattern], level=None)
        _refresh()


def set_live(levels: Mapping[str, Severity]) -> None:
    """Replace the levels that beat all of the worker's own rules, however narrow."""
    with _lock:
        _live.clear()
        _live.update({pattern: Options(level=level) for pattern, level in levels.items()})
        _refresh()


def configured_levels() -> dict[str, Severity]:
    """Return the levels that `configure` has set, by pattern."""
    with _lock:
        return {pattern: rule.level for pattern, rule in _configured.items() if rule.level}


def reset() -> None:
    """Forget every rule, between tests."""
    with _lock:
        _configured.clear()
        set_initial({})


def read_levels(setting: Setting | None) -> dict[str, Options]:
    """Read a list such as `info,kv.*=verbose`."""
    if setting is None:
        return {}
    rules = {}
    for item in setting.value.strip(", ").split(","):
        pattern, _, level = item.rpartition("=")
        rules[pattern.strip() or DEFAULT] = Options(level=read_level(Setting(setting.name, level)))
    return rules


def read_initial(given: Mapping[str, Options]) -> dict[str, Options]:
    """Return the rules of the environment, with `given` over its levels."""
    rules = {**read_levels(env.first("TENSORTAP_LOG_LEVEL")), **given}
    if sinks := env.first("TENSORTAP_LOG_SINKS"):
        default = Options(sinks=read_sinks(sinks.name, sinks.value))
        rules[DEFAULT] = default.over(rules.get(DEFAULT, Options()))
    return rules


def read_level(setting: Setting) -> Severity:
    name = setting.value.strip().lower()
    if (level := _LEVELS.get(_ALIASES.get(name, name))) is None:
        raise setting.invalid(f"one of {', '.join(_LEVELS)}")
    return level


def read_sinks(name: str, sinks: str | Iterable[str]) -> frozenset[str]:
    listed = sinks if isinstance(sinks, Iterable) and not isinstance(sinks, str) else [sinks]
    setting = Setting(name, ",".join(map(str, listed)))
    found = frozenset(filter(None, map(str.strip, setting.value.lower().split(","))))
    if found == {"none"}:
        return frozenset()
    if not found <= {COLLECTOR, CONSOLE, LOGGING}:
        raise setting.invalid(f"any of {COLLECTOR}, {CONSOLE} and {LOGGING}, or none")
    return found


def _refresh() -> None:
    for found in list(_in_use.values()):
        found.apply(_options_of(found.name))


def _options_of(name: str | None) -> Options:
    own = _combined(name, (*_at_init.items(), *_configured.items()))
    return _combined(name, _live.items()).over(own) if _live else own


def _combined(name: str | None, rules: Iterable[tuple[str, Options]]) -> Options:
    matching = [
        (pattern, options)
        for pattern, options in rules
        if pattern == DEFAULT or (name is not None and _matches(pattern, name))
    ]
    # The narrowest rule goes on top. The sort is stable, so `configure` beats the environment.
    matching.sort(key=lambda rule: (rule[0] == name, len(rule[0].replace("*", ""))))
    return functools.reduce(lambda wider, rule: rule[1].over(wider), matching, Options())


def _matches(pattern: str, name: str) -> bool:
    if pattern == f"{name}.*":
        return True
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name) is not None


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


reset_in_child(_renew_lock)
