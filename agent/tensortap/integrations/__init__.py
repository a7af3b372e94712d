"""The hooks into the process, and the adapters for inference runtimes."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

from tensortap._base import env
from tensortap._base.patch import Patches

NAMES = (
    "logging",
    "excepthook",
    "threading",
    "asyncio",
    "multiprocessing",
    "atexit",
    "sigterm",
    "os_exit",
    "exec",
    "gc",
    "compilation",
    "collectives",
    "faulthandler",  # The spool's crash files install this one, since it writes to them.
    "gil_watchdog",  # The fleet's services start this one.
)

Hook: TypeAlias = tuple[object, str, Callable[..., Any]]  # the arguments of a `Patch`


class Integration(Protocol):
    """One hook into the process, which `disabled_integrations` turns off by its name."""

    @property
    def name(self) -> str: ...

    def install(self) -> None:
        """Called for each new agent, also in a forked child, so it may be installed already."""

    def uninstall(self) -> None:
        """Put back what `install` replaced. It may not be installed."""


class Patching:
    """An integration that only wraps functions. `hooks` lists them when it is installed."""

    def __init__(self, name: str, hooks: Callable[[], Iterable[Hook]]) -> None:
        self.name, self._hooks = name, hooks
        self._patches = Patches()

    def install(self) -> None:
        if not self._patches:
            for hook in self._hooks():
                self._patches.add(*hook)

    def uninstall(self) -> None:
        self._patches.remove()


def read_enabled(disabled: Iterable[str] | str | None) -> frozenset[str]:
    """Return the NAMES that are not disabled by the argument, or else by the variable.

    Raises ValueError, naming the setting, for any other name.
    """
    if disabled is None:
        setting = env.first("TENSORTAP_DISABLED_INTEGRATIONS")
    else:
        is_list = isinstance(disabled, Iterable) and not isinstance(disabled, str)
        listed = ",".join(map(str, disabled)) if is_list else str(disabled)
        setting = env.Setting("disabled_integrations", listed)
    if setting is None:
        return frozenset(NAMES)
    chosen = [name for name in map(str.strip, setting.value.lower().split(",")) if name]
    for name in chosen:
        if name not in NAMES:
            raise env.Setting(setting.name, name).invalid(f"any of {', '.join(NAMES)}")
    return frozenset(NAMES).difference(chosen)
