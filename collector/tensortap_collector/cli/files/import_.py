"""`tensortap import`."""

from pathlib import Path
from typing import Annotated

import typer

from tensortap_collector.cli import options
from tensortap_collector.cli.api import Api
from tensortap_collector.cli.failure import Exit
from tensortap_collector.cli.terminal import Terminal

EXAMPLES = """\
tensortap import incident.jsonl.gz
tensortap import trace.json.gz
tensortap import --service llm onnxruntime_profile_*.json
"""


def import_(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Plain or gzipped. - is standard input.",
            readable=False,  # One unreadable file must not stop the others.
        ),
    ],
    url: options.Url = options.DEFAULT_URL,
    service: Annotated[
        str | None, typer.Option(metavar="NAME", help="Store everything under this service.")
    ] = None,
    max_spans: Annotated[
        int,
        typer.Option(min=1, max=400_000, metavar="N", help="Keep a profile's N longest spans."),
    ] = 50_000,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Store OTLP JSON, or PyTorch and ONNX Runtime profiles.

    It both reads and sends, so with tokens it needs the admin token.
    """
    # Imported late: protobuf and the agent would slow every command's start.
    from tensortap_collector.cli.files.importing import import_file

    api = Api(url, denial="an import both reads and sends, so it needs the admin token")
    terminal = Terminal()
    results = []
    for path in files:
        if result := import_file(api, path, service=service, max_spans=max_spans):
            results.append(result)
            if not as_json:
                terminal.write(str(result))
    if as_json:
        terminal.json({"imports": [result.document() for result in results]})
    if len(results) < len(files) or any(result.problems for result in results):
        raise typer.Exit(Exit.FAILED)
