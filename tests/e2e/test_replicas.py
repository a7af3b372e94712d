"""Real agents, with real models, compared by a real collector."""

import subprocess
import sys

from tests.support.collector import clean_environment, running_collector, wait_for

WORKERS = """
import multiprocessing, os, select
import torch
import tensortap as tap
from tests.tensors.models import batch, net

def serve(name):
    flipped, drifting = net(), net()
    if name == "flipped":  # before the watch, so that only its replicas can tell
        flipped.blocks[1].up.weight.view(torch.int32)[5, 7] ^= 1
    if name == "drifting":
        drifting.blocks[2].register_forward_hook(lambda module, inputs, output: output * 3)
    torch.manual_seed(len(name))
    os.environ["OTEL_RESOURCE_ATTRIBUTES"] = f"service.instance.id={name}"
    tap.init(service="net")
    with tap.watch(flipped, name="a", window=0.2), tap.watch(drifting, name="b", window=0.2):
        while not select.select([end_of_input], [], [], 0.02)[0]:
            flipped(batch()), drifting(batch())
    tap.shutdown()

torch.set_num_threads(1)
end_of_input = os.dup(0)
for name in ("sound", "flipped", "drifting"):  # forked, so that torch is imported once
    multiprocessing.get_context("fork").Process(target=serve, args=[name]).start()
"""


def test_a_bit_flipped_at_load_and_a_diverging_layer_are_each_blamed_on_their_worker(pytestconfig):
    with running_collector(config="heartbeat_seconds = 1") as collector:
        environment = clean_environment(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{collector.grpc}", OTEL_BSP_SCHEDULE_DELAY="50"
        )
        options = {"env": environment, "cwd": pytestconfig.rootpath, "stdin": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", WORKERS], **options):
            wait_for(lambda: len(collector.api("issues")["issues"]) >= 2, timeout=120)
        issues = [collector.api(f"issues/{i['id']}") for i in collector.api("issues")["issues"]]
        states = [worker["state"] for worker in collector.api("workers")["workers"]]

    assert {
        (issue["title"], issue["samples"][0]["worker"], issue["count"]) for issue in issues
    } == {
        ("Weight blocks.1.up.weight of a differs from its replicas", "flipped", 1),
        ("Layer blocks.2 of b diverges from its replicas", "drifting", 1),
    }
    assert states == ["left"] * 3
