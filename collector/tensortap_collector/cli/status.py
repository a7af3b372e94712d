"""`tensortap status` and `tensortap parked`: the state of the store and its destinations."""

import enum
import shlex
from typing import Annotated

import typer

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.output import Cell, Column, Terminal, text

STATUS_EXAMPLES = """\
tensortap status
tensortap status --url http://collector:4318 --json
"""

_COUNTERS = {
    "repeated_batches": "repeated batches",
    "issues_evicted": "issues evicted",
    "abandoned": "items abandoned",
    "index_errors": "index errors",
}


def status(url: options.Url = options.DEFAULT_URL, as_json: options.Json = False) -> None:
    """Show what is stored, and each destination's state and backlog."""
    answer, terminal = Api(url).get("status"), Terminal()
    if as_json:
        terminal.json(answer)
        return

    terminal.table(
        [Column(""), Column("ACCEPTED", "right"), Column("IN REDIS", "right")],
        [
            (signal.replace("_", " "), count, answer["held"][signal])
            for signal, count in answer["stored"].items()
        ],
    )
    terminal.line()
    storage = answer["storage"]
    terminal.fields(
        [
            (
                "storage",
                f"{formats.size(storage['bytes'])} of {formats.size(storage['max_bytes'])}",
            ),
            ("window", _window(answer["retention"])),
            ("shards", storage["shards"]),
            *[(label, answer[name]) for name, label in _COUNTERS.items() if answer[name]],
        ]
    )
    if not answer["destinations"]:
        return
    terminal.line()
    counts = ("exported", "backlog", "parked", "lost", "dropped")
    terminal.table(
        [
            *map(Column, ("DESTINATION", "STATE")),
            *[Column(n.upper(), "right") for n in counts],
            Column("SIGNALS"),
        ],
        [
            (
                destination["name"],
                _state(destination),
                destination["exported"],
                destination["backlog"],
                *[text(f"{destination[n]:,}", "red" if destination[n] else "") for n in counts[2:]],
                ", ".join(destination["signals"]),
            )
            for destination in answer["destinations"]
        ],
    )
    for destination in answer["destinations"]:
        _explain(terminal, destination)


def _state(destination: Document) -> Cell:
    if destination["down"]:
        return text("down", "red")
    return text("up", "green") if destination["exported"] else text("nothing taken", "dim")


def _explain(terminal: Terminal, destination: Document) -> None:
    name, facts = destination["name"], list[tuple[str, Cell]]()
    if down := destination["down"]:
        since = f"{formats.stamp(down['since'])} ({formats.age(down['since'])})"
        facts += [("down since", f"{since}, for {', '.join(down['signals'])}")]
        facts += [("reason", down["reason"])]
    if destination["parked"]:
        facts += [
            ("parked", formats.counted(destination["parked"], "item")),
            ("refused with", destination["parked_reason"]),
            ("to retry", f"tensortap parked retry --destination {shlex.quote(name)}"),
        ]
    if facts:
        terminal.line()
        terminal.write(text(name, "bold"))
        terminal.fields(facts, indent=2)


def _window(retention: Document) -> Cell:
    held, most = (formats.period(retention[name]) for name in ("held_seconds", "max_seconds"))
    if retention["limited_by_bytes"]:
        return text(f"the last {held}, not {most}: a larger retention_bytes holds more", "yellow")
    return f"the last {held}, of up to {most}"


PARKED_EXAMPLES = """\
tensortap parked
tensortap parked retry --destination jaeger
tensortap parked retry 3f9c2a71d04b8e65
tensortap parked discard --all
"""

_COLUMNS = [
    *map(Column, ("ID", "PARKED", "DESTINATION", "SIGNAL")),
    *(Column(title, "right") for title in ("ITEMS", "SIZE")),
    Column("REASON"),
]


class _Action(enum.StrEnum):
    LIST = "list"
    RETRY = "retry"
    DISCARD = "discard"


def parked(
    action: Annotated[_Action, typer.Argument(help="What to do with them.")] = _Action.LIST,
    batch_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Retry or discard only this batch.")
    ] = None,
    destination: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this destination.")
    ] = None,
    signal: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only traces, logs or metrics.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Retry or discard them all.")] = False,
    limit: options.Limit = 50,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """List, retry or discard the batches that a destination refused."""
    terminal = Terminal()
    if action is _Action.LIST:
        if batch_id is not None or everything:
            fail("an ID and --all are for `retry` and `discard`", Exit.USAGE)
        answer = Api(url).collect("parked", limit=limit, destination=destination, signal=signal)
        if not as_json:
            terminal.table(_COLUMNS, map(_row, answer["parked"]))
            terminal.footer("parked batches", {**answer, "parked batches": answer["parked"]})
    else:
        chosen = {"id": batch_id, "destination": destination, "signal": signal}
        if any(chosen.values()) == everything:
            fail("give either an ID, --destination or --signal, or else --all", Exit.USAGE)
        for name, value in chosen.items():
            if value and not value.isprintable():
                fail(f"the {name} must be printable text", Exit.USAGE)
        answer = Api(url).post("parked", action.value, body={**chosen, "all": everything})
        if not as_json:
            done = "Queued again" if action is _Action.RETRY else "Discarded"
            batches = f"{answer['batches']:,} batch{'' if answer['batches'] == 1 else 'es'}"
            terminal.write(f"{done}: {batches} with {formats.counted(answer['items'], 'item')}")
    if as_json:
        terminal.json(answer)


def _row(batch: Document) -> list[Cell]:
    return [
        *(batch["id"], output.age(batch["parked_at"]), batch["destination"], batch["signal"]),
        *(batch["items"], formats.size(batch["bytes"]), batch["reason"]),
    ]
