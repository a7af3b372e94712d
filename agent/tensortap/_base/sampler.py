"""Head sampling: which ordinary traces are kept. The tail sampler adds failed and slow ones."""

from dataclasses import dataclass

_LOW_BITS = (1 << 64) - 1


@dataclass(frozen=True, slots=True)
class Sampler:
    """OpenTelemetry's six standard samplers, deciding as its Python SDK does."""

    ratio: float = 1.0
    parent_based: bool = True

    def keeps(self, trace_id: int, parent_sampled: bool | None = None) -> bool:
        if self.parent_based and parent_sampled is not None:
            return parent_sampled
        return trace_id & _LOW_BITS < round(self.ratio * (_LOW_BITS + 1))
