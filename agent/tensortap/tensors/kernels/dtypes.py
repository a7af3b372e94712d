"""The element types that a probe can read."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    name: str
    size: int
    largest: float | None = None  # the largest finite value; None for integers

    @property
    def floating(self) -> bool:
        return self.largest is not None


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, 1.7976931348623157e308),
        DType("float32", 4, 3.4028234663852886e38),
        DType("float16", 2, 65504.0),
        DType("bfloat16", 2, 3.3895313892515355e38),
        DType("float8_e4m3fn", 1, 448.0),
        DType("float8_e5m2", 1, 57344.0),
        DType("int64", 8),
        DType("int32", 4),
        DType("int16", 2),
        DType("int8", 1),
        DType("uint8", 1),
        DType("bool", 1),
    )
}
