"""`tensortap doctor`. It runs in a worker's environment, so it needs no extra."""

import argparse
import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from tensortap_collector.cli.doctor import Finding, Verdict, skipped
from tensortap_collector.cli.environment import missing_packages
from tensortap_collector.formats import printable

SUMMARY = "Check this machine's setup, and say how to fix what is wrong."
_EXAMPLES = """\
Examples:
  tensortap doctor
  tensortap doctor --endpoint collector:4317 endpoint tls token
  tensortap doctor --config collector.toml config redis
  tensortap doctor --json
"""
CHECKS = {
    "settings": "invalid or unknown variables",
    "endpoint": "a receiver that cannot be reached",
    "tls": "TLS on one side only, or a bad certificate",
    "token": "a missing or wrong token",
    "spool": "an unusable folder, or batches that have waited long",
    "config": "mistakes in a collector's settings",
    "api": "a collector that does not answer queries",
    "workers": "workers whose checks do not all run",
    "redis": "a Redis that is away, too old or may lose data",
    "gpu": "trouble with NVML or a GPU",
    "triton": "a GPU probe that cannot be compiled",
    "vllm": "a plugin that is off, or does not fit the release",
    "sglang": "the same for SGLang",
}
_COLOURS = {Verdict.OK: 32, Verdict.SKIPPED: 2, Verdict.WARNING: 33, Verdict.FAILED: 31}


def doctor(arguments: Sequence[str]) -> NoReturn:
    parser = make_parser()
    options = parser.parse_intermixed_args(arguments)
    for name in set(options.checks) - set(CHECKS):
        parser.error(f"there is no check {name!r}; choose from {', '.join(CHECKS)}")
    if not 0 < options.timeout <= 600:
        parser.error("--timeout must be above 0 and at most 600")
    wanted = options.checks or CHECKS
    findings = []
    for finding in _examine(options, wanted):
        # A failure that kept a wanted check from running must not pass for success.
        if finding.check in wanted or finding.status is Verdict.FAILED:
            findings.append(finding)
            if not options.json:
                _show(finding)
    counts = Counter(finding.status for finding in findings)
    if options.json:
        checks = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"ok": not counts[Verdict.FAILED], "checks": checks}, indent=2))
    else:
        print("\n" + ", ".join(f"{each}: {counts[each]}" for each in Verdict if counts[each]))
    sys.stdout.flush()
    sys.exit(1 if counts[Verdict.FAILED] else 0)


def _examine(options: argparse.Namespace, wanted: Collection[str]) -> Iterator[Finding]:
    def wants(*checks: str) -> list[str]:
        return [check for check in checks if check in wanted]

    if wants("settings", "endpoint", "tls", "token", "spool"):
        from tensortap_collector.cli.doctor import agent

        yield from agent.check(wanted, endpoint=options.endpoint, timeout=options.timeout)
    if missing_packages("collector"):
        for check in wants("config", "api", "workers", "redis"):
            yield skipped(check, "this check needs the collector extra")
    elif wants("config", "api", "workers", "redis"):
        from tensortap_collector.cli.doctor import collector

        yield from collector.check(
            wanted,
            url=options.url or os.getenv("TENSORTAP_URL"),
            sends_elsewhere=bool(options.endpoint or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")),
            config=options.config,
            redis=options.redis,
            timeout=options.timeout,
        )
    if wants("gpu", "triton"):
        from tensortap_collector.cli.doctor import gpu

        findings, has_gpu = gpu.check_gpus(timeout=options.timeout)
        yield from findings
        if wants("triton"):
            yield gpu.check_triton(has_gpu=has_gpu)
    for engine in wants("vllm", "sglang"):
        from tensortap_collector.cli.doctor import engines

        yield from engines.check(engine)


def _show(finding: Finding) -> None:
    status = f"{finding.status:9}"
    if sys.stdout.isatty() and not os.getenv("NO_COLOR"):
        status = f"\x1b[{_COLOURS[finding.status]}m{status}\x1b[0m"
    print(f"{status}{finding.check:10}{printable(finding.detail)}", flush=True)
    if finding.fix:
        print(f"{'':9}{'fix:':10}{printable(finding.fix)}", flush=True)


def make_parser() -> argparse.ArgumentParser:
    checks = "".join(f"  {name:10}{finds}\n" for name, finds in CHECKS.items())
    parser = argparse.ArgumentParser(
        prog="tensortap doctor",
        usage="%(prog)s [OPTIONS] [CHECK]...",
        description=f"{SUMMARY}\nRun it with the worker's Python, user and variables.",
        epilog=f"Checks, and what they find:\n{checks}\n{_EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("checks", nargs="*", metavar="[CHECK]...", help="Run only these checks.")
    add(
        "--endpoint",
        metavar="HOST:PORT",
        help="Where workers send. Else OTEL_EXPORTER_OTLP_ENDPOINT, else 127.0.0.1:4317.",
    )
    add("--url", help="The collector's HTTP port. Else TENSORTAP_URL, else http://127.0.0.1:4318.")
    add("--config", type=Path, metavar="FILE.toml", help="A collector's settings, to check.")
    add("--redis", metavar="URL", help="Check this Redis. Else TENSORTAP_REDIS, or the file's.")
    add(
        "--timeout",
        type=float,
        default=5,
        metavar="SECONDS",
        help="How long to wait for each answer. [default: 5]",
    )
    add("--json", action="store_true", help="Print JSON: ok, and checks with detail and fix.")
    return parser
