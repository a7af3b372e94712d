"""What a rank measures of its collectives, by a simulated clock and on a fake GPU."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensortap as tap
from tensortap._core import waits
from tensortap.integrations import collectives
from tensortap.integrations.pytorch import hooks
from tensortap_proto.fleet_pb2 import Model
from tests.agent.test_device_event import cuda  # noqa: F401
from tests.tensors.models import net
from tests.tensors.test_step_times import clock  # noqa: F401

MS = 10**6


def measured(watch):
    """The group, how many steps were measured, and the share of a typical one that was waiting."""
    watch._runner.describe(model := Model(), sent=())
    found = [window.waits for window in (*model.step_times.past, *model.step_times.recent)]
    steps, stretch = sum(one.steps for one in found), sum(one.stretch for one in found)
    return list(model.rank_group), steps, round(1 - math.exp(-stretch / (steps or 1)), 3)


@pytest.fixture
def work(clock, monkeypatch):  # noqa: F811
    clock.ns = 10**12
    monkeypatch.setattr(waits, "now_ns", lambda: clock.ns)
    return lambda ms: setattr(clock, "ns", clock.ns + int(ms * MS))


@pytest.fixture
def job(monkeypatch):
    """Its collectives return at once."""
    monkeypatch.setattr(collectives.torch_collectives, "_is_needed", False)
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    yield
    dist.destroy_process_group()


def test_waits_count_once_and_keep_the_calls_result(agent, work):
    around = collectives.timing((2, 3))
    with tap.watch(net()) as watch:
        for _ in range(4):
            with watch.step(load=1):
                work(10)
                around(around, work, 20)
                assert around(lambda ms: work(ms) or "sum", ms=10) == "sum"
            around(work, 500)
        assert measured(watch) == ([2, 3], 3, 0.75)


def test_the_more_collectives_a_step_has_the_fewer_steps_are_measured(agent, work):
    around = collectives.timing((0, 1))
    with tap.watch(net()) as watch:
        for _ in range(23):
            with watch.step(load=1):
                for _ in range(100):
                    around(work, 0.05)
        assert measured(watch)[1] == 2


def test_a_step_with_two_groups_or_a_graph_is_not_measured(agent, work):
    with tap.watch(net()) as watch:
        for graph in (True, False) * 3:
            with watch.step(load=1):
                watch._runner.current_step().graph = graph
                collectives.timing((0, 1))(work, 10)
                collectives.timing((0, 1) if graph else (0, 2))(work, 10)
        assert measured(watch)[1] == 0


def test_on_a_gpu_a_wait_is_the_devices_and_is_read_later(agent, work, cuda, monkeypatch):  # noqa: F811
    cuda.get_device_name = lambda device: "H100"
    monkeypatch.setattr(hooks, "_device_finder", lambda *_: lambda: "cuda:0")
    with tap.watch(net()) as watch:
        for step in range(4):
            if step == 3:
                assert measured(watch)[1] == 0
                cuda.finish()
            with watch.step(load=1):
                cuda.launch(30)
                collectives.timing((0, 1))(cuda.launch, 10)
            work(10)
        assert measured(watch) == ([0, 1], 2, 0.25)


def test_torchs_collectives_are_measured_and_a_pipelines_transfers_are_not(job, agent, work):
    pair, tensor = dist.new_group([1, 3]), torch.ones(2)
    with tap.watch(net()) as watch:
        for _ in range(3):
            with watch.step(load=1):
                work(10)
                dist.recv(tensor, 0)
                dist.Work.wait(dist.all_reduce(tensor, group=pair, async_op=True))
                assert watch._runner.current_step().waits.calls == 2
            work(10)
        assert measured(watch) == ([1, 3], 2, 0)


def test_a_subclass_of_a_hooked_class_can_still_call_its_base(job, agent):
    class Inheriting(dist.ProcessGroup):
        pass

    class Overriding(dist.ProcessGroup):
        def allreduce(self, *arguments):
            return super().allreduce(*arguments)

    with tap.watch(net()):
        for kind in (Inheriting, Overriding):
            with pytest.raises(RuntimeError, match="No backend type"):
                kind(0, 2).allreduce([torch.ones(1)], dist.AllreduceOptions())


@pytest.mark.parametrize("disabled", [[], ["collectives"]])
def test_torch_is_hooked_only_while_a_rank_wants_it(job, sink, disabled):
    def hooked():
        return vars(dist.ProcessGroup)["allreduce"], vars(dist.Work)["wait"]

    before = hooked()
    tap.init(endpoint=sink.endpoint, disabled_integrations=disabled)
    assert hooked() == before
    with tap.watch(net()):
        assert (hooked() == before) == bool(disabled)
    tap.shutdown()
    assert hooked() == before
