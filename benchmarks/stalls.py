"""The CPU time that looking for stalls adds, in microseconds."""

import gc
import threading
import time
from collections.abc import Callable

from tensortap._core.stalls import Monitor, StepStalls, monitor
from tensortap._core.step import Step
from tensortap.integrations.process.stalls import GarbageCollection
from tensortap.tensors.step_stacks import StepStacks
from tensortap.tensors.step_stalls import StallSums

ROUNDS, STEPS_IN_TICK = 200, 25


def micros(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    """The median, less that of reading the clock."""

    def median(call: Callable[[], object]) -> float:
        times = []
        for _ in range(ROUNDS):
            before()
            start = time.thread_time_ns()
            call()
            times.append(time.thread_time_ns() - start)
        return sorted(times)[ROUNDS // 2] / 1000

    return median(work) - median(lambda: None)


def main() -> None:
    own, sums, stacks = Monitor(), StallSums(), StepStacks()
    start, steps = own.begin_step(), list[StepStalls | None]()

    def nap() -> None:
        time.sleep(0.002)

    def run_steps() -> None:
        nap()
        steps[:] = [own.end_step(own.begin_step()) for _ in range(STEPS_IN_TICK)]

    def tick() -> None:
        own.tick()
        stacks.sample([Step(thread=threading.get_ident())])
        for step in filter(None, steps):
            sums.add(step, 0.005, on_device=False)

    kept = micros(own.begin_step) + micros(lambda: own.end_step(start))
    print(f"a timed step whose thread keeps its CPU: {kept:.1f}")
    slept = micros(own.begin_step, nap) + micros(lambda: own.end_step(start), nap)
    print(f"a timed step whose thread sleeps before and in it: {slept:.1f}")
    print(f"a tick, with {STEPS_IN_TICK} timed steps and a stack: {micros(tick, run_steps):.0f}")
    plain = micros(lambda: gc.collect(0))
    GarbageCollection().install()
    print(f"a collection: {micros(lambda: gc.collect(0)) - plain:.1f}", end=", and in a tick: ")
    print(f"{micros(monitor.settle, lambda: [gc.collect(0) for _ in range(100)]) / 100:.1f}")


if __name__ == "__main__":
    main()
