"""What a watch gives to heartbeats, and takes from live settings."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

import tensortap as tap
from tensortap._core.models import registry
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check, HeartbeatReply
from tests.support.otlp_sink import Sink, attributes
from tests.tensors.models import anomalies, batch, described, hooks_on, net, summaries
from tests.tensors.test_cuda import gpu  # noqa: F401

BLOCKS = [f"blocks.{n}" for n in range(4)]


def test_a_watch_is_known_to_the_fleet_until_it_closes(agent):
    model = net()
    with tap.watch(model, every=2, shard=1) as watch:
        assert watch._runner in registry.watches()
        with watch.warmup():
            model(batch())
        for _ in range(5):
            model(batch())
        assert (described(watch).steps, described(watch).weights.shard) == (5, "1")
    assert watch._runner not in registry.watches()


def states(watch):
    return {one.name: Check.State.Name(one.state) for one in watch._runner.checks()}


def test_checks_say_what_is_on_and_what_the_user_turned_off(agent):
    model = net()
    with tap.watch(model) as watch:
        model(batch())
        assert states(watch) == {
            "probes": "ON",
            "layers": "ON",
            "checksums": "ON",
            "step_times": "ON",
        }
        assert described(watch).weights.bytes == sum(one.nbytes for one in model.parameters())
    with tap.watch(model, modules=[], checksums=False) as watch:
        model(batch())
        off = {"layers": "OFF", "checksums": "OFF"}
        assert states(watch) == {"probes": "ON", "step_times": "ON", **off}


def test_weights_that_a_back_end_has_packed_away_make_checksums_partial(agent):
    model = net()
    model.head.unused = torch.nn.Parameter(torch.empty(0))
    model.stem.weight.data = torch.empty(0)
    with tap.watch(model) as watch:
        *_, checksums = watch._runner.checks()
        assert described(watch).weights.bytes == sum(one.nbytes for one in model.parameters())
    assert checksums.state == Check.PARTIAL
    assert checksums.reason == "1 parameter is packed, offloaded or unreadable: stem.weight"
    with tap.watch(torch.nn.Linear(2, 2, device="meta")) as watch:
        assert states(watch)["checksums"] == "UNAVAILABLE"


def test_layers_are_unavailable_while_steps_do_not_reach_their_probes(agent):
    model = net()
    with tap.watch(model) as watch:
        with watch.step():
            pass
        assert tap.flush()
        assert states(watch)["layers"] == "UNAVAILABLE"
        model(batch())
        assert tap.flush()
        assert states(watch)["layers"] == "ON"


def test_a_step_is_open_while_it_runs_and_warm_up_never_is(agent):
    model, during = net(), []
    with tap.watch(model, every=2) as watch:
        model.head.register_forward_hook(lambda *_: during.append(watch._runner.open_steps()))
        with watch.step(["a"]):
            model(batch(1))
        model(batch())
        with watch.warmup():
            model(batch())
        model.blocks[0](batch())  # which never reaches the last block
        assert watch._runner.open_steps() == []
    (explicit,), (plain,), warmup = during
    assert (explicit.request_ids, explicit.thread) == (("a",), threading.get_ident())
    assert plain.start_ns > explicit.start_ns
    assert warmup == []


def test_a_step_stays_open_until_its_gpu_has_finished(agent, gpu):  # noqa: F811
    model = net()
    with tap.watch(model) as watch:
        model(batch())
        assert [step.ended for step in watch._runner.open_steps()] == [True]
        gpu.run()
        watch.poll()
        assert watch._runner.open_steps() == []


def test_an_observer_surrounds_steps_until_it_withdraws(agent):
    model, calls = net(), []

    class Once:
        def before_step(self, step):
            calls.append("before")
            watch._runner.observe_steps(None)

        def after_step(self):
            calls.append("after")

    with tap.watch(model) as watch:
        model.head.register_forward_hook(lambda *_: calls.append("step"))
        watch._runner.observe_steps(Once())
        model(batch())
        model(batch())
    assert calls == ["before", "step", "after", "step"]


def test_the_probe_depth_adds_leaves_and_takes_them_away_again(agent):
    model = net()
    with tap.watch(model) as watch:
        standing = hooks_on(model)
        model(batch())
        assert tap.flush()
        watch._runner.set_probe_depth("leaves")
        for _ in range(25):  # The last ones are quiet, and still wait when the depth changes.
            model(batch())
        watch._runner.set_probe_depth(None)
        model(batch())
        assert hooks_on(model) == standing
    before, deep, after = summaries(agent)
    assert list(before.tensors) == list(after.tensors) == [*BLOCKS, "output"]
    assert list(deep.tensors)[:3] == ["stem", "blocks.0.up", "blocks.0.act"]
    assert deep.tensors["head"]["count"] == deep.tensors["output"]["count"] == 25 * 4 * 5


def test_a_fault_that_flags_no_row_calls_back_in_its_own_step(agent):
    model, seen = torch.nn.Identity(), []
    masked = torch.tensor([[1.0, -torch.inf]])
    with tap.watch(model, on_anomaly=seen.append):
        for _ in range(20):
            model(masked)
        model(torch.full((1, 2), -torch.inf))
        assert [anomaly.kind for anomaly in seen] == ["inf"]


def test_on_a_cpu_each_thread_has_called_back_when_its_step_returns(agent):
    model, aborted, late = net(), set(), []

    def abort(anomaly):
        time.sleep(0.001)  # which lets another thread in
        aborted.update(anomaly.request_ids)

    def serve(name):
        for index in range(200):
            request_id, is_bad = f"{name}-{index}", index % 5 == 4
            with watch.step([request_id]):
                model(batch(1, nan_rows=[0] * is_bad))
            if is_bad and request_id not in aborted:
                late.append(request_id)

    with tap.watch(model, on_anomaly=abort) as watch, ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, "abcd"))
    assert (len(aborted), late) == (160, [])


@pytest.mark.parametrize(
    ("arguments", "load"),
    [
        ({}, None),
        ({"live_rows": 3}, 3),
        ({"rows_per_request": [2]}, 2),
        ({"live_rows": 3, "load": 700}, 700),
        ({"live_rows": 3, "load": -1}, 3),
    ],
)
def test_a_steps_load_is_its_live_rows_unless_it_is_given(agent, arguments, load):
    model = net()
    with tap.watch(model) as watch, watch.step(["a"], **arguments):
        model(batch())
        (step,) = watch._runner.open_steps()
    assert (step.load, step.model) == (load, ("Net", None))
    assert tap.counters().get("tensors.bad_step_arguments", 0) == (arguments.get("load") == -1)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_an_output_without_plain_memory_is_skipped_and_the_others_are_checked(agent):
    model, dense = torch.nn.Identity(), torch.eye(3)
    with tap.watch(model) as watch:
        model((dense, dense))
        model((dense.to_sparse_csr(), dense))
        torch.vmap(model)(torch.ones(2, 3, 3))
        model((torch._neg_view(dense), dense))
        assert states(watch)["probes"] == "PARTIAL"
    assert tap.counters() == {"tensors.skipped": 3}
    assert [one["count"] for one in summaries(agent)[0].tensors.values()] == [9, 27]


def test_closing_a_watch_ends_a_step_that_a_layer_left_open(agent):
    model = net()
    with tap.watch(model):
        model.blocks[0](model.stem(batch(nan_rows=[0])))  # which never reaches the last block
    tap.begin("op", "later").end()
    assert len(anomalies(agent)) == 1
    assert names.MODEL_NAME not in attributes(agent.span("later"))


LOADERS = """
import sys, torch, tensortap as tap
tap.init(endpoint=sys.argv[1], instance_id="parent")
model = torch.nn.Linear(4, 4)
tap.watch(model)

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        tap.flush(5)  # which a child that had anything to say would use
        return torch.ones(4)

for x in torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context="fork"):
    model(x)
tap.shutdown(20)
"""


def test_a_data_loaders_children_inherit_a_watch_and_become_no_replicas():
    with Sink(fleet_reply=HeartbeatReply(interval_millis=50)) as sink:
        subprocess.run([sys.executable, "-c", LOADERS, sink.endpoint], check=True, timeout=200)
        beating = [attributes(Resource.FromString(beat.resource)) for beat in sink.heartbeats]
    assert beating
    senders = {resource[names.SERVICE_INSTANCE_ID] for resource in (*beating, *sink.resources)}
    assert senders == {"parent"}


def test_a_slice_of_a_tensor_without_memory_is_skipped(agent):
    model, freed = torch.nn.Identity(), torch.eye(3)[1:]
    freed.untyped_storage().resize_(0)
    with tap.watch(model):
        model(torch.ones(2, 3))
        model(freed)
        torch.func.functionalize(lambda x: model(x[1:]))(torch.eye(3))
    assert tap.counters()["tensors.skipped"] >= 2
