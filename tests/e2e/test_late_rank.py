"""Real `torch.distributed` ranks on loopback, of which one is late."""

import subprocess
import sys

import pytest

from tensortap_collector.analyze.late_rank import RankSteps, late_rank
from tensortap_collector.analyze.step_times import all_windows
from tensortap_proto.fleet_pb2 import Model
from tests.support.collector import clean_environment

pytestmark = pytest.mark.slow

RANKS = """
import multiprocessing, pathlib, sys, time
import torch, torch.distributed as dist
import tensortap as tap
from tensortap._base import clock
from tensortap.testing import record
from tensortap_proto.fleet_pb2 import Model

# For each rank, the milliseconds before a step and in it. Rank 0 does more by design.
CASES = {
    "usual": [(0, 20), (0, 15), (0, 15)],
    "slow": [(0, 20), (0, 100), (0, 15)],
    "starts late": [(0, 20), (0, 15), (85, 15)],
    "all slow": [(0, 100), (0, 75), (0, 75)],
}

def serve(rank):
    folder = pathlib.Path(sys.argv[1])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    model = torch.nn.Linear(4, 4).requires_grad_(False)
    with record():
        clock.offset_ns += rank * 3600 * 10**9
        for case, ranks in CASES.items():
            before, within = ranks[rank]
            with tap.watch(model, name=case, checksums=False) as watch:
                for _ in range(30):
                    time.sleep(before / 1000)
                    with watch.step(load=1):
                        time.sleep(within / 1000)
                        dist.all_reduce(model(torch.ones(1, 4)))
                watch._runner.describe(found := Model(), sent=())
                (folder / f"{case} {rank}").write_bytes(found.SerializeToString())

        @torch.compile(backend="eager", fullgraph=True)
        def total(tensor):
            dist.all_reduce(tensor)
            return tensor

        with tap.watch(model, checksums=False) as watch, watch.step(load=1):
            assert total(torch.ones(1)).item() == 3
    dist.barrier()

import torch._dynamo
tap.watch(torch.nn.Linear(4, 4), checksums=False).close()
fork = multiprocessing.get_context("fork")
ranks = [fork.Process(target=serve, args=[rank], daemon=True) for rank in range(3)]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join(100)
sys.exit(any(rank.exitcode != 0 for rank in ranks))
"""


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    subprocess.run([sys.executable, "-c", RANKS, folder], env=environment, check=True)

    def read(case, rank):
        files = (folder / f"{one} {rank}" for one in (case, "usual"))
        now, usual = (Model.FromString(file.read_bytes()) for file in files)
        windows = all_windows(now.step_times), all_windows(usual.step_times)
        return RankSteps(rank, tuple(now.rank_group), *windows)

    return read


@pytest.mark.parametrize(
    ("case", "late"), [("slow", "1"), ("starts late", "2"), ("all slow", None)]
)
def test_only_a_late_rank_is_named_though_the_clocks_are_hours_apart(steps, case, late):
    found = late_rank([steps(case, rank) for rank in "012"], 5)
    assert (found.rank and found.rank.name) == late, found.evidence
