"""`tensortap status`."""

from tensortap_collector.cli import formats, options
from tensortap_collector.cli.api import Api
from tensortap_collector.cli.terminal import Column, Terminal, text

EXAMPLES = """\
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
    """Show what is stored, and each destination's backlog."""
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
            ("shards", storage["shards"]),
            *[(label, answer[name]) for name, label in _COUNTERS.items() if answer[name]],
        ]
    )
    if not answer["destinations"]:
        return
    terminal.line()
    counts = ("exported", "backlog", "parked", "lost", "dropped")
    terminal.table(
        [Column("DESTINATION"), *[Column(n.upper(), "right") for n in counts], Column("SIGNALS")],
        [
            (
                destination["name"],
                destination["exported"],
                destination["backlog"],
                *[text(f"{destination[n]:,}", "red" if destination[n] else "") for n in counts[2:]],
                ", ".join(destination["signals"]),
            )
            for destination in answer["destinations"]
        ],
    )
