"""What a watch says about its model's weights."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import tensortap as tap
from tensortap._core.models import registry
from tensortap.integrations.pytorch import parameters
from tensortap.tensors.checksums import scan, schedule
from tensortap_proto import attributes as names
from tests.support.memory import is_freed
from tests.support.otlp_sink import attributes
from tests.tensors.fake_gpu import FakeGpu
from tests.tensors.models import batch, changed_weights, described, flip, net, read_only_in_steps

UP = "blocks.2.up.weight"


@pytest.fixture(autouse=True)
def _every_step_reads_all(monkeypatch):
    monkeypatch.setattr(schedule, "INTERVAL_NS", 0)
    read_only_in_steps(monkeypatch)
    advance = scan.Scan.advance
    monkeypatch.setattr(scan.Scan, "advance", lambda self, _, **more: advance(self, 9e9, **more))


def run(model, steps=3, dtype=torch.float32):
    for _ in range(steps):
        model(batch().to(dtype))


def checksums(watch):
    return {one.name: one.checksum for one in described(watch).weights.parameters}


def test_equal_models_have_equal_weights_which_are_listed_only_when_not_yet_sent(agent):
    first, second = net(), net()
    with tap.watch(first) as one, tap.watch(second) as other:
        weights = described(one).weights
        assert weights == described(other).weights
        assert list(checksums(one)) == [name for name, _ in first.named_parameters()]
        brief = described(one, sent={weights.digest}).weights
        assert (brief.digest, list(brief.parameters)) == (weights.digest, [])


def test_one_flipped_bit_is_one_error_that_names_the_parameter(agent):
    model = net()
    with tap.watch(model, name="net", version="3") as watch:
        before, listed = described(watch).weights, checksums(watch)
        flip(model.get_parameter(UP))
        run(model, 5)
        after = described(watch).weights
        assert [name for name, value in checksums(watch).items() if value != listed[name]] == [UP]
        assert after.layout == before.layout
        assert after.digest != before.digest
        flip(model.get_parameter(UP))
        run(model)
        assert described(watch).weights == before
    assert changed_weights(agent) == [UP]
    (log,) = agent.logs
    assert log.body.string_value == f"Weight {UP} of net changed in place"
    assert list(attributes(log)[names.FINGERPRINT]) == ["weights", "net", UP]
    assert attributes(log)[names.MODEL_VERSION] == "3"


def test_an_idle_worker_finds_a_flipped_bit(agent, monkeypatch):
    monkeypatch.setattr(
        schedule.ChecksumSchedule, "slice", schedule.ChecksumSchedule.slice.__wrapped__
    )
    model = net()
    with tap.watch(model):
        flip(model.get_parameter(UP))
        agent.wait_for(lambda: agent.logs)
    assert changed_weights(agent) == [UP]


def test_steps_that_sampling_leaves_out_still_read_weights(agent):
    model = net()
    with tap.watch(model, every=1000) as watch:
        run(model)
        before = checksums(watch)
        flip(model.get_parameter(UP))
        run(model)
        assert checksums(watch) != before


def test_checksums_can_be_turned_off(agent):
    model = net()
    with tap.watch(model, checksums=False) as watch:
        flip(model.get_parameter(UP))
        run(model)
        assert not described(watch).HasField("weights")
    assert changed_weights(agent) == []


@pytest.mark.parametrize("options", [{"checksums": "no"}, {"shard": 1.5}])
def test_bad_options_are_refused(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        tap.watch(net(), **options)


def test_an_announced_update_raises_nothing_and_a_flip_right_after_it_does(agent):
    model = net()
    with tap.watch(model) as watch:
        with watch.updating("step-100"):
            model.head.weight.mul_(1.5)
            run(model)
            assert described(watch).weights.updating
        weights = described(watch).weights
        assert (weights.revision, weights.updating) == ("step-100", False)
        flip(model.get_parameter(UP))
        run(model)
        assert described(watch).weights.revision == "step-100"
    assert changed_weights(agent) == [UP]


def test_unnamed_updates_share_a_revision_only_if_they_had_the_same_result(agent):
    revisions = []
    for factor in (2, 2, 3, 1):
        model = net()
        with tap.watch(model) as watch:
            with watch.updating():
                model.head.weight.mul_(factor)
            revisions.append(described(watch).weights.revision)
    assert revisions[0] == revisions[1] != revisions[2] != revisions[3] == ""


def test_a_failed_update_does_not_take_its_name(agent):
    model = net()

    def fail():
        model.head.weight.mul_(2)
        raise OSError

    with tap.watch(model) as watch:
        with pytest.raises(OSError), watch.updating("v2"):  # noqa: PT011
            fail()
        run(model)
        weights = described(watch).weights
        assert weights.revision not in ("", "v2")
        assert not weights.updating
    assert changed_weights(agent) == []


def test_an_unannounced_update_makes_a_few_errors_and_one_warning(agent):
    model = net()
    with tap.watch(model):
        for weight in model.parameters():
            weight.mul_(1.01)
        run(model)
    assert len(changed_weights(agent)) == 8
    assert tap.counters() == {"tensors.weight_changes_unreported": 12}
    assert sum("go unreported" in log.body.string_value for log in agent.logs) == 1


def test_tied_weights_are_one_parameter(agent):
    model = net()
    model.blocks[3].up.weight = model.blocks[2].up.weight
    model.blocks[3].up.bias.data = model.blocks[2].up.bias.data
    with tap.watch(model) as watch:
        assert not any(name.startswith("blocks.3.up") for name in checksums(watch))
        flip(model.get_parameter(UP))
        run(model)
    assert changed_weights(agent) == [UP]


def test_moving_a_weight_or_changing_its_strides_changes_nothing(agent):
    model = net()
    with tap.watch(model) as watch:
        before = described(watch).weights
        model.head.weight.data = model.head.weight.t().contiguous().t()
        model.stem = copy.deepcopy(model.stem)
        model.blocks.share_memory()
        run(model)
        assert described(watch).weights == before
    assert changed_weights(agent) == []


def test_replaced_weights_are_listed_once_a_pass_has_seen_them_all_and_are_checked_again(agent):
    model, peer = net(), net().bfloat16().float()
    with tap.watch(model) as watch, tap.watch(peer) as other:
        with watch.step():
            model.bfloat16().float()
            model(batch())
        run(model)
        assert described(watch).weights == described(other).weights
        assert changed_weights(agent) == []
        flip(model.get_parameter(UP))
        run(model)
    assert changed_weights(agent) == [UP]


def test_weights_without_memory_are_left_out(agent):
    model = net()
    model.offloaded, model.lazy = nn.Linear(8, 8, device="meta"), nn.LazyLinear(3)
    model.sparse = nn.Parameter(torch.eye(3).to_sparse())
    model.freed = nn.Parameter(torch.ones(5000)[8:])
    with tap.watch(model) as watch:
        whole = described(watch).weights.layout
        with watch.step():
            model.freed.untyped_storage().resize_(0)
            model(batch())
        run(model)
        assert list(checksums(watch)) == [name for name, _ in net().named_parameters()]
        assert described(watch).weights.layout != whole
    assert changed_weights(agent) == []


def test_a_distributed_weight_is_its_local_part_and_ranks_are_shards(agent):
    from torch.distributed import tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        model, plain, local = net(), net(), torch.randn(4, 4)
        mesh = tensor.init_device_mesh("cpu", (2,))
        model.split = nn.Parameter(tensor.DTensor.from_local(local, mesh, [tensor.Shard(0)]))
        plain.split = nn.Parameter(local.clone())
        with tap.watch(model) as watch, tap.watch(plain, shard="") as whole:
            assert checksums(watch) == checksums(whole)
            assert described(watch).weights.shard == "rank 1 of 2"
            assert described(whole).weights.shard == ""
    finally:
        torch.distributed.destroy_process_group()


def test_a_pass_keeps_no_weight_alive(agent):
    model = net()
    reading = scan.Scan(parameters.Parameters(model))
    reading.advance(1)
    weight = weakref.ref(model.head.weight)
    with tap.watch(model) as watch:
        del model
        assert is_freed(weight)
        watch._runner.tick()
        assert watch._runner not in registry.watches()
    assert reading.collect() == []


def test_a_model_that_is_gone_has_no_parameters():
    found = parameters.Parameters(net())
    gc.collect()
    assert list(found) == []


@pytest.fixture
def gpu(monkeypatch):
    """Every parameter seems to be on it."""
    gpu = FakeGpu()

    def place(storage, device, *rest):
        return scan.Place(storage, "cuda:0", *rest)

    monkeypatch.setattr(parameters, "Place", place)
    monkeypatch.setattr(scan, "open_reader", lambda device: scan.GpuReader(gpu))
    return gpu


def test_a_gpu_is_read_without_waiting_and_only_by_the_models_thread(agent, gpu):
    model = net()
    model.many = nn.ParameterList(torch.randn(3) for _ in range(150))  # more than a record holds
    with tap.watch(model) as watch:
        assert len(checksums(watch)) == 170
        flip(model.get_parameter(UP))
        run(model, 5)
        ticking = threading.Thread(target=watch._runner.tick)
        ticking.start()
        ticking.join()
        assert changed_weights(agent) == []  # The GPU has run nothing yet.
        for _ in range(3):
            gpu.run()
            run(model, 1)
        gpu.run()
    assert changed_weights(agent) == [UP]
    assert gpu.callers == {threading.current_thread()}


def test_a_slice_that_an_update_overtakes_is_ignored(agent, gpu):
    model = net()
    with tap.watch(model) as watch:
        run(model, 1)
        with watch.updating("new"):
            model.head.bias.zero_()
        for _ in range(3):
            run(model, 1)
            gpu.run()
        assert described(watch).weights.digest
    assert changed_weights(agent) == []


def test_no_checksum_enters_a_graph(agent, gpu):
    model = net()
    with tap.watch(model), gpu.capture() as replay:
        run(model)
        replay()
        assert gpu.pending == 0
