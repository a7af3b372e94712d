"""A canary between steps on a real GPU."""

import math

import torch

import tensortap as tap
from tensortap.tensors.canary import pace
from tensortap_proto.canaries import distance, read_runs
from tests.tensors.models import batch, described, net


def test_a_round_never_waits_and_agrees_with_the_cpu(agent, monkeypatch):
    monkeypatch.setattr(pace, "SHARE", math.inf)
    monkeypatch.setattr(pace, "SHORTEST_PAUSE", 0)
    on_cpu, model, given = net(), net().cuda(), batch()
    fixed = given.cuda()
    with tap.watch(on_cpu, canary=lambda: on_cpu(given)) as watch:
        expected = described(watch).canary
    with tap.watch(model, canary=lambda: model(fixed)) as watch:
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(fixed)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        watch._runner.canary.poll()
        found = described(watch).canary
    ours, theirs = read_runs(found)[-1], read_runs(expected)[-1]
    assert (ours.number, found.input) == (4, expected.input)
    assert distance(ours.sketches["output"], theirs.sketches["output"]) < 1e-4
