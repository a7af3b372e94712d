"""The `replicas` command."""

from collections import Counter
from typing import Annotated

import typer

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.output import Cell, Column, Terminal, text
from tensortap_collector.cli.workers import check_state, check_summary, present, worker_state

EXAMPLES = """\
tensortap replicas --service llm
tensortap replicas --health unhealthy,degraded
tensortap replicas --host gpu-17
tensortap replicas --mark hot --sort temperature
tensortap replicas --search "Xid 48"
tensortap replicas REPLICA
"""

_STYLES = {"healthy": "green", "stopped": "dim", "degraded": "yellow", "unhealthy": "red"}
_COLUMNS = [
    *map(Column, ("REPLICA", "SERVICE", "HEALTH", "ISSUES", "WORKERS", "CHECKS", "SEEN")),
    Column("WHY", prose=True),
]
_MEMBER_COLUMNS = [*map(Column, ("WORKER", "ROLE", "RANK", "STATE", "HOST", "PID"))]


def replicas(
    replica: Annotated[
        str | None, typer.Argument(metavar="[REPLICA]", help="Show this replica in full.")
    ] = None,
    service: options.Service = None,
    health: Annotated[
        str | None,
        typer.Option(
            "--health", metavar="LIST", help="Of healthy, degraded, unhealthy, unknown and stopped."
        ),
    ] = None,
    host: Annotated[
        str | None, typer.Option("--host", metavar="NAME", help="Those with a worker on this host.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option("--gpu", metavar="UUID", help="Those with a rank on this GPU.")
    ] = None,
    mark: Annotated[
        str | None,
        typer.Option(
            "--mark",
            metavar="LIST",
            help="Of issues, stuck, slow, hot, gpu_fault, dropping and impaired.",
        ),
    ] = None,
    search: Annotated[
        str | None,
        typer.Option("--search", metavar="TEXT", help="Ids, hosts, pods, GPUs, models or faults."),
    ] = None,
    sort: Annotated[
        str,
        typer.Option(
            "--sort", metavar="BY", help="health, issues, temperature, step_time or name."
        ),
    ] = "health",
    since: options.Since = None,
    limit: options.Limit = 1000,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """List the replicas and their health, or show one."""
    answer = Api(url).collect(
        "replicas",
        options.seen_since(since),
        limit=limit,
        service=service,
        replica=replica,
        health=health,
        host=host,
        gpu=gpu,
        mark=mark,
        q=search,
        sort=sort,
    )
    present("replica", replica, answer, as_json=as_json, show=_show, table=_table)


def _table(terminal: Terminal, listed: list[Document]) -> None:
    terminal.table(_COLUMNS, map(_row, listed))


def _row(replica: Document) -> list[Cell]:
    roles = Counter(member["role"] or "worker" for member in replica["members"])
    workers = (role if n == 1 else formats.counted(n, role) for role, n in roles.items())
    return [
        *(replica["id"], replica["service"], _health(replica)),
        *(replica["open_issues"] or None, ", ".join(workers)),
        *(check_summary(replica), output.age(replica["last_seen"])),
        "; ".join(reason["text"] for reason in replica["reasons"]) or None,
    ]


def _show(terminal: Terminal, replica: Document) -> None:
    models = (":".join(filter(None, (m["name"], m["version"]))) for m in replica["models"])
    culprits, ratio = replica["culprits"], replica["step_time_ratio"]
    terminal.write(text(replica["id"], "bold"))
    terminal.fields(
        [
            ("health", _health(replica)),
            *(("why", _reason(reason)) for reason in replica["reasons"]),
            *(("drain" if one["drain"] else "culprit", _culprit(one)) for one in culprits),
            ("step time", ratio and f"{ratio:.2f} times its peers'"),
            ("hottest GPU", (degrees := replica["hottest_celsius"]) and f"{degrees} °C"),
            ("seen", output.age(replica["last_seen"])),
            ("service", replica["service"]),
            ("pods", ", ".join(replica["pods"])),
            ("models", ", ".join(models)),
        ]
    )
    if issues := replica["issues"]:
        cut = f", the latest {len(issues)}" if replica["open_issues"] > len(issues) else ""
        terminal.heading(f"{formats.counted(replica['open_issues'], 'open issue')}{cut}")
        columns = [*map(Column, ("ID", "KIND", "SEEN")), Column("TITLE", prose=True)]
        listed = ([i["id"], i["kind"], output.age(i["last_seen"]), i["title"]] for i in issues)
        terminal.table(columns, listed)
    terminal.heading("Workers")
    terminal.table(_MEMBER_COLUMNS, map(_member_row, replica["members"]))
    if checks := replica["checks"]:
        terminal.heading("Checks")
        columns = [Column("CHECK"), Column("STATE"), Column("REASON", prose=True)]
        rows = ([one["name"], check_state(one), one["reason"]] for one in checks)
        terminal.table(columns, rows)


def _member_row(member: Document) -> list[Cell]:
    state = worker_state(member["state"], crashed=member["crashed"])
    return [member["id"], member["role"], member["rank"], state, member["host"], member["pid"]]


def _reason(reason: Document) -> str:
    issue = f" (issue {reason['issue']})" if reason["issue"] else ""
    return f"{reason['text']}{issue}"


def _culprit(culprit: Document) -> str:
    place = {"host": culprit["host"], "pod": culprit["pod"]}
    place["GPU"] = culprit["gpu"] and culprit["gpu"]["uuid"]
    known = (f"{name} {value}" for name, value in place.items() if value)
    return f"{', '.join([culprit['worker'], *known])} ({culprit['reason']})"


def _health(replica: Document) -> Cell:
    is_doubtful = replica["health"] == "healthy" and replica["open_issues"]
    return text(replica["health"], "" if is_doubtful else _STYLES.get(replica["health"], ""))
