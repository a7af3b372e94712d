"""Captures on a real GPU."""

import time

import torch

import tensortap as tap
from tensortap.integrations.pytorch.profiler import capture
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

SLACK_NS = 50_000_000  # between the GPU's clock and the host's


def of_kind(sink, kind):
    return [span for span in sink.spans if attributes(span).get(names.PROFILE_KIND) == kind]


def ancestors(sink, span):
    by_id = {each.span_id: each for each in sink.spans}
    found = []
    while span := by_id.get(span.parent_span_id):
        found.append(span.name)
    return found


def test_kernels_and_copies_are_under_the_operators_that_launched_them(agent):
    host = torch.randn(1024, 1024)
    square = host.cuda()
    (square @ square).relu()  # Loads cuBLAS, outside the capture.
    torch.cuda.synchronize()

    before = time.time_ns()
    with tap.event("session", "request"), capture(seconds=60):
        for _ in range(3):
            (host.cuda() @ square).relu()
    after = time.time_ns()
    assert tap.flush(30)

    kernels = of_kind(agent, "kernel")
    above = [ancestors(agent, kernel) for kernel in kernels]
    assert sum(path[0] == "aten::mm" for path in above) >= 3, above
    assert sum("aten::relu" in path for path in above) == 3, above
    assert all(path[-2:] == ["torch.profiler", "request"] for path in above), above
    copies = [ancestors(agent, copy)[0] for copy in of_kind(agent, "memcpy")]
    assert copies.count("aten::copy_") == 3, copies
    for kernel in kernels:
        assert before - SLACK_NS < kernel.start_time_unix_nano < kernel.end_time_unix_nano
        assert kernel.end_time_unix_nano < after + SLACK_NS
        assert attributes(kernel)[names.CATEGORY] == "backend"
        assert attributes(kernel)[names.GPU_MODEL] == torch.cuda.get_device_name()


def test_a_second_capture_has_its_own_kernels_also_when_its_block_raises(agent):
    values = torch.ones(4096, device="cuda")
    values.sin().cos()
    torch.cuda.synchronize()
    with capture("first", seconds=60):
        values.sin()
    try:
        with capture("second", seconds=60):
            values.cos()
            raise KeyError
    except KeyError:
        pass
    assert tap.flush(30)

    above = sorted(ancestors(agent, kernel) for kernel in of_kind(agent, "kernel"))
    assert above == [["aten::cos", "second"], ["aten::sin", "first"]]


def test_a_capture_does_not_spoil_a_cuda_graph(agent):
    values = torch.ones(8, device="cuda")
    values.add_(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), capture():
        values.add_(1)
    graph.replay()

    assert values.tolist() == [2] * 8
    assert tap.counters()["captures.cuda_graph"] == 1
