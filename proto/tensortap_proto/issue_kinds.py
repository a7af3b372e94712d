"""The kinds of issue. Their values are sent, stored and shown in the API, so they never change."""

import enum


class IssueKind(enum.StrEnum):
    ERROR = "error"  # an exception, an error log, a failed span or a `Status`
    TENSOR = "tensor"  # NaN, Inf, zeros or runaway values in a watched tensor
    STUCK = "stuck"  # a step that does not end
    VANISHED = "vanished"  # a worker that went silent without saying goodbye
    CRASH = "crash"  # a process that died of a fatal signal
    WEIGHTS = "weights"  # parameters that changed, or that differ from the peers'
    DIVERGENCE = "divergence"  # a layer whose statistics differ from the peers'
    CANARY = "canary"  # a fixed input whose result is wrong
    OUTPUT = "output"  # answers that degenerate far more often than they should
    SLOW = "slow"  # steps that take longer than they should at their load


# The kinds that a check concludes about one worker. An error record may name one as its kind.
VERDICTS = frozenset(IssueKind) - {IssueKind.ERROR, IssueKind.TENSOR}
