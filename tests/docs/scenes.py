"""What the examples take for granted: a model, its inputs, and stand-ins for what needs a GPU."""

import contextlib
import sys
from collections import OrderedDict
from types import ModuleType, SimpleNamespace

import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import tensortap as tap

WIDTH = 8


class TinyGpt(nn.Module):
    """Its layers have the names of GPT-2's."""

    def __init__(self):
        super().__init__()
        blocks = (_holding(mlp=_holding(c_fc=nn.Linear(WIDTH, WIDTH))) for _ in range(4))
        self.transformer = _holding(h=nn.Sequential(*blocks))
        self.eval().requires_grad_(False)

    def forward(self, states):
        return self.transformer(states)

    def generate(self, states):
        return [self(states) for _ in range(2)]


def _holding(**children):
    return nn.Sequential(OrderedDict(children))


def with_pytorch(monkeypatch):
    model, batch = TinyGpt(), torch.ones(2, WIDTH)
    finished = iter([False, False, True])
    # There is no CUDA graph on a CPU: its capture does nothing, and its replay calls the model.
    monkeypatch.setattr(torch.cuda, "graph", contextlib.nullcontext)
    return {
        "torch": torch,
        "model": model,
        "load_llama": TinyGpt,
        "new_weights": TinyGpt().state_dict(),
        "inputs": {"states": batch},
        "batch": batch,
        "static_input": batch,
        "logits": batch,
        "request_id": "r1",
        "ids": ["r1", "r2"],
        "graph": SimpleNamespace(replay=lambda: model(batch)),
        "engine": SimpleNamespace(step=lambda: model(batch), finished=lambda: next(finished)),
    }


def with_onnxruntime(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    value = "/encoder/layer.0/output/LayerNorm/Add_1_output_0"
    nodes = [helper.make_node("Relu", ["x"], [value]), helper.make_node("Abs", [value], ["y"])]
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", WIDTH]) for n in "xy")
    graph = helper.make_graph(nodes, "tiny", [x], [y])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "model.onnx")
    session = tap.models.load("other", "model.onnx").instance
    return {"inputs": {"x": torch.ones(2, WIDTH).numpy()}, "session": session}


def with_tensorrt(monkeypatch):
    """The real interfaces, with a runtime and a parser that need no GPU."""
    trt = ModuleType("tensorrt")
    vars(trt).update(vars(pytest.importorskip("tensorrt_lean_bindings")), __name__="tensorrt")
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    from tensortap.integrations import tensorrt as taptrt

    context = SimpleNamespace(execute_v2=lambda _: context.profiler.report_layer_time("conv", 0.1))
    engine = SimpleNamespace(create_execution_context=lambda: context)
    trt.Runtime = lambda _: SimpleNamespace(
        error_recorder=None, deserialize_cuda_engine=lambda _: engine
    )
    trt.OnnxParser = lambda *_: SimpleNamespace(
        clear_errors=lambda: None, parse_from_file=lambda _: False, num_errors=0
    )
    unread = dict.fromkeys(["plan", "bindings", "network"])
    return {"trt": trt, "taptrt": taptrt, "logger": taptrt.Logger(), **unread}
