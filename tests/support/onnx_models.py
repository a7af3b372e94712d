"""MiniLM and small graphs for ONNX Runtime. Import this before ONNX Runtime itself."""

import functools
import os

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MINILM = "Xenova/all-MiniLM-L6-v2"


@functools.cache
def minilm(file="onnx/model.onnx"):
    return hf_hub_download(MINILM, file)


def tokens(*rows):
    ids = np.array(rows or [[101, 7592, 2088, 102]], np.int64)
    return {"input_ids": ids, "attention_mask": (ids > 0) * 1, "token_type_ids": ids * 0}


def save_spoiled_minilm(path, token):
    """Save a MiniLM in which one token's embedding has a NaN."""
    model = onnx.load(minilm())
    (table,) = (one for one in model.graph.initializer if "word_embeddings" in one.name)
    weights = numpy_helper.to_array(table).copy()
    weights[token, 3] = np.nan
    table.CopyFrom(numpy_helper.from_array(weights, table.name))
    onnx.save(model, path)
    return path


def save_graph(path, nodes=None, *, unused=False, **options):
    """By default: y = abs(log(x @ identity)), and z = -x. So x <= 0 is an anomaly."""
    nodes = nodes or [
        helper.make_node("MatMul", ["x", "weight"], ["product"], "multiply"),
        helper.make_node("Log", ["product"], ["logarithm"], "log"),
        helper.make_node("Abs", ["logarithm"], ["y"], "abs"),
    ]
    weights = [numpy_helper.from_array(np.eye(32, dtype=np.float32), "weight")]
    weights += [numpy_helper.from_array(np.ones(1, np.float32), "unused")] * unused
    x, y, z = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", 32]) for n in "xyz")
    nodes = [*nodes, helper.make_node("Neg", ["x"], ["z"], "neg")]
    graph = helper.make_graph(nodes, "small", [x], [y, z], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path, **options)
    return path


def rows(*values):
    return {"x": np.array([[value] * 32 for value in values], np.float32)}
