"""`tensortap import`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tensortap.delivery.attributes import Limits
from tensortap.delivery.encoding import Envelope, SpanEncoder
from tensortap.delivery.transport import read_response
from tensortap.profiler.chrome_trace import ProfileError
from tensortap.profiler.span import FullSpan
from tensortap_collector.cli import options
from tensortap_collector.cli.api import Api
from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.cli.profile_file import ProfileTrace, read_trace
from tensortap_collector.cli.terminal import Terminal, printable

EXAMPLES = """\
tensortap import trace.json.gz
tensortap import --service llm onnxruntime_profile_*.json
"""

_BATCH = 500  # spans, so that a batch of the largest ones stays under 3 MiB
_LIMITS = Limits(count=128, length=512)


def import_(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Profiles, as .json or .json.gz.")
    ],
    url: options.Url = options.DEFAULT_URL,
    service: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The service to show. Else pytorch or onnxruntime."),
    ] = None,
    max_spans: Annotated[
        int,
        typer.Option(min=1, max=400_000, metavar="N", help="Keep a profile's N longest spans."),
    ] = 50_000,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Store profiles of PyTorch or ONNX Runtime as traces.

    It both reads and sends, so with tokens it needs the admin token.
    """
    api, terminal = Api(url), Terminal()
    results = []
    for path in files:
        try:
            trace = read_trace(path, service=service, max_spans=max_spans)
        except (ProfileError, OSError) as error:
            _note(path, getattr(error, "strerror", None) or str(error))
            continue
        sent = _store(api, trace)
        results.append(
            {
                "file": str(path),
                "trace_id": trace.id,
                "spans": len(trace.spans),
                "dropped": trace.dropped,
                "sent": sent,
            }
        )
        if not as_json:
            outcome = "" if sent else ", already stored"
            terminal.write(f"{trace.id}  {len(trace.spans):,} spans{outcome}  {path}")
        if trace.dropped:
            _note(path, f"left out the {trace.dropped:,} shortest spans; see --max-spans")
    if as_json:
        terminal.json({"imports": results})
    if len(results) < len(files):
        raise typer.Exit(Exit.FAILED)


def _note(path: Path, message: str) -> None:
    print(printable(f"tensortap: {path}: {message}"), file=sys.stderr)


def _store(api: Api, trace: ProfileTrace) -> int:
    """Send the spans that the collector lacks, and return how many those were."""
    api.get("status")  # Its messages explain a wrong URL.
    # Batches are known again only by their bytes, which another version or file name changes.
    stored = api.span_ids(trace.id)
    missing = [span for span in trace.spans if span.span_id.hex() not in stored]
    for start in range(0, len(missing), _BATCH):
        _send(api, trace, missing[start : start + _BATCH])
    return len(missing)


def _send(api: Api, trace: ProfileTrace, spans: Sequence[FullSpan]) -> None:
    encoded = SpanEncoder(_LIMITS, _LIMITS, lambda: None).encode(spans)
    request = Envelope(trace.resource).wrap(encoded, sum(map(len, encoded)))
    accepted = read_response(api.send_spans(request))
    if accepted.rejected:
        fail(f"the collector rejected {accepted.rejected:,} spans: {accepted.reason}")
