"""Shapes and dtypes, spelled one way whichever runtime they come from."""

import numbers
import re
from collections.abc import Iterable

# By their numbers in ONNX's TensorProto.DataType.
_ONNX = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"),
    *("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu"),
)
_SPELLINGS = {name.replace("_", ""): name for name in _ONNX} | {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp4": "float4_e2m1fn",
    "float4e2m1": "float4_e2m1fn",
    "e8m0": "float8_e8m0fnu",
    "float8e8m0": "float8_e8m0fnu",
}
_WRAPPING = re.compile(r"^(?:torch\.|DataType\.|tensor\((?=\w+\)$))(\w+)\)?$")


def format_shape(shape: Iterable[object]) -> str:
    """Return a shape as `[batch, 3, ?, 224]`. None and negative sizes are unknown."""
    return f"[{', '.join(map(_dimension, shape))}]"


def format_dtype(dtype: object) -> str:
    """Return a name such as `float8_e4m3fn` or `int4`.

    This takes a dtype of torch, NumPy or TensorRT, ONNX's number for one, or ONNX Runtime's text.
    """
    if isinstance(dtype, numbers.Integral):
        return _ONNX[int(dtype)] if 0 <= int(dtype) < len(_ONNX) else f"ONNX type {dtype}"
    if dtype is float:
        return "float64"
    name = _WRAPPING.sub(r"\1", dtype.__name__ if isinstance(dtype, type) else str(dtype)).lower()
    return _SPELLINGS.get(name, name)


def _dimension(size: object) -> str:
    if size is None or size == "" or (isinstance(size, numbers.Integral) and int(size) < 0):
        return "?"
    return str(size)
