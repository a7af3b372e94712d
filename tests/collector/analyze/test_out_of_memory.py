"""Which cause an OOM's evidence supports, and that sound evidence supports none."""

import random

import pytest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from tensortap_collector.analyze.last_steps import explain, read
from tensortap_proto.stored_pb2 import LastStep, LastSteps, OutOfMemory

GIB = 1 << 30


def causes(*, levels=(), largest=None, steps=(), processes=(), source=OutOfMemory.GPU, **gib):
    figures = {"requested": 1, "capacity": 80, "allocated": 70, "unused": 0.5} | gib
    found = LastSteps(
        steps=steps,
        marks=[
            LastSteps.Mark(gpu_bytes=int(level * GIB), largest=largest[at] if largest else 100)
            for at, level in enumerate(levels)
        ],
        out_of_memory=OutOfMemory(
            source=source,
            gpu_processes=[{"used_bytes": used * GIB, "own": own} for used, own in processes],
            **{f"{name}_bytes": int(value * GIB) for name, value in figures.items()},
        ),
    )
    explained = explain(found, 60 * 10**6)
    assert ("does not tell" in explained.sentence) == (not explained.causes)
    return explained.causes


def step(load, *, state=LastStep.OPEN, earlier=50):
    return [LastStep(state=state, load=load, earlier_steps=earlier, largest_earlier=100)]


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        ({"levels": range(40, 70)}, ["leak"]),
        ({"levels": [40] * 22 + list(range(40, 70, 3))}, ["leak"]),
        ({"levels": range(40, 70), "requested": 500}, []),
        ({"levels": range(40, 70), "largest": range(100, 3100, 100)}, []),
        ({"levels": [10, 30, 50, 60] + [70] * 20}, []),
        ({"levels": [40] * 20 + [70] * 10}, []),
        ({"steps": step(400)}, ["outsized_batch"]),
        ({"steps": step(120)}, []),
        ({"steps": step(400, earlier=1)}, []),
        ({"steps": step(400, state=LastStep.FAILED)}, []),  # a minute before this error
        ({"allocated": 55, "unused": 22}, ["fragmentation"]),
        ({"allocated": 55, "unused": 22, "requested": 30}, []),
        ({"unused": 2}, []),
        ({"processes": [(50, False), (29, True)], "allocated": 28}, ["neighbour"]),
        ({"processes": [(50, False), (29, False)], "allocated": 48}, ["neighbour"]),
        ({"processes": [(79, False)]}, []),
        ({"processes": [(78, True), (1, False)]}, []),
        ({"processes": [(60, True), (19, False)], "requested": 500}, []),
        (
            {"source": OutOfMemory.KERNEL, "resident": 2, "cgroup_used": 15, "cgroup_limit": 16},
            ["neighbour"],
        ),
        ({"source": OutOfMemory.KERNEL, "resident": 12, "cgroup_used": 15, "cgroup_limit": 16}, []),
        ({"steps": step(400), "levels": range(40, 70)}, ["outsized_batch", "leak"]),
    ],
)
def test_the_evidence_supports(evidence, expected):
    assert causes(**evidence) == expected


@pytest.mark.parametrize("swing", [1, 5, 20])
def test_memory_that_only_comes_and_goes_is_no_leak(swing):
    noise = random.Random(swing)
    for _ in range(300):
        levels = [50 + noise.uniform(0, swing) for _ in range(noise.randint(8, 31))]
        assert not causes(levels=levels)


@pytest.mark.parametrize(
    "value",
    [
        AnyValue(string_value="text"),
        AnyValue(bytes_value=b"\xff\xff"),
        AnyValue(bytes_value=LastSteps(steps=[{}] * 1000).SerializeToString()),
        AnyValue(bytes_value=LastSteps(steps=[{"start_unix_micro": 2**62}]).SerializeToString()),
    ],
)
def test_what_no_agent_would_send_is_left_out(value):
    assert read(value) is None
