"""`tensortap doctor`: what would keep telemetry from flowing here, and how to fix it."""

import enum
from dataclasses import dataclass


class Verdict(enum.StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of a check. No text holds a secret, since people paste it into tickets."""

    check: str
    status: Verdict
    detail: str
    fix: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, Verdict.OK, detail)


def skipped(check: str, detail: str) -> Finding:
    return Finding(check, Verdict.SKIPPED, detail)


def warning(check: str, detail: str, *, fix: str) -> Finding:
    return Finding(check, Verdict.WARNING, detail, fix)


def failed(check: str, detail: str, *, fix: str) -> Finding:
    return Finding(check, Verdict.FAILED, detail, fix)
