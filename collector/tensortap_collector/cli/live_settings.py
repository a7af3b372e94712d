"""The commands about live settings: `settings`, `set` and `unset`."""

import math
import re
from typing import Annotated

import typer

from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import Exit, fail, note
from tensortap_collector.cli.output import Cell, Column, Terminal

SETTINGS_EXAMPLES = "tensortap settings\n"
SET_EXAMPLES = """\
tensortap set --service llm --log-level 'scheduler*=verbose' --for 10m
tensortap set --service llm --sample-ratio 0.01 --for 2h
tensortap set --model gpt2 --probe-depth leaves
tensortap set --worker WORKER --profile-steps 3
"""
UNSET_EXAMPLES = "tensortap unset 5f0c1d2e\n"

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TARGETS = ("service", "model", "worker")


def settings(url: options.Url = options.DEFAULT_URL, as_json: options.Json = False) -> None:
    """List the live settings, and how many workers have applied each."""
    answer, terminal = Api(url).get("settings"), Terminal()
    if as_json:
        terminal.json(answer)
        return
    columns = [*map(Column, ("ID", "SETTING", "UNTIL")), Column("WORKERS", "right"), Column("FOR")]
    terminal.table(columns, map(_setting_row, answer["settings"]))
    terminal.footer("settings", answer)


def set_(
    service: options.Service = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only workers that have this model.")
    ] = None,
    worker: options.Worker = None,
    log_level: Annotated[
        str | None,
        typer.Option(metavar="[PATTERN=]LEVEL", help="verbose, info, warning, error or fatal."),
    ] = None,
    sample_ratio: Annotated[
        float | None, typer.Option(metavar="RATIO", help="Keep this share of traces, 0 to 1.")
    ] = None,
    probe_depth: Annotated[
        str | None, typer.Option(metavar="DEPTH", help="Probe blocks or leaves.")
    ] = None,
    profile_steps: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Profile so many steps. Before CUDA 12.6, workers then stay slower.",
        ),
    ] = None,
    lifetime: Annotated[
        str, typer.Option("--for", metavar="TIME", help="How long it lasts: 90s, 15m, up to 24h.")
    ] = "15m",
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Change a setting in running workers, for a while."""
    if not (length := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", lifetime)):
        fail("--for takes a time such as 90s, 15m or 2h", Exit.USAGE)
    if not 1 <= (seconds := float(length[1]) * _SECONDS[length[2]]) <= _SECONDS["d"]:
        fail("--for must be from 1s to 24h", Exit.USAGE)
    if sample_ratio is not None and not math.isfinite(sample_ratio):  # JSON cannot hold it
        fail("--sample-ratio must be from 0 to 1", Exit.USAGE)
    pattern, _, level = (_text(log_level) or "").rpartition("=")
    values = {
        "log_level": {"pattern": pattern or "*", "level": level.lower()} if log_level else None,
        "sample_ratio": sample_ratio,
        "probe_depth": _text(probe_depth),
        "profile_steps": profile_steps,
    }
    if sum(value is not None for value in values.values()) != 1:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in values)
        fail(f"give exactly one of {flags}", Exit.USAGE)
    target = dict(zip(_TARGETS, map(_text, (service, model, worker)), strict=True))
    api = Api(url)
    # Asked first, so that a command that fails has set nothing.
    is_unknown = worker and not api.get("workers", worker=target["worker"], limit=1)["workers"]
    answer = api.post("settings", body={**target, **values, "seconds": seconds})
    if as_json:
        Terminal().json(answer)
    else:
        until = output.clock(answer["expires_at"])
        Terminal().write(f"{answer['id']}  {_value(answer)} for {_target(answer)}, until {until}")
    if is_unknown:
        note("no worker has exactly that id, so the setting waits for one that does")


def unset(
    setting_id: Annotated[str, typer.Argument(metavar="ID", help="From `tensortap settings`.")],
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """End a live setting early."""
    answer = Api(url).delete("settings", setting_id)
    if as_json:
        Terminal().json(answer)
    else:
        Terminal().write(f"Ended {_value(answer)} for {_target(answer)}")


def _setting_row(setting: Document) -> list[Cell]:
    until = output.clock(setting["expires_at"])
    return [setting["id"], _value(setting), until, setting["workers"], _target(setting)]


def _value(setting: Document) -> str:
    if level := setting["log_level"]:
        return f"log level {level['pattern']}={level['level']}"
    names = ("sample_ratio", "probe_depth", "profile_steps")
    return "".join(f"{n.replace('_', ' ')} {setting[n]}" for n in names if setting[n] is not None)


def _target(setting: Document) -> str:
    return ", ".join(f"{name} {setting[name]}" for name in _TARGETS if setting[name])


def _text(argument: str | None) -> str | None:
    """An argument may not be UTF-8."""
    return argument and argument.encode(errors="replace").decode()
