"""The live workers whose own checks are partial or unavailable, which look healthy otherwise."""

from collections import defaultdict

from tensortap_collector.cli import formats
from tensortap_collector.cli.api import Api
from tensortap_collector.cli.doctor.finding import Finding, ok, skipped, warning
from tensortap_collector.cli.workers import impaired

_MOST_WORKERS = 10_000
_MOST_FINDINGS = 10


def check(api: Api) -> list[Finding]:
    """One warning for each service, check and state, the most widespread first."""
    live = api.collect("workers", limit=_MOST_WORKERS, state="live")["workers"]
    if not (reporting := [worker for worker in live if worker.get("checks")]):
        return [skipped("workers", "no live worker reports its checks")]
    reasons: defaultdict[tuple[str, str, str], dict[str, str | None]] = defaultdict(dict)
    for worker in reporting:
        for one in impaired(worker):
            reasons[worker["service"], one["name"], one["state"]][worker["id"]] = one["reason"]
    if not reasons:
        count = formats.plural(len(reporting), "live worker")
        return [ok("workers", f"no check is partial or unavailable on {count}")]

    findings = []
    for key in sorted(reasons, key=lambda key: -len(reasons[key]))[:_MOST_FINDINGS]:
        (service, name, state), (example, reason) = key, next(iter(reasons[key].items()))
        detail = f"{name}: {state} on {formats.plural(len(reasons[key]), 'worker')} of {service}"
        fix = f"Faults there may go unreported. See `tensortap workers {example}`."
        findings.append(warning("workers", f"{detail}: {reason}" if reason else detail, fix=fix))
    return findings
