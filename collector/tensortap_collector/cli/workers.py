"""`tensortap workers`, and the parts of its tables that `tensortap replicas` shares."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated

import typer

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.output import Cell, Column, Terminal, text

EXAMPLES = """\
tensortap workers --service llm
tensortap workers --state vanished --since 1h
tensortap workers WORKER
"""

_STYLES = {"live": "green", "left": "dim", "vanished": "red", "unreachable": "yellow"}
_CHECK_STYLES = {"on": "green", "off": "dim", "partial": "yellow", "unavailable": "red"}
_COLUMNS = [
    *map(Column, ("WORKER", "SERVICE", "STATE", "HOST", "RANK", "SEEN")),
    *(Column(title, "right") for title in ("STEPS", "DROPPED")),
    *map(Column, ("CHECKS", "GPU", "MODELS")),
]
_TIME_COLUMNS = [
    Column("PHASE"),
    *(Column(one, "right") for one in ("TOKENS", "SEQS", "CONTEXT", "STEPS", "TYPICAL", "MEAN")),
    *map(Column, ("LOAD", "CLOCK", "MODE")),
]
_SHOWN_BUCKETS = 12
_SHOWN_SETTINGS = 40  # An engine has hundreds, which would scroll its checks out of sight.
_MODEL_COLUMNS = [
    *map(Column, ("NAME", "VERSION", "SHARD", "REVISION", "DIGEST")),
    *(Column(title, "right") for title in ("COVERS", "STEPS")),
    Column("COMPARED"),
]
_CANARY_STYLES = {"sound": "green", "wrong": "red", "unknown": "yellow"}
_CANARY_COLUMNS = [
    *map(Column, ("MODEL", "STATE")),
    *(Column(title, "right") for title in ("RUNS", "LAYERS", "LOSS")),
    Column("REASON", prose=True),
]
_CHECK_COLUMNS = [*map(Column, ("CHECK", "MODEL", "STATE")), Column("REASON", prose=True)]


def workers(
    worker: Annotated[
        str | None, typer.Argument(metavar="[WORKER]", help="Show this worker in full.")
    ] = None,
    service: options.Service = None,
    state: Annotated[
        str | None,
        typer.Option("--state", metavar="LIST", help="Of live, left, vanished and unreachable."),
    ] = None,
    since: options.Since = None,
    limit: options.Limit = 1000,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """List the workers and their health, or show one."""
    answer = Api(url).collect(
        "workers",
        options.seen_since(since),
        limit=limit,
        service=service,
        worker=worker,
        state=state,
    )
    present("worker", worker, answer, as_json=as_json, show=_show, table=_table)


def present(
    noun: str,
    chosen: str | None,
    answer: Document,
    *,
    as_json: bool,
    show: Callable[[Terminal, Document], None],
    table: Callable[[Terminal, list[Document]], None],
) -> None:
    """Print a list of workers or replicas, or in full those with the `chosen` id."""
    terminal, listed = Terminal(), answer[f"{noun}s"]
    if chosen and not listed:
        fail(f"there is no such {noun}; give its whole id, or it may have expired", Exit.NOT_FOUND)
    if as_json:
        terminal.json(answer)
    elif chosen:
        for position, found in enumerate(listed):  # services may share an id
            if position:
                terminal.line()
            show(terminal, found)
    else:
        table(terminal, listed)
        terminal.footer(f"{noun}s", answer)


def _table(terminal: Terminal, listed: list[Document]) -> None:
    columns, rows = _COLUMNS, list(map(_row, listed))
    if any(one["role"] for one in listed):
        columns = [*columns, Column("ROLE"), Column("REPLICA")]
        for row, one in zip(rows, listed, strict=True):
            row += (one["role"], one["replica"])
    terminal.table(columns, rows)


def _row(worker: Document) -> list[Cell]:
    row = [worker["id"], worker["service"], _state(worker), worker["host"], worker["rank"]]
    row.append(output.age(worker["last_seen"]))
    if not (heartbeat := worker["heartbeat"]):
        return [*row, None, None, None, None, None]
    models = (":".join(filter(None, (m["name"], m["version"]))) for m in heartbeat["models"])
    return [
        *(*row, heartbeat["steps"], _alarming(heartbeat["dropped"]), check_summary(worker)),
        *(_gpu_summary(heartbeat["gpus"]), ", ".join(models) or None),
    ]


def impaired(worker: Document) -> list[Document]:
    """Its checks that are wanted, but do not run in full."""
    return [one for one in worker["checks"] if one["state"] not in ("on", "off")]


def check_summary(worker: Document) -> Cell:
    if found := dict.fromkeys(f"{one['name']} {one['state']}" for one in impaired(worker)):
        return text(", ".join(found), "yellow")
    states = Counter(one["state"] for one in worker["checks"])
    return ", ".join(f"{states[one]} {one}" for one in ("on", "off") if states[one]) or None


def _gpu_summary(gpus: list[Document]) -> Cell:
    """The memory of them all, the hottest one's temperature, and any fault."""

    def known(field: str) -> list[int]:
        return [gpu[field] for gpu in gpus if gpu[field] is not None]

    parts = []
    if total := sum(known("memory_total_bytes")):
        parts.append(f"{sum(known('memory_used_bytes')) / total:.0%} memory")
    if temperatures := known("temperature_celsius"):
        parts.append(f"{max(temperatures)} °C")
    codes = sorted({xid["code"] for gpu in gpus for xid in gpu["xids"]})
    faults = [f"Xid {code}" for code in codes]
    if errors := sum(known("ecc_uncorrected")):
        faults.append(formats.counted(errors, "ECC error"))
    return text(", ".join(parts + faults), "red" if faults else "") if parts or faults else None


def _show(terminal: Terminal, worker: Document) -> None:
    terminal.write(text(worker["id"], "bold"))
    plain = ("service", "service_version", "host", "pod", "pid", "rank")
    fields: list[tuple[str, Cell]] = [
        ("state", _state(worker) or "unknown: it sends no heartbeats"),
        ("seen", output.age(worker["last_seen"])),
        *((name.replace("_", " "), worker[name]) for name in plain),
        ("role", worker["role"]),
        ("replica", worker["replica"] if worker["replica"] != worker["id"] else None),
        ("GPU", " ".join(filter(None, (worker["gpu"], worker["gpu_model"])))),
        ("driver", worker["gpu_driver"]),
    ]
    if not (heartbeat := worker["heartbeat"]):
        terminal.fields(fields)
        return
    fields += [
        ("started", output.clock(heartbeat["started_at"])),
        ("steps", heartbeat["steps"]),
        ("dropped", _alarming(heartbeat["dropped"])),
        ("spool", formats.size(heartbeat["spool_bytes"]) if heartbeat["spool_bytes"] else None),
        ("relay", heartbeat["relay"]),
        ("live settings", ", ".join(heartbeat["settings"])),
    ]
    terminal.fields(fields)
    if heartbeat["models"]:
        terminal.heading("Models")
        terminal.table(_MODEL_COLUMNS, map(_model_row, heartbeat["models"]))
    if tested := [model for model in heartbeat["models"] if model["canary"]]:
        terminal.heading("Canaries")
        terminal.table(_CANARY_COLUMNS, map(_canary_row, tested))
    for model in heartbeat["models"]:
        if times := model.get("step_times"):
            terminal.heading(f"Step times of {model['name']} on {times['hardware'] or 'unknown'}")
            terminal.table(_TIME_COLUMNS, map(_time_row, _busiest(times["all"])))
            if (share := times["waiting_share"]) is not None:
                terminal.fields([("In collectives", f"{share:.0%} of a recent step")], indent=2)
    if checks := worker["checks"]:
        terminal.heading("Checks")
        terminal.table(_CHECK_COLUMNS, map(_check_row, checks))
    for gpu in heartbeat["gpus"]:
        terminal.heading(" ".join(filter(None, (gpu["uuid"], gpu["model"]))))
        terminal.fields(_gpu_fields(gpu), indent=2)
    if heartbeat["counters"]:
        terminal.heading("Dropped, skipped or retried")
        terminal.fields(heartbeat["counters"].items(), indent=2)
    if configuration := worker.get("configuration"):
        terminal.heading("Configuration")
        if len(configuration) <= _SHOWN_SETTINGS:
            terminal.fields(configuration.items(), indent=2)
        else:
            terminal.write(f"  {len(configuration):,} settings (see --json)")


def _model_row(model: Document) -> list[Cell]:
    named = [model[field] for field in ("name", "version", "shard", "revision", "digest")]
    covers = formats.size(model["bytes"]) if model["bytes"] else None
    return [*named, covers, model["steps"], model["step_kind"]]


def _canary_row(model: Document) -> list[Cell]:
    canary = model["canary"]
    state, loss = canary["state"] or "unknown", canary["loss"]
    figures = [canary["runs"], canary["layers"], None if loss is None else f"{loss:.2f}"]
    return [model["name"], text(state, _CANARY_STYLES.get(state, "")), *figures, canary["reason"]]


def _busiest(buckets: list[Document]) -> list[Document]:
    """Those that took the most time, in their order."""
    by_time = sorted(buckets, key=lambda one: -one["steps"] * one["mean_seconds"])
    return [one for one in buckets if one in by_time[:_SHOWN_BUCKETS]]


def _time_row(bucket: Document) -> list[Cell]:
    load = [bucket[part] and round(bucket[part]) for part in ("tokens", "sequences", "context")]
    times = [formats.seconds(bucket[field]) for field in ("typical_seconds", "mean_seconds")]
    modes = ", ".join(mode for mode in ("graph", "eager") if bucket[f"{mode}_steps"])
    return [bucket["phase"], *load, bucket["steps"], *times, bucket["load"], bucket["clock"], modes]


def _check_row(check: Document) -> list[Cell]:
    return [check["name"], check["model"], check_state(check), check["reason"]]


def check_state(check: Document) -> Cell:
    return text(check["state"], _CHECK_STYLES.get(check["state"], ""))


def _gpu_fields(gpu: Document) -> list[tuple[str, Cell]]:
    memory = (gpu["memory_used_bytes"], gpu["memory_total_bytes"])
    temperature, uncorrected = gpu["temperature_celsius"], gpu["ecc_uncorrected"]
    xids = (f"{xid['code']} at {output.clock(xid['time'])}" for xid in gpu["xids"])
    return [
        ("index", gpu["index"]),
        ("memory", " of ".join(formats.size(size) for size in memory if size is not None)),
        ("temperature", None if temperature is None else f"{temperature} °C"),
        ("ECC corrected", gpu["ecc_corrected"]),
        ("ECC uncorrected", None if uncorrected is None else _alarming(uncorrected)),
        ("Xid", text(", ".join(xids), "red") if gpu["xids"] else None),
        *formats.gpu_reading(gpu["reading"], gpu["usual"]).items(),
    ]


def _state(worker: Document) -> Cell:
    return worker_state(worker["state"], crashed=bool((worker["heartbeat"] or {}).get("crashed")))


def worker_state(state: str | None, *, crashed: bool) -> Cell:
    if crashed:
        return text(f"{state} (crashed)", "red")
    return text(state, _STYLES.get(state, "")) if state else None


def _alarming(count: int) -> Cell:
    return text(f"{count:,}", "red" if count else "")
