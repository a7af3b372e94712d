"""`tensortap models`."""

from collections import Counter
from typing import Annotated

import typer

from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import note
from tensortap_collector.cli.output import Cell, Column, Terminal

EXAMPLES = """\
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
        if count := one["uncompared"]:
            note(
                f"the layers of {one['name']} are not compared among {count:,} workers of"
                f" {one['service']}, since no three have equal weights. Give each checkpoint"
                " a version of its own"
            )


def _summary(model: Document) -> list[Cell]:
    places = model["locations"]
    # Counted when they differ, since a few workers that fell back to the CPU are worth seeing.
    # An engine's front end has none, since it does not run the model.
    providers = Counter(filter(None, map(_provider, places)))
    counted = ", ".join(f"{name} ({count:,})" for name, count in providers.most_common())
    where = [
        f"{place['worker']} on {place['host']}" if place["host"] else place["worker"]
        for place in places[:_NAMED_PLACES]
    ]
    if len(places) > len(where):
        where.append(f"and {len(places) - len(where):,} more")
    return [
        *(model["name"], model["version"], model["service"], model["workers"]),
        counted if len(providers) > 1 else next(iter(providers), None),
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
