"""Real errors from the installed libraries: each cause three times, with other sizes and names."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers
from onnx import TensorProto, helper
from torch import nn, ones


class Values(NamedTuple):
    n: int
    shape: tuple[int, ...]
    name: str
    dtype: torch.dtype


_VALUES = (
    Values(3, (2, 5), "images", torch.float64),
    Values(17, (4, 2, 7), "input_ids", torch.bfloat16),
    Values(250, (2, 3, 2, 11), "past.0.key", torch.float16),
)


def _session(v: Values, operator: str, *, declared: Any = None, constant: Any = None) -> Any:
    constants = [] if constant is None else [helper.make_tensor("c", *constant)]
    inputs = [v.name, *(tensor.name for tensor in constants)]
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, ["out"], name=f"/{v.name}/{operator}_{v.n}")],
        "graph",
        [helper.make_tensor_value_info(v.name, TensorProto.FLOAT, declared)],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)],
        constants,
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _run(v: Values, operator: str, dtype: Any = np.float32, **options: Any) -> Any:
    return _session(v, operator, **options).run(None, {v.name: np.ones(v.shape, dtype)})


def _floats(n: int) -> Any:
    return TensorProto.FLOAT, [n], [1.0] * n


def _integers(*values: int) -> Any:
    return TensorProto.INT64, [len(values)], values


def _gpt2(heads: int = 2, width: int = 8) -> Any:
    config = transformers.GPT2Config(n_layer=1, n_head=heads, n_embd=width)
    return transformers.GPT2LMHeadModel(config)


_CAUSES: dict[str, Callable[[Values], object]] = {
    "view": lambda v: ones(v.shape).view(*v.shape, v.n),
    "cat-sizes": lambda v: torch.cat([ones(2, v.n), ones(2, 1)]),
    "cat-ranks": lambda v: torch.cat([ones(v.shape), ones(v.n)]),
    "stack": lambda v: torch.stack([ones(v.shape), ones(v.n)]),
    "expand": lambda v: ones(v.shape).expand(*v.shape[:-1], v.n),
    "index": lambda v: ones(v.shape)[v.n + 9],
    "mask": lambda v: ones(v.shape)[ones(v.n, dtype=torch.bool)],
    "dimension": lambda v: ones(v.shape).sum(v.n + 4),
    "permute": lambda v: ones(v.shape).permute(0),
    "item": lambda v: ones(v.shape).item(),
    "topk": lambda v: ones(2).topk(v.n),
    "bmm": lambda v: torch.bmm(ones(1, 2, v.n), ones(1, 2, 2)),
    "conv-channels": lambda v: nn.Conv2d(v.n, 2, 1)(ones(1, 1, 4, 4)),
    "conv-dtype": lambda v: nn.Conv2d(1, 2, 1)(ones(1, 1, 4, 4, dtype=v.dtype)),
    "conv-kernel": lambda v: nn.Conv2d(1, 1, v.n)(ones(1, 1, 2, 2)),
    "layer-norm": lambda v: nn.LayerNorm(v.n)(ones(v.shape)),
    "embedding-index": lambda v: nn.Embedding(2, 2)(torch.tensor([v.n])),
    "embedding-dtype": lambda v: nn.Embedding(2, 2)(ones(1, dtype=v.dtype)),
    "cast": lambda v: ones(1, dtype=torch.int64).add_(ones(1, dtype=v.dtype)),
    "multinomial": lambda v: torch.full([v.n], torch.nan).multinomial(1),
    "allocation": lambda v: torch.empty(v.n << 50),
    "state-missing": lambda v: nn.ModuleDict({f"m{v.n}": nn.Linear(1, 1)}).load_state_dict({}),
    "state-unexpected": lambda v: nn.ModuleDict().load_state_dict({v.name: ones(1)}),
    "state-size": lambda v: nn.Linear(1, v.n).load_state_dict(nn.Linear(2, 2).state_dict()),
    "ort-rank": lambda v: _run(v, "Relu", declared=[v.n]),
    "ort-dtype": lambda v: _run(v, "Relu", np.int64 if v.n < 9 else np.float64),
    "ort-missing-input": lambda v: _session(v, "Relu").run(None, {}),
    "ort-output-name": lambda v: _session(v, "Relu").run([f"{v.name}_"], {v.name: [1.0]}),
    "ort-reshape": lambda v: _run(v, "Reshape", constant=_integers(*v.shape, v.n)),
    "ort-gather": lambda v: _run(v, "Gather", constant=_integers(v.n + 9)),
    "ort-expand": lambda v: _run(v, "Expand", constant=_integers(v.n)),
    "ort-matmul": lambda v: _run(v, "MatMul", constant=_floats(v.n)),
    "ort-mul": lambda v: _run(v, "Mul", constant=_floats(v.n)),
    "ort-sub": lambda v: _run(v, "Sub", constant=_floats(v.n)),
    "ort-unknown-foo": lambda v: _session(v, "Foo"),
    "ort-unknown-bar": lambda v: _session(v, "Bar"),
    "ort-add-types": lambda v: _session(v, "Add", constant=_integers(v.n)),
    "heads": lambda v: _gpt2(heads=v.n),
    "model-type": lambda v: transformers.AutoConfig.for_model(v.name),
    "temperature": lambda v: transformers.TemperatureLogitsWarper(-v.n / 2),
    "top-p": lambda v: transformers.TopPLogitsWarper(v.n),
    "numpy-broadcast": lambda v: np.ones(v.shape) + np.ones(v.n),
    "numpy-reshape": lambda v: np.ones(v.n).reshape(v.shape),
    "file": lambda v: Path(f"/nonexistent/{v.name}").read_bytes(),
    "json": lambda v: json.loads(" " * v.n + v.name),
    "decode": lambda v: (b"a" * v.n + bytes([0x80 + v.n % 32])).decode(),
    "int": lambda v: int(v.name),
}


def provoke() -> Iterator[tuple[str, Exception]]:
    for cause, fail in _CAUSES.items():
        for values in _VALUES:
            try:
                fail(values)
            except Exception as error:  # noqa: BLE001
                yield cause, error
            else:
                raise AssertionError(f"{cause} raised nothing")
