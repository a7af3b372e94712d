"""What keeping the last steps costs a step, in CPU time, with the ring mapped from a file."""

import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from tensortap._core.step import Step
from tensortap._core.step_log import StepLog
from tensortap._delivery.spool import step_ring

_STEPS, _ROUNDS = 2000, 9
_STEP_NS = 5_000_000  # which sets how often memory is read


def _steps(requests: int, new_every: int, first: int) -> Iterator[Step]:
    """A batch that has not changed is the same tuple, as in vLLM's plugin."""
    ids = tuple(f"chatcmpl-{uuid.uuid4().hex}" for _ in range(requests))
    for number in range(first, first + _STEPS):
        if number % new_every == 0:
            ids = (*ids[1:], f"chatcmpl-{uuid.uuid4().hex}")
        step = Step(request_ids=ids, phase="decode", load=requests, model=("m", None))
        step.id, step.start_ns, step.end_ns = number, number * _STEP_NS, (number + 1) * _STEP_NS
        yield step


def _microseconds(log: StepLog, requests: int, new_every: int) -> float:
    rounds = []
    for number in range(_ROUNDS):
        steps = list(_steps(requests, new_every, number * _STEPS))
        began = time.thread_time()
        for step in steps:
            log.begin(step)
            log.update(step)
            log.end(step, str)
        rounds.append((time.thread_time() - began) / _STEPS * 1e6)
    return statistics.median(rounds)


def main() -> None:
    print("requests, a new one every N steps: microseconds a step")
    for requests, new_every in ((1, _STEPS), (1, 1), (256, _STEPS), (256, 10), (256, 1)):
        with tempfile.TemporaryDirectory() as directory:
            log = StepLog()
            log.share = lambda: step_ring.mapped(Path(directory, "steps"))
            print(f"{requests}, {new_every}: {_microseconds(log, requests, new_every):.1f}")


if __name__ == "__main__":
    main()
