"""`tensortap issues`, and the commands that set an issue's status."""

import enum
import re
from typing import Annotated

import typer

from tensortap_collector import formats
from tensortap_collector.cli import options, output
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.issue import show_issue, sparkline, status_of
from tensortap_collector.cli.output import Column, Terminal, text
from tensortap_proto.issue_kinds import IssueKind


def show_list(terminal: Terminal, found: list[Document], period: str) -> None:
    columns = [Column("ID"), Column("SERVICE"), Column("STATUS"), Column("COUNT", "right")]
    columns += [Column("WORKERS", "right"), Column("PER MIN", "right")]
    columns += [
        Column(f"IN {period.upper()}", "right"),
        Column("TREND"),
        Column("LAST SEEN", "right"),
    ]
    rows = [
        (
            text(issue["id"], "cyan"),
            issue["service"],
            status_of(issue) + text(", ongoing" if issue["ongoing"] else "", "red"),
            issue["count"],
            issue["workers"],
            formats.rate(issue["rate"]),
            sum(issue["trend"]["counts"]),
            sparkline(terminal, issue["trend"]["counts"], 12 if period == "24h" else 10),
            output.age(issue["last_seen"]),
            text(issue["title"], "bold"),
        )
        for issue in found
    ]
    terminal.table([*columns, Column("TITLE", prose=True)], rows)


def show_failures(terminal: Terminal, found: list[Document]) -> None:
    columns = [Column(name) for name in ("ID", "TIME", "WORKER", "TRACE")]
    rows = [
        (
            text(issue["id"], "cyan"),
            output.clock(issue["request"]["time"]),
            issue["request"]["worker"],
            issue["request"]["trace_id"],
            text(issue["title"], "bold"),
        )
        for issue in found
    ]
    terminal.table([*columns, Column("TITLE", prose=True)], rows)


EXAMPLES = """\
tensortap issues
tensortap issues --sort worst
tensortap issues --sort rate --period 24h
tensortap issues --service llm --since 15m --search "out of memory"
tensortap issues --request r-81f2
tensortap issues --status all --json
tensortap issues 5f0c1d
tensortap issues 5f0c1d --request r-81f2
"""
RESOLVE_EXAMPLES = "tensortap resolve 5f0c1d2e3a4b6978\n"
MUTE_EXAMPLES = "tensortap mute 5f0c1d2e3a4b6978 0a1b2c3d4e5f6071\n"
REOPEN_EXAMPLES = "tensortap reopen 5f0c1d2e3a4b6978\n"

_SHORTEST_ID = 6  # The API's search takes nothing shorter for the start of an id.

_Ids = Annotated[
    list[str], typer.Argument(metavar="ID...", help="The issues' ids, or their first 6 digits.")
]


class _Period(enum.StrEnum):
    HOUR = "1h"
    DAY = "24h"
    MONTH = "30d"
    ALL = "all"  # only of one issue


def issues(
    issue_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Show this issue in full.")
    ] = None,
    service: options.Service = None,
    status: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Of open, regressed, resolved and muted; or all.  [default: open,regressed]",
        ),
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(metavar="LIST", help=f"Of {', '.join(IssueKind)}."),
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Only with these words in the title.")
    ] = None,
    request: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="The issues that this request met, or with ID its occurrence."
        ),
    ] = None,
    since: options.Since = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="ORDER", help="worst, rate or recent.  [default: recent]"),
    ] = None,
    period: Annotated[
        _Period | None,
        typer.Option(help="What trends, their counts and an issue's blame cover.  [default: 1h]"),
    ] = None,
    limit: options.Limit = 50,
    url: options.Url = options.DEFAULT_URL,
    as_json: options.Json = False,
) -> None:
    """List the fleet's failures by cause, or show one in full."""
    if period is _Period.ALL and not issue_id:
        fail("--period all is for one issue; a list takes 1h, 24h or 30d", Exit.USAGE)
    api, terminal = Api(url), Terminal()
    if issue_id:
        answer = api.get("issues", _whole_id(api, issue_id), trend=period, request_id=request)
    else:
        status = status or ("all" if request else "open,regressed")
        answer = api.collect(
            "issues",
            limit=limit,
            service=service,
            status=None if status == "all" else status,
            kind=kind,
            q=search,
            request_id=request,
            since=since,
            sort=sort,
            trend=period,
        )

    if as_json:
        terminal.json(answer)
    elif issue_id:
        show_issue(terminal, answer, period)
    else:
        if request:
            show_failures(terminal, answer["issues"])
        else:
            show_list(terminal, answer["issues"], period or _Period.HOUR)
        if (shown := len(answer["issues"])) < answer["total"]:
            hint = "" if sort else " --sort worst puts the worst now first."
            typer.echo(
                f"{shown:,} of {answer['total']:,} issues: filter them, or raise --limit.{hint}",
                err=True,
            )
        else:
            terminal.footer("issues", answer)
        if request and not answer["issues"]:
            typer.echo("That does not show that it succeeded: ask `tensortap request`.", err=True)
        if (overflow := answer["overflow"])["issues"]:
            typer.echo(
                f"The store has evicted {formats.counted(overflow['issues'], 'issue')}, with"
                f" {formats.counted(overflow['occurrences'], 'occurrence')},"
                " to stay in its limits.",
                err=True,
            )


def resolve(
    ids: _Ids, url: options.Url = options.DEFAULT_URL, as_json: options.Json = False
) -> None:
    """Mark issues as fixed. One that happens again becomes regressed."""
    _set_status(ids, "resolved", url, as_json)


def mute(ids: _Ids, url: options.Url = options.DEFAULT_URL, as_json: options.Json = False) -> None:
    """Hide issues and silence their webhooks. They are still counted."""
    _set_status(ids, "muted", url, as_json)


def reopen(
    ids: _Ids, url: options.Url = options.DEFAULT_URL, as_json: options.Json = False
) -> None:
    """Make resolved, muted or regressed issues open."""
    _set_status(ids, "open", url, as_json)


def _whole_id(api: Api, given: str) -> str:
    """The id of the one issue that a shortened id begins. Anything else is the API's to judge."""
    if not re.fullmatch("[0-9a-f]{1,15}", start := given.lower()):
        return given
    if len(start) < _SHORTEST_ID:
        fail(f"'{given}' is too short; give at least {_SHORTEST_ID} digits of an id", Exit.USAGE)
    # The search finds titles too.
    found = api.collect("issues", lambda issue: issue["id"].startswith(start), limit=100, q=start)
    ids: list[str] = [issue["id"] for issue in found["issues"]]
    if len(ids) > 1:
        fail(f"'{given}' begins several ids: {', '.join(ids)}", Exit.USAGE)
    return ids[0] if ids else given


def _set_status(ids: list[str], status: str, url: str, as_json: bool) -> None:
    api, terminal = Api(url), Terminal()
    changed = []
    for issue_id in [_whole_id(api, given) for given in ids]:
        issue = api.post("issues", issue_id, "status", body={"status": status})
        changed.append(issue)
        if not as_json:
            terminal.write(
                text(issue["id"], "cyan"),
                " is ",
                status_of(issue),
                ": ",
                issue["title"],
            )
    if as_json:
        terminal.json({"issues": changed})
