"""`tensortap workers` and `tensortap models`."""

from collections import Counter
from typing import Annotated

import typer

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import Exit, fail, note
from tensortap_collector.cli.output import Cell, Column, Terminal, text

WORKERS_EXAMPLES = """\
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
_MODEL_COLUMNS = [
    *map(Column, ("NAME", "VERSION", "SHARD", "REVISION", "DIGEST")),
    *(Column(title, "right") for title in ("COVERS", "STEPS")),
    Column("COMPARED"),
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
    terminal = Terminal()
    if worker and not answer["workers"]:
        fail("there is no such worker; give its whole id, or it may have expired", Exit.NOT_FOUND)
    if as_json:
        terminal.json(answer)
    elif worker:
        for position, found in enumerate(answer["workers"]):  # services may share a worker's id
            if position:
                terminal.line()
            _show(terminal, found)
    else:
        terminal.table(_COLUMNS, map(_row, answer["workers"]))
        terminal.footer("workers", answer)


def _row(worker: Document) -> list[Cell]:
    row = [worker["id"], worker["service"], _state(worker), worker["host"], worker["rank"]]
    row.append(output.age(worker["last_seen"]))
    if not (heartbeat := worker["heartbeat"]):
        return [*row, None, None, None, None, None]
    models = (":".join(filter(None, (m["name"], m["version"]))) for m in heartbeat["models"])
    return [
        *(*row, heartbeat["steps"], _alarming(heartbeat["dropped"]), _check_summary(worker)),
        *(_gpu_summary(heartbeat["gpus"]), ", ".join(models) or None),
    ]


def impaired(worker: Document) -> list[Document]:
    """Its checks that are wanted, but do not run in full. An older collector names no checks."""
    return [one for one in worker.get("checks", ()) if one["state"] not in ("on", "off")]


def _check_summary(worker: Document) -> Cell:
    if found := dict.fromkeys(f"{one['name']} {one['state']}" for one in impaired(worker)):
        return text(", ".join(found), "yellow")
    states = Counter(one["state"] for one in worker.get("checks", ()))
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
    if checks := worker.get("checks"):
        terminal.heading("Checks")
        terminal.table(_CHECK_COLUMNS, map(_check_row, checks))
    for gpu in heartbeat["gpus"]:
        terminal.heading(" ".join(filter(None, (gpu["uuid"], gpu["model"]))))
        terminal.fields(_gpu_fields(gpu), indent=2)
    if heartbeat["counters"]:
        terminal.heading("Dropped or skipped")
        terminal.fields(heartbeat["counters"].items(), indent=2)


def _model_row(model: Document) -> list[Cell]:
    named = [model[field] for field in ("name", "version", "shard", "revision", "digest")]
    covers = formats.size(model["bytes"]) if model.get("bytes") else None
    return [*named, covers, model["steps"], model.get("step_kind")]


def _check_row(check: Document) -> list[Cell]:
    state = text(check["state"], _CHECK_STYLES.get(check["state"], ""))
    return [check["name"], check["model"], state, check["reason"]]


def _gpu_fields(gpu: Document) -> list[tuple[str, Cell]]:
    memory = (gpu["memory_used_bytes"], gpu["memory_total_bytes"])
    temperature, uncorrected = gpu["temperature_celsius"], gpu["ecc_uncorrected"]
    xids = (f"{xid['code']} at {output.clock(xid['time'])}" for xid in gpu["xids"])
    return [
        ("memory", " of ".join(formats.size(size) for size in memory if size is not None)),
        ("temperature", None if temperature is None else f"{temperature} °C"),
        ("ECC corrected", gpu["ecc_corrected"]),
        ("ECC uncorrected", None if uncorrected is None else _alarming(uncorrected)),
        ("Xid", text(", ".join(xids), "red") if gpu["xids"] else None),
    ]


def _state(worker: Document) -> Cell:
    if (worker["heartbeat"] or {}).get("crashed"):
        return text(f"{worker['state']} (crashed)", "red")
    return text(worker["state"], _STYLES.get(worker["state"], "")) if worker["state"] else None


def _alarming(count: int) -> Cell:
    return text(f"{count:,}", "red" if count else "")


MODELS_EXAMPLES = """\
tensortap models
tensortap models --model minilm --by-worker
"""

_NAMED_PLACES = 3
_MODEL = [Column("MODEL"), Column("VERSION"), Column("SERVICE")]


def models(
    service: options.Service = None,
    model: options.Model = None,
    worker: options.Worker = None,
    by_worker: Annotated[
        bool, typer.Option("--by-worker", help="Show a row for each worker of each model.")
    ] = False,
    since: options.Since = None,
    limit: options.Limit = 1000,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """Show which models are loaded, and where."""
    answer = Api(url).collect(
        "models",
        options.seen_since(since),
        limit=limit,
        service=service,
        model=model,
        worker=worker,
    )
    terminal = Terminal()
    if as_json:
        terminal.json(answer)
        return
    if by_worker:
        titles = ("WORKER", "HOST", "RANK", "GPU", "PROVIDER", "LOADED", "SEEN")
        rows = [_place(one, place) for one in answer["models"] for place in one["locations"]]
        terminal.table([*_MODEL, *map(Column, titles)], rows)
    else:
        columns = [Column("WORKERS", "right"), Column("PROVIDER"), Column("SEEN")]
        terminal.table(
            [*_MODEL, *columns, Column("WHERE", prose=True)], map(_summary, answer["models"])
        )
    terminal.footer("models", answer)
    for one in answer["models"]:
        if count := one.get("uncompared"):
            note(
                f"the layers of {one['name']} are not compared among {count:,} workers of"
                f" {one['service']}, since no three have equal weights. If the load makes some"
                " parameters at random, call torch.manual_seed before it"
            )


def _summary(model: Document) -> list[Cell]:
    places = model["locations"]
    # Counted when they differ, since a few workers that fell back to the CPU are worth seeing.
    providers = Counter(_provider(place) or output.UNKNOWN for place in places).most_common()
    counted = ", ".join(f"{name} ({count:,})" for name, count in providers)
    where = [
        f"{place['worker']} on {place['host']}" if place["host"] else place["worker"]
        for place in places[:_NAMED_PLACES]
    ]
    if len(places) > len(where):
        where.append(f"and {len(places) - len(where):,} more")
    return [
        *(model["name"], model["version"], model["service"], model["workers"]),
        counted if len(providers) > 1 else _provider(places[0]),
        output.age(model["last_seen"]),
        ", ".join(where),
    ]


def _place(model: Document, place: Document) -> list[Cell]:
    return [
        *(model["name"], model["version"], model["service"]),
        *(place["worker"], place["host"], place["rank"], place["gpu"], _provider(place)),
        output.clock(place["loaded_at"]),
        output.age(place["last_seen"]),
    ]


def _provider(place: Document) -> str | None:
    """ONNX Runtime puts the CPU behind every other provider, so there it says nothing."""
    providers = place["providers"]
    chosen = [name for name in providers if name != "CPUExecutionProvider"] or providers
    return "+".join(name.removesuffix("ExecutionProvider") for name in chosen) or None
