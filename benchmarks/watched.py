"""The proof, for the benchmarks of `watch`, that every step was really checked."""

from benchmarks.receiver import Receiver
from tensortap_proto import attributes as names


def require_checked(receiver: Receiver, steps: int) -> None:
    """Fail unless exactly so many healthy steps reached the receiver."""
    checked = sum(
        attribute.value.int_value
        for span in receiver.spans()
        for attribute in span.attributes
        if attribute.key == names.STEPS
    )
    if checked != steps:
        raise RuntimeError(f"{checked} of {steps} steps were checked")
