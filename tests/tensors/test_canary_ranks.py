"""Canaries in real `torch.distributed` ranks, whose clocks disagree."""

import json
import subprocess
import sys

from tests.support.collector import clean_environment

RANKS = """
import contextlib, json, multiprocessing, sys, types
import torch, torch.distributed as dist
import tensortap as tap
from tensortap.integrations.pytorch.canary import rounds

def serve(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    now, found = [0.0], {"rank": rank}
    rounds.time = types.SimpleNamespace(monotonic=lambda: now[0])
    for kind, steps in (("split", 60), ("copies", (60, 25)[rank])):
        model, ran = torch.nn.Linear(4, 4).requires_grad_(False), found.setdefault(kind, [])
        if kind == "split":
            model.register_forward_hook(lambda _, inputs, output: dist.all_reduce(output))
        step = 0

        def canary():
            ran.append(step)
            model(torch.ones(1, 4))
            if rank and len(ran) == 3:
                raise ValueError("on one rank")

        with tap.watch(model, name=kind, canary=canary, checksums=False) as watch:
            for step in range(1, steps + 1):
                now[0] += (1, 7)[rank]
                with contextlib.suppress(ConnectionError), watch.step():
                    model(torch.ones(2, 4))
                    if rank and step == 5:
                        raise ConnectionError("its client has gone")
                watch.poll()
        dist.barrier()
    sys.stdout.write(json.dumps(found) + "\\n")

tap.watch(torch.nn.Linear(4, 4), checksums=False).close()
for rank in range(2):
    multiprocessing.get_context("fork").Process(target=serve, args=[rank], daemon=True).start()
for child in multiprocessing.active_children():
    child.join(100)
"""


def test_ranks_run_it_after_the_same_steps_and_never_wait_for_each_other(tmp_path):
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    command = [sys.executable, "-c", RANKS, str(tmp_path / "store")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    ranks = sorted(map(json.loads, done.stdout.splitlines()), key=lambda found: found["rank"])
    assert len(ranks) == 2, done.stderr
    one, other = ranks
    assert one["split"] == other["split"]
    assert len(one["split"]) > 4
    assert [step for step in one["copies"] if step <= 25] == other["copies"]
    assert "error of its own" not in done.stderr
