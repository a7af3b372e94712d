import time

import pytest
import torch

import tensortap as tap
from tensortap_proto import attributes as names
from tests.tensors.models import anomalies, batch, corrupted, net, summaries, titles

A_WHILE = 400_000_000  # cycles that keep a stream busy for about 0.2 s


@pytest.fixture
def seen():
    return []


@pytest.fixture
def model():
    model = net().cuda()
    model(gpu_batch())
    return model


@pytest.fixture
def watch(agent, model, seen):
    with tap.watch(model, name="net", on_anomaly=seen.append, window=900) as watch:
        yield watch


def gpu_batch(rows=4, **options):
    return batch(rows, device="cuda", **options)


def capture(function, *arguments):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*arguments)
    return graph


def settle(watch):
    torch.cuda.synchronize()
    watch.poll()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_lasting_fault_is_named_exactly(watch, model, seen, value):
    with corrupted(model, "blocks.2.up.weight", value):
        for _ in range(2):
            model(gpu_batch())
            settle(watch)
    assert [anomaly.tensor for anomaly in seen] == ["blocks.2", "blocks.2.up"]


def test_steps_neither_wait_nor_allocate_nor_compile(agent, watch, model, monkeypatch):
    import triton

    def allocations(run):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        run()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    def serve():
        for x in inputs:
            with watch.step(["a"], live_rows=1):
                model(x)
            tap.observe("x", x[:, 1::2])

    inputs = [gpu_batch(rows) for rows in (1, 3, 16, 17)]
    tap.observe("warm-up", inputs[0])
    with watch.warmup():
        [model(x) for x in inputs]
        unwatched = allocations(lambda: [model(x) for x in inputs])
    compiles = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: compiles.append(1))
    torch.cuda._sleep(10 * A_WHILE)
    torch.cuda.set_sync_debug_mode("error")
    assert allocations(serve) == unwatched
    assert not torch.cuda.current_stream().query()
    assert compiles == []
    assert len(summaries(agent)) == 6
    assert tap.counters() == {}


def test_the_last_step_of_an_idle_worker_is_reported(agent, watch, model):
    x = gpu_batch(nan_rows=[0])
    torch.cuda._sleep(A_WHILE)
    model(x)
    agent.wait_for(lambda: agent.named("tensor.stats"))
    assert titles(agent) == ["NaN in input"]


def test_observe_sees_the_tensor_before_it_is_overwritten(agent):
    x = torch.ones(1000, device="cuda")
    tap.stats(x)
    torch.cuda._sleep(A_WHILE)
    for n in range(200):
        tap.observe("x", x.fill_(n))
    assert [summary.tensors["x"]["max"] for summary in summaries(agent)] == list(range(200))


def test_capture_works_while_the_agent_reads_and_sends(agent, watch, model):
    def slowly(x):
        for _ in range(30):
            tap.logger().error("keeps the sender busy")
            time.sleep(0.01)
            model(x)

    x, side, graph = gpu_batch(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    bad = gpu_batch(nan_rows=[1])
    with torch.cuda.stream(side):
        model(x)
    torch.cuda.synchronize()
    torch.cuda._sleep(A_WHILE // 2)
    model(bad)  # arrives in the middle of the capture
    with torch.cuda.stream(side):
        graph.capture_begin()
        slowly(x)
        agent.wait_for(lambda: agent.named("tensor.stats") and agent.logs)
        graph.capture_end()
    with watch.step():
        graph.replay()
    assert summaries(agent)[0].tensors["output"]["count"] == 31 * 20
    assert tap.counters() == {}


def test_replay_keeps_padding_apart_and_names_the_request(agent, watch, model, seen):
    x = gpu_batch(8)
    graph = capture(model, x)
    x[5:] = torch.nan
    for live_rows in (5, 2, 5):
        with watch.step(list("abcde")[:live_rows], live_rows=live_rows):
            graph.replay()
    x[3] = torch.nan
    with watch.step(list("abcde"), live_rows=5):
        graph.replay()
    settle(watch)
    assert [(anomaly.tensor, anomaly.request_ids) for anomaly in seen] == [("input", ("d",))]
    output = summaries(agent)[0].tensors["output"]
    assert (output["count"], output["padding_nonfinite"], output["nan"]) == (60, 45, 0)


def test_replay_far_ahead_of_the_gpu_keeps_each_step_apart(agent, watch, model, seen):
    x, good, bad = gpu_batch(), gpu_batch(), gpu_batch(nan_rows=[2])
    graph = capture(model, x)
    torch.cuda._sleep(A_WHILE)
    for n in range(3000):
        x.copy_(bad if n == 1234 else good)
        with watch.step([f"{n}.{row}" for row in range(4)]):
            graph.replay()
    settle(watch)
    assert [anomaly.request_ids for anomaly in seen] == [("1234.2",)]
    assert sum(window.attributes[names.STEPS] for window in summaries(agent)) == 2999


def test_a_finite_explosion_under_replay_names_its_row(watch, model, seen):
    x = gpu_batch()
    graph = capture(model, x)
    for n in range(21):
        x[1] *= 1e5 if n == 20 else 1
        with watch.step(list("abcd")):
            graph.replay()
        settle(watch)
    assert [(anomaly.kind, anomaly.request_ids) for anomaly in seen] == [("explosion", ("b",))]


def test_warm_up_and_sampling_turn_captured_probes_off(agent, model):
    x = gpu_batch(nan_rows=[0])
    with tap.watch(model, every=2) as watch:
        with watch.warmup():
            graph = capture(model, x)
            graph.replay()
        x.normal_()
        for _ in range(6):
            with watch.step():
                graph.replay()
    assert anomalies(agent) == []
    assert summaries(agent)[0].tensors["output"]["count"] == 3 * 20


def test_a_graph_captured_before_the_watch_is_called_out(agent, model, caplog):
    graph = capture(model, gpu_batch())
    with tap.watch(model, name="late") as watch, watch.step():
        graph.replay()
    assert "no layer probe of 'late' fired" in caplog.text


def test_stats_refuse_capture_and_observe_joins_it(agent, watch, model):
    def step(x):
        with pytest.raises(RuntimeError, match="graph capture"):
            tap.stats(x)
        tap.observe("log", model(x).log())

    with watch.warmup():
        graph = capture(step, x := gpu_batch())
    with watch.step():
        graph.replay()
    assert x.isfinite().all()
    assert titles(agent) == ["NaN in log"]


def test_two_streams_keep_their_steps_apart(agent, watch, model, seen):
    streams = {"slow": torch.cuda.Stream(), "fast": torch.cuda.Stream()}
    inputs = {"slow": gpu_batch(nan_rows=[1]), "fast": gpu_batch()}
    torch.cuda.synchronize()
    for n in range(10):
        for name, stream in streams.items():
            with torch.cuda.stream(stream), watch.step([f"{name}{n}.{row}" for row in range(4)]):
                torch.cuda._sleep(A_WHILE // 20 if name == "slow" else 1)
                model(inputs[name])
    settle(watch)
    assert [anomaly.request_ids for anomaly in seen] == [(f"slow{n}.1",) for n in range(10)]
    assert summaries(agent)[0].tensors["output"]["count"] == 10 * 20


def test_one_step_may_span_two_streams_and_the_host(agent, watch, model):
    side, x = torch.cuda.Stream(), gpu_batch()
    with watch.step():
        y = model(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(A_WHILE)
            tap.observe("side", torch.full_like(y, 7))
        tap.observe("host", torch.ones(2))
    tensors = summaries(agent)[0].tensors
    assert list(tensors)[-3:] == ["output", "side", "host"]
    assert tensors["side"]["min"] == 7


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_models_are_checked_in_one_graph(agent, watch, model, seen, mode):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled, x = torch.compile(model, mode=mode, fullgraph=True), gpu_batch()
    with torch.inference_mode():
        for _ in range(5):
            compiled(x)
        with corrupted(model, "blocks.2.up.weight"):
            compiled(x)
    settle(watch)
    assert [anomaly.tensor for anomaly in seen] == ["blocks.2"]
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
    assert summaries(agent)[0].attributes[names.STEPS] == 5
    assert tap.counters() == {}
