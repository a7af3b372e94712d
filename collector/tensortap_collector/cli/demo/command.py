"""The demo's story: healthy requests, five faults in two acts, and what the collector found."""

import contextlib
import itertools
import os
import shlex
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.text import Text

from tensortap_collector import issue_words
from tensortap_collector.cli.client import Api, Document
from tensortap_collector.cli.demo.fleet import Fleet, FleetError, Reply, Worker, running_fleet
from tensortap_collector.cli.environment import explain_missing, missing_packages
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.output import Terminal, text
from tensortap_proto.issue_kinds import IssueKind

EXAMPLES = """\
tensortap demo
tensortap demo --model random --keep
tensortap demo --model ./my-causal-lm
"""


class _Fault(NamedTuple):
    worker: str
    name: str  # in `tensortap.demo_worker`
    kind: IssueKind  # of the issue that should name the worker


_WORKERS = ("worker-1", "worker-2", "worker-3")
# These come first, while a majority has equal weights for the canaries' vote, and sound steps.
_QUIET_FAULTS = (
    _Fault("worker-1", "slow", IssueKind.SLOW),
    _Fault("worker-3", "kernel", IssueKind.CANARY),
)
# The NaN also changes a checksum, which is another issue once the worker has read that weight.
_LATER_FAULTS = (
    _Fault("worker-1", "bit", IssueKind.WEIGHTS),
    _Fault("worker-2", "weight", IssueKind.TENSOR),
    _Fault("worker-3", "tokenizer", IssueKind.ERROR),
)
# Those with " the" fail after the tokenizer fault. The last keeps that worker's steps coming.
_PROMPTS = (
    "Scientists at the university say",
    "At the end of a long road",
    "When a storm has passed,",
)
_PATIENCE_SECONDS = 60


class _Traffic:
    """Numbers the requests, and sends each prompt to all workers at once."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        self.workers = {worker.name: worker for worker in workers}
        self._numbers = itertools.count(1)
        self._prompts = itertools.cycle(_PROMPTS)

    def ask_each(self, prompt: str = "") -> list[tuple[str, str, Reply]]:
        """Return each worker's name, request id and reply. The default is the next prompt."""
        prompt = prompt or next(self._prompts)
        ids = {name: f"req-{next(self._numbers):02}" for name in self.workers}
        for name, worker in self.workers.items():
            worker.send(id=ids[name], prompt=prompt)
        return [(name, ids[name], worker.receive()) for name, worker in self.workers.items()]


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
    """Break three local workers in five ways, and find out why.

    The faults are slow steps, a wrong kernel, a flipped bit, a NaN and an exception. It ignores
    OTEL_* and TENSORTAP_* variables, and leaves no process or data behind.
    """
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
    terminal.write(text("   Their steps are paced, as if each had a GPU to itself.", "dim"))

    traffic, api = _Traffic(workers), Api(url)
    terminal.heading("2. They answer requests")
    _show_answers(terminal, traffic)

    terminal.heading("3. One turns slow and one goes wrong, and neither raises an error")
    _plant(terminal, traffic, _QUIET_FAULTS)
    terminal.heading("4. The collector compares the replicas, which takes about 20 seconds")
    found = _find(terminal, traffic, api, _QUIET_FAULTS)

    terminal.heading("5. Then each of them breaks")
    _plant(terminal, traffic, _LATER_FAULTS)
    terminal.heading("6. The collector names those faults too")
    found |= _find(terminal, traffic, api, _LATER_FAULTS)
    _show_the_rest(terminal, api, found.values())

    planted = len(_QUIET_FAULTS + _LATER_FAULTS)
    terminal.heading(f"It found {len(found)} of the {planted} faults.")
    if keep:
        _suggest_commands(terminal, url, found)
        with contextlib.suppress(KeyboardInterrupt):  # Here, that is the normal way to end.
            while True:
                traffic.ask_each()
    else:
        again = "make demo ARGS=--keep" if "MAKELEVEL" in os.environ else "tensortap demo --keep"
        terminal.write(text(f"To look around in the console, run: {again}", "dim"))
    if len(found) < planted:
        raise FleetError("a fault went unreported")


def _waiting(terminal: Terminal, what: str) -> contextlib.AbstractContextManager[object]:
    if terminal.is_terminal:
        return terminal.status(text(f" {what}", "dim"))
    return contextlib.nullcontext()


def _await_model(workers: list[Worker], model: str) -> None:
    for worker in workers:
        if error := worker.receive().error:
            reason = error.strip().partition("\n")[0].rstrip(".")
            raise FleetError(f"cannot load {model}: {reason}. `--model random` needs no download.")


def _show_answers(terminal: Terminal, traffic: _Traffic) -> None:
    terminal.write(text(f'   "{_PROMPTS[0]} ..."', "dim"))
    with _waiting(terminal, "generating"):
        replies = traffic.ask_each(_PROMPTS[0])
    for name, request_id, reply in replies:
        answer = text(reply.error, "red") if reply.error else text(" ".join(reply.text.split()))
        terminal.paragraph(Text.assemble(f"   {name}  ", (f"{request_id}  ", "dim")), answer)


def _plant(terminal: Terminal, traffic: _Traffic, faults: Sequence[_Fault]) -> None:
    for fault in faults:
        worker = traffic.workers[fault.worker]
        worker.send(fault=fault.name)
        terminal.paragraph(text(f"   {worker.name}  "), text(worker.receive().text, "yellow"))
    terminal.line()
    _show_answers(terminal, traffic)


def _find(
    terminal: Terminal, traffic: _Traffic, api: Api, faults: Sequence[_Fault]
) -> dict[_Fault, Document]:
    """Serve on, and show each fault's issue as it comes. The collector is told of none."""
    _flush(traffic.workers.values())
    started, found = time.monotonic(), dict[_Fault, Document]()
    while True:
        for issue, fault in itertools.product(_issues(api), faults):
            if issue["kind"] == fault.kind and fault.worker in _culprits(issue):
                if fault not in found:
                    _show_issue(terminal, issue, fault.worker)
                found.setdefault(fault, issue)
        if len(found) == len(faults) or time.monotonic() - started > _PATIENCE_SECONDS:
            break
        with _waiting(terminal, "serving more requests"):
            traffic.ask_each()
    for fault in (fault for fault in faults if fault not in found):
        missed = f"Not found: no {fault.kind} issue named {fault.worker} in {_PATIENCE_SECONDS} s."
        if fault.kind is IssueKind.SLOW:
            missed += " A busy machine or a large model may leave too few steps to compare."
        terminal.line()
        terminal.paragraph(text("   ? ", "bold yellow"), text(missed, "bold yellow"))
    return found


def _flush(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.send(flush="now")
        if error := worker.receive().error:
            raise FleetError(f"{worker.name}: {error}")


def _issues(api: Api) -> list[Document]:
    return [api.get("issues", issue["id"]) for issue in api.get("issues")["issues"]]


def _culprits(issue: Document) -> list[str]:
    return [entry["value"] for entry in issue["breakdowns"]["worker"]["values"]]


def _show_the_rest(terminal: Terminal, api: Api, shown: Iterable[Document]) -> None:
    """Whatever else the collector says, so that the demo hides nothing."""
    known = {issue["id"]: _culprits(issue) for issue in shown}
    for issue in _issues(api):
        if more := [one for one in _culprits(issue) if one not in known.get(issue["id"], ())]:
            terminal.line()
            also = f"It also reports, of {' and '.join(more)}: {issue['title']}"
            terminal.paragraph(text("   "), text(also))
            _explain_unplanned(terminal, issue, more)


def _explain_unplanned(terminal: Terminal, issue: Document, workers: Sequence[str]) -> None:
    slowed = {fault.worker for fault in _QUIET_FAULTS if fault.kind is IssueKind.SLOW}
    if issue["kind"] == IssueKind.SLOW and (others := sorted(set(workers) - slowed)):
        note = f"The demo did not slow {' or '.join(others)}. Other work on this machine can."
        terminal.paragraph(text("     "), text(note, "dim"))


def _show_issue(terminal: Terminal, issue: Document, worker: str) -> None:
    samples = issue["samples"]
    sample = next((one for one in samples if one["worker"] == worker), samples[0])
    terminal.line()
    terminal.paragraph(text("   ✗ ", "bold red"), text(issue["title"], "bold red"))
    fields = {
        "worker": ", ".join(_culprits(issue)),
        "request": ", ".join(sample["request_ids"]),
        "layer": issue["kind"] != IssueKind.WEIGHTS and sample["tensor"],
        "evidence": issue_words.evidence(issue, sample),
        "mostly in": issue["kind"] == IssueKind.SLOW and _innermost_frame(sample["stack"] or ""),
    }
    for label, value in fields.items():
        if value:
            terminal.paragraph(text(f"     {label:11}", "dim"), text(value))
    _explain_unplanned(terminal, issue, _culprits(issue))


def _innermost_frame(stacks: str) -> str:
    """Of the first stack, which is the commonest. Each has a title, and then indented frames."""
    frames = itertools.takewhile(lambda line: line.startswith(" "), stacks.splitlines()[1:])
    return ["", *frames][-1].strip()


def _suggest_commands(terminal: Terminal, url: str, found: Mapping[_Fault, Document]) -> None:
    terminal.write(
        text("Still serving, until Ctrl-C. The console is at ", "bold"), text(url, "cyan")
    )
    about_the_nan = []
    for issue in (issue for fault, issue in found.items() if fault.kind is IssueKind.TENSOR):
        terminal.write("The NaN's page is ", text(f"{url}/issues/{issue['id']}", "cyan"))
        about_the_nan.append(f"tensortap issues {issue['id']}")
        about_the_nan += [f"tensortap request {one}" for one in issue["samples"][0]["request_ids"]]
    terminal.heading("Or try these in another terminal:")
    terminal.line()
    commands = [f"export TENSORTAP_URL={url}"]
    if sys.prefix != sys.base_prefix:
        commands.insert(0, f"source {shlex.quote(str(Path(sys.prefix, 'bin', 'activate')))}")
    commands += [
        "tensortap issues",
        *about_the_nan,
        "tensortap replicas",
        "tensortap tensors --worker worker-1",
        "tensortap workers worker-1",
        "tensortap logs --limit 10",
        "tensortap status",
    ]
    for command in commands:
        terminal.write(text(f"   {command}", "cyan"))
