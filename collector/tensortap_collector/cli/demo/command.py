"""The demo's story: healthy requests, three faults, more requests, and what the collector found."""

import contextlib
import itertools
import os
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from tensortap_collector import formats
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.demo.fleet import Fleet, FleetError, Reply, Worker, running_fleet
from tensortap_collector.cli.environment import explain_missing, missing_packages
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.output import Terminal, text

EXAMPLES = """\
tensortap demo
tensortap demo --model random --keep
tensortap demo --model ./my-causal-lm
"""

# Each worker's name and fault.
_WORKERS = {"worker-1": "bit", "worker-2": "weight", "worker-3": "tokenizer"}
# The kind and worker of each issue to wait for, in the order of showing. The NaN also changes a
# checksum, which makes a fourth issue once the worker's slices have come round to it.
_EXPECTED = (("tensor", "worker-2"), ("error", "worker-3"), ("weights", "worker-1"))
# Each holds " the", which is the token that the tokenizer fault adds.
_PROMPTS = (
    "Scientists at the university say",
    "At the end of a long road",
    "When the storm had passed,",
)
_PAUSE_SECONDS = 2
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 60


def demo(
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="A causal language model on Hugging Face, a folder, or `random` for no download.",
        ),
    ] = "distilbert/distilgpt2",
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep serving afterwards, until Ctrl-C.")
    ] = False,
) -> None:
    """Break three local workers in three ways, and find out why."""
    if missing_packages("demo"):
        raise SystemExit(explain_missing("demo"))
    if model.startswith((".", "/", "~")) and not Path(model).is_dir():
        fail(f"--model: there is no folder {model}", Exit.USAGE)
    try:
        with running_fleet() as fleet:
            _run(fleet, Terminal(), model=model, keep=keep)
    except FleetError as error:
        fail(str(error))


def _run(fleet: Fleet, terminal: Terminal, *, model: str, keep: bool) -> None:
    terminal.write(text("1. Three workers and a collector start", "bold"))
    with _waiting(terminal, "starting the collector"):
        endpoint, url = fleet.start_collector()
    workers = [fleet.start_worker(name, model=model, endpoint=endpoint) for name in _WORKERS]
    with _waiting(terminal, f"loading {model}"):
        _await_model(workers, model)
    served = "a random model" if model == "random" else model
    terminal.write(f"   They serve {served} and report to {url}")

    numbers = itertools.count(1)
    terminal.heading("2. They answer requests")
    _serve_prompts(terminal, workers, numbers)

    terminal.heading("3. Each of them breaks")
    for worker in workers:
        worker.send(fault=_WORKERS[worker.name])
        terminal.paragraph(text(f"   {worker.name}  "), text(worker.receive().text, "yellow"))
    terminal.line()
    _serve_prompts(terminal, workers, numbers)

    with _waiting(terminal, "asking the collector"):
        issues = _await_issues(Api(url), workers)
    terminal.heading(f"4. The collector has found {formats.counted(len(issues), 'issue')}")
    for issue in issues:
        _show_issue(terminal, issue)
    if not _complete(issues):
        raise FleetError("a fault went unreported")

    terminal.line()
    if not keep:
        again = "make demo ARGS=--keep" if "MAKELEVEL" in os.environ else "tensortap demo --keep"
        terminal.write(text(f"To look around in the console, run: {again}", "dim"))
        return
    _suggest_commands(terminal, url, issues[0])
    with contextlib.suppress(KeyboardInterrupt):  # Here, that is the normal way to end.
        for prompt in itertools.cycle(_PROMPTS):
            time.sleep(_PAUSE_SECONDS)
            _ask_each(workers, prompt, numbers)


def _waiting(terminal: Terminal, what: str) -> contextlib.AbstractContextManager[object]:
    if terminal.is_terminal:
        return terminal.status(text(f" {what}", "dim"))
    return contextlib.nullcontext()


def _await_model(workers: list[Worker], model: str) -> None:
    for worker in workers:
        if error := worker.receive().error:
            reason = error.strip().partition("\n")[0].rstrip(".")
            raise FleetError(f"cannot load {model}: {reason}. `--model random` needs no download.")


def _ask_each(
    workers: list[Worker], prompt: str, numbers: Iterator[int]
) -> list[tuple[str, str, Reply]]:
    """Send `prompt` to all workers at once. Return each one's name, request id and reply."""
    ids = [f"req-{next(numbers):02}" for _ in workers]
    for worker, request_id in zip(workers, ids, strict=True):
        worker.send(id=request_id, prompt=prompt)
    return [(w.name, request_id, w.receive()) for w, request_id in zip(workers, ids, strict=True)]


def _serve_prompts(terminal: Terminal, workers: list[Worker], numbers: Iterator[int]) -> None:
    """Serve every prompt, and show the answers to the first."""
    rounds = []
    for prompt in _PROMPTS:
        with _waiting(terminal, f"{prompt} ..."):
            rounds.append(_ask_each(workers, prompt, numbers))
    terminal.write(text(f'   "{_PROMPTS[0]} ..."', "dim"))
    for name, request_id, reply in rounds[0]:
        answer = text(reply.error, "red") if reply.error else text(" ".join(reply.text.split()))
        terminal.paragraph(Text.assemble(f"   {name}  ", (f"{request_id}  ", "dim")), answer)


def _await_issues(api: Api, workers: list[Worker]) -> list[Document]:
    """Errors are there after a flush. The comparison of replicas takes a heartbeat or two."""
    _flush(workers)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        issues = [api.get("issues", issue["id"]) for issue in api.get("issues")["issues"]]
        if _complete(issues) or time.monotonic() > deadline:
            return sorted(issues, key=_position)
        time.sleep(_POLL_SECONDS)


def _flush(workers: list[Worker]) -> None:
    for worker in workers:
        worker.send(flush="now")
    for worker in workers:
        if error := worker.receive().error:
            raise FleetError(f"{worker.name}: {error}")


def _culprits(issue: Document) -> list[str]:
    return [entry["value"] for entry in issue["breakdowns"]["worker"]["values"]]


def _complete(issues: list[Document]) -> bool:
    found = {(issue["kind"], worker) for issue in issues for worker in _culprits(issue)}
    return found.issuperset(_EXPECTED)


def _position(issue: Document) -> int:
    key = issue["kind"], _culprits(issue)[0]
    return _EXPECTED.index(key) if key in _EXPECTED else len(_EXPECTED)


def _show_issue(terminal: Terminal, issue: Document) -> None:
    sample = issue["samples"][0]
    where = _culprits(issue)
    if issue["kind"] != "weights":  # whose count is of the checks that noticed, not of failures
        where.append(formats.counted(issue["count"], "step" if sample["anomaly"] else "time"))
    terminal.line()
    terminal.paragraph(text("   ✗ ", "bold red"), text(issue["title"], "bold red"))
    terminal.fields(
        [
            ("worker", ", ".join(where)),
            ("request", ", ".join(sample["request_ids"])),
            ("layer", sample["anomaly"] and sample["anomaly"]["tensor"]),
            ("trace", sample["trace_id"]),
        ],
        indent=5,
    )


def _suggest_commands(terminal: Terminal, url: str, issue: Document) -> None:
    terminal.write(
        text("Still serving, until Ctrl-C. The console is at ", "bold"), text(url, "cyan")
    )
    terminal.write("The first issue's page is ", text(f"{url}/issues/{issue['id']}", "cyan"))
    terminal.heading("Or try these in another terminal:")
    terminal.line()
    commands = [f"export TENSORTAP_URL={url}"]
    if sys.prefix != sys.base_prefix:
        commands.insert(0, f"source {shlex.quote(str(Path(sys.prefix, 'bin', 'activate')))}")
    commands += [
        "tensortap issues",
        f"tensortap issues {issue['id']}",
        f"tensortap trace {issue['samples'][0]['trace_id']}",
        "tensortap tensors --worker worker-1",
        "tensortap workers",
        "tensortap logs --limit 10",
        "tensortap status",
    ]
    for command in commands:
        terminal.write(text(f"   {command}", "cyan"))
