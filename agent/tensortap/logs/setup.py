"""The logger's part of `init` and `shutdown`."""

from tensortap._base import env
from tensortap.logs import config, standard
from tensortap.logs.config import DEFAULT, Options


def activate(log_level: str | None) -> None:
    """Apply `log_level` and the environment, and start capturing standard `logging`.

    Raises ValueError, naming the setting, before it changes anything.
    """
    given = _levels(None if log_level is None else env.Setting("log_level", str(log_level)))
    rules = _levels(env.first("TENSORTAP_LOG_LEVEL")) | given
    if sinks := env.first("TENSORTAP_LOG_SINKS"):
        default = Options(sinks=config.read_sinks(sinks.name, sinks.value))
        rules[DEFAULT] = default.over(rules.get(DEFAULT, Options()))
    capturing = env.flag("TENSORTAP_CAPTURE_LOGGING", default=True)

    config.set_initial(rules, overriding=given)
    standard.start(by_default=capturing)


def deactivate() -> None:
    """Undo `activate`. What `configure` set stays."""
    standard.stop()
    config.set_initial({})


def _levels(setting: env.Setting | None) -> dict[str, Options]:
    """Read a list such as `info,kv.*=verbose`."""
    if setting is None:
        return {}
    rules = {}
    for item in setting.value.strip(", ").split(","):
        pattern, _, level = item.rpartition("=")
        severity = config.read_level(env.Setting(setting.name, level))
        rules[pattern.strip() or DEFAULT] = Options(level=severity)
    return rules
