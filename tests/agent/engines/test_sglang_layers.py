"""Layers as SGLang has them: they return what they add, and keep the residual in the batch."""

from types import SimpleNamespace

import pytest
import torch

from tensortap import testing
from tensortap._core.step import Step
from tensortap.engines.engine import Engine
from tensortap.engines.sglang.scheduler import _layer_outputs


class Owed:
    def __init__(self, value):
        self.contribution = SimpleNamespace(value=value)


class Layer(torch.nn.Linear):
    def forward(self, hidden, batch):
        added = super().forward(batch.residual_stream.residual)
        return Owed(added) if self.is_unsummed else added


class Model(torch.nn.Module):
    def __init__(self, is_unsummed):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer(4, 4) for _ in range(2))
        for layer in self.layers:
            layer.is_unsummed = is_unsummed

    def forward(self, hidden, batch):
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return batch.residual_stream.residual + 1


@pytest.mark.parametrize(
    ("is_unsummed", "compiled"), [(False, False), (True, False), (False, True)]
)
def test_what_a_layer_adds_and_the_residual_are_both_probed(is_unsummed, compiled):
    model, engine = Model(is_unsummed), Engine("sglang", ("tiny", None))
    batch = SimpleNamespace(residual_stream=SimpleNamespace(residual=torch.ones(2, 4)))
    with testing.record() as telemetry, torch.no_grad():
        engine.model_loaded(
            model, layers=["layers"], checksums=False, shard=None, outputs=_layer_outputs
        )
        run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
        engine.begin_step(Step(request_ids=("a", "b"), live_rows=2))
        engine.start_checking()
        run(None, batch)
        engine.end_step()
        engine.close()
        probed = {tensor.name for tensor in telemetry.tensors}
    assert probed == {"layers.0", "layers.0[1]", "layers.1", "layers.1[1]"}
