"""An agent for the benchmarks of `watch`, and the proof that every step was really checked."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensortap as tap
from benchmarks.receiver import receiving
from tensortap_proto import attributes as names


@contextmanager
def checking(steps: int) -> Iterator[None]:
    """Fail unless exactly so many healthy steps reach a receiver."""
    with receiving() as receiver:
        tap.init(service="benchmark", endpoint=receiver.endpoint)
        yield
        tap.shutdown()
    checked = sum(
        attribute.value.int_value
        for span in receiver.spans()
        for attribute in span.attributes
        if attribute.key == names.STEPS
    )
    if checked != steps or tap.counters():
        raise RuntimeError(f"{checked} of {steps} steps were checked; {tap.counters()}")
