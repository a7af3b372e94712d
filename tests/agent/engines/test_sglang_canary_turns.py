"""When SGLang's ranks run their canary. tests/engines has the runs, in a real SGLang."""

import contextlib
import sys
from types import SimpleNamespace as Fields

import pytest

from tensortap._core import checks
from tensortap.engines.sglang import canary


class Store:
    def __init__(self):
        self.keys = set()

    def set(self, key, value):
        self.keys.add(key)

    def check(self, keys):
        return self.keys.issuperset(keys)

    def wait(self, keys, timeout):
        if not self.check(keys):
            raise RuntimeError("timed out")


class Rank:
    """A scheduler. The first one's `wire` is what it has broadcast."""

    def __init__(self, wire):
        class Receiver:
            def recv_requests(self, local_reqs=None):
                wire[:] = ["a client's", *local_reqs] if local_reqs is not None else wire
                return list(wire)

        self.runs, self.error = 0, None
        self.paused, self.rows, self.has_room = False, 1, True
        self.request_receiver = Receiver()
        self.engine = Fields(updating=False, canary=Fields(abandon=lambda: None))
        self.tp_worker, self.tokenizer, self.tree_cache = Fields(model_runner=None), None, None
        self.model_config, self.page_size = Fields(vocab_size=1000), 1
        self.weight_updater = Fields(offload_tags=set())
        self.pause_state = Fields(may_launch=lambda: not self.paused)
        self.req_to_token_pool = Fields(available_size=lambda: self.rows)
        self.token_to_kv_pool_allocator = Fields(check_decode_capacity=lambda **_: self.has_room)

    def run(self):
        if self.error:
            raise self.error
        self.runs += 1


@pytest.fixture
def server(monkeypatch):
    clock, wire, store = Fields(now=0.0), [], Store()
    monkeypatch.setattr(canary, "time", Fields(monotonic=lambda: clock.now))
    monkeypatch.setattr(canary.feature, "failed", False)
    monkeypatch.setattr(canary.SchedulerCanary, "_aside", contextlib.nullcontext)
    monkeypatch.setattr(canary.SchedulerCanary, "_run", lambda self: self._scheduler.run())
    ranks = [Rank(wire), Rank(wire)]

    def attach(rank, layers=False):
        group = Fields(cpu_group=Fields(get_group_store=lambda: store))
        parallel = Fields(tp_rank=rank, tp_size=2, tp_group=group)
        module = Fields(get_parallel=lambda: parallel)
        monkeypatch.setitem(sys.modules, "sglang.srt.runtime_context", module)
        canary.SchedulerCanary(ranks[rank], ranks[rank].engine, layers=layers).attach()

    def iterate(seconds=2):
        clock.now += seconds
        for rank, local in zip(ranks, ([], None), strict=True):
            assert rank.request_receiver.recv_requests(local_reqs=local) == ["a client's"]
        return [rank.runs for rank in ranks]

    return Fields(ranks=ranks, attach=attach, iterate=iterate)


def reason():
    return next(one.reason for one in checks.with_noted([]) if one.name == "canary")


def test_it_runs_once_all_ranks_are_ready_and_again_after_a_pause(server):
    server.attach(0)
    assert server.iterate() == [0, 0]
    server.attach(1)
    assert [server.iterate(), server.iterate(), server.iterate(60)] == [[2, 2], [2, 2], [4, 4]]


@pytest.mark.parametrize("other", ["off", "unlike"])
def test_no_rank_runs_it_unless_all_would_run_the_same(server, other):
    server.attach(0)
    if other == "unlike":
        server.attach(1, layers=True)
    assert [server.iterate() for _ in range(40)][-1] == [0, 0]
    assert "another rank" in reason()


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        (None, "paused", True),
        (None, "rows", 0),
        (None, "has_room", False),
        ("engine", "updating", True),
        ("weight_updater", "offload_tags", {"kv_cache"}),
    ],
)
def test_it_waits_until_the_scheduler_could_run_a_request(server, part, name, value):
    server.attach(0)
    server.attach(1)
    with pytest.MonkeyPatch.context() as patch:
        for rank in server.ranks:
            patch.setattr(getattr(rank, part) if part else rank, name, value)
        assert server.iterate() == [0, 0]
    assert server.iterate() == [2, 2]


def test_a_rank_that_fails_alone_does_not_go_on_out_of_step(server):
    server.attach(0)
    server.attach(1)
    server.ranks[1].error = MemoryError("only here")
    with pytest.raises(MemoryError, match="only here"):
        server.iterate()
