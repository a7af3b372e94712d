"""Small models to break, and ways to read what the agent said about them."""

import contextlib
import functools
import threading
from dataclasses import dataclass

import torch
from torch import nn

import tensortap as tap
from tensortap.tensors.checksums.schedule import ChecksumSchedule
from tensortap_proto import attributes as names
from tensortap_proto import fleet_pb2
from tests.support.otlp_sink import attributes

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(WIDTH, 2 * WIDTH), nn.LeakyReLU(inplace=True)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def net():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def batch(rows=4, *, nan_rows=(), device="cpu"):
    x = torch.randn(rows, WIDTH)
    x[list(nan_rows), 3] = torch.nan
    return x.to(device)


@contextlib.contextmanager
def corrupted(model, parameter, value=torch.nan):
    weight = model.get_parameter(parameter).data
    kept = weight.clone()
    weight[1, 2].fill_(value)
    yield
    weight.copy_(kept)


def flip(weight, bit=0):
    """Flip one bit of the first element, behind torch's back."""
    weight.data.view(torch.uint8)[(0,) * weight.dim()] ^= 1 << bit


def read_only_in_steps(monkeypatch):
    """Steps skip their slices while the agent's thread is in one, for as long as that may stall."""
    usual = ChecksumSchedule.slice

    @functools.wraps(usual)
    def unless_in_background(*arguments, **options):
        if threading.current_thread().name != "tensortap":
            usual(*arguments, **options)

    monkeypatch.setattr(ChecksumSchedule, "slice", unless_in_background)


def described(watch, sent=()):
    """What a heartbeat would say of it."""
    model = fleet_pb2.Model()
    watch._runner.describe(model, sent=sent)
    return model


def changed_weights(sink):
    assert tap.flush(timeout=20)
    found = map(attributes, sink.logs)
    return [one[names.ISSUE_TENSOR] for one in found if one.get(names.ISSUE_KIND) == "weights"]


def hooks_on(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@dataclass
class Summary:
    span: object
    attributes: dict
    tensors: dict  # by name, in order: the statistics by their short names


def summaries(sink, *, anomalous=False):
    assert tap.flush(timeout=20)
    found = []
    for span in sorted(sink.named("tensor.stats"), key=lambda span: span.end_time_unix_nano):
        if (names.ANOMALY_KIND in attributes(span)) == anomalous:
            tensors = {
                event.name: {key.split(".")[-1]: value for key, value in attributes(event).items()}
                for event in span.events
            }
            found.append(Summary(span, attributes(span), tensors))
    return found


def anomalies(sink):
    return summaries(sink, anomalous=True)


def titles(sink):
    return [anomaly.span.status.message for anomaly in anomalies(sink)]
