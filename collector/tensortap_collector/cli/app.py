"""The commands, in the order that `tensortap --help` lists them."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import typer

from tensortap_collector.cli import (
    compare,
    find,
    issues,
    live_settings,
    logs,
    models,
    replicas,
    requests,
    run,
    serve,
    status,
    tensors,
    trace,
    workers,
)
from tensortap_collector.cli.credentials import with_credentials
from tensortap_collector.cli.demo import command as demo
from tensortap_collector.cli.doctor import command as doctor
from tensortap_collector.cli.failure import reporting
from tensortap_collector.cli.files import commands as files
from tensortap_proto import __version__


def _examples(lines: str) -> str:
    return f"\b\nExamples:\n{textwrap.indent(lines, '  ')}"  # \b keeps the lines as they are


app = typer.Typer(
    help="Which request, which layer, which GPU: telemetry for inference fleets.",
    epilog=_examples("tensortap demo\ntensortap collector\ntensortap issues --service llm"),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, such as a password.
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tensortap {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


for command, examples in (
    (demo.demo, demo.EXAMPLES),
    (serve.collector, serve.COLLECTOR_EXAMPLES),
    (serve.relay, serve.RELAY_EXAMPLES),
    (status.status, status.STATUS_EXAMPLES),
    (status.parked, status.PARKED_EXAMPLES),
    (issues.issues, issues.EXAMPLES),
    (issues.resolve, issues.RESOLVE_EXAMPLES),
    (issues.mute, issues.MUTE_EXAMPLES),
    (issues.reopen, issues.REOPEN_EXAMPLES),
    (find.find, find.EXAMPLES),
    (requests.request, requests.REQUEST_EXAMPLES),
    (requests.requests, requests.REQUESTS_EXAMPLES),
    (logs.logs, logs.EXAMPLES),
    (trace.trace, trace.EXAMPLES),
    (tensors.tensors, tensors.EXAMPLES),
    (replicas.replicas, replicas.EXAMPLES),
    (workers.workers, workers.EXAMPLES),
    (models.models, models.EXAMPLES),
    (compare.compare, compare.EXAMPLES),
    (live_settings.settings, live_settings.SETTINGS_EXAMPLES),
    (live_settings.set_, live_settings.SET_EXAMPLES),
    (live_settings.unset, live_settings.UNSET_EXAMPLES),
    (files.export, files.EXPORT_EXAMPLES),
    (files.import_, files.IMPORT_EXAMPLES),
):
    reaches_collector = "url" in inspect.signature(command).parameters
    app.command(command.__name__.rstrip("_"), epilog=_examples(examples))(
        reporting(with_credentials(command) if reaches_collector else command)
    )


def _add_standalone(command: Callable[[Sequence[str]], NoReturn], summary: str) -> None:
    """It parses its own options, because it also has to work without Typer."""

    @app.command(
        command.__name__,
        help=summary,
        add_help_option=False,
        context_settings={
            "allow_extra_args": True,
            "allow_interspersed_args": False,
            "ignore_unknown_options": True,
        },
    )
    def hand_over(context: typer.Context) -> None:
        command(context.args)


_add_standalone(run.run, run.SUMMARY)
_add_standalone(doctor.doctor, doctor.SUMMARY)
