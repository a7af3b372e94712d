"""Real `torch.distributed` ranks on loopback, as one replica of a real collector."""

import json
import subprocess
import sys

import pytest

from tests.support.collector import clean_environment, running_collector, wait_for

RANKS = """
import multiprocessing, os, signal, sys
import torch, torch.distributed as dist
import tensortap as tap

def serve(service, rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/{service}", rank=rank, world_size=2)
    tap.init(service=service)
    model = torch.nn.Linear(4, 4).requires_grad_(False)
    watch = tap.watch(model, name="m")
    if service == "torchrun":
        model.register_forward_pre_hook(lambda _, inputs: inputs[0] / inputs[0])
        for request in ("nan-1", "nan-2"):
            with watch.step([request]):
                model(torch.zeros(1, 4))
    tap.flush()
    dist.barrier()
    with watch.step(["doomed-1", "doomed-2"]):
        output = model(torch.ones(2, 4))
        if service == "both":
            raise ValueError("a bad batch")
        if rank == 1 and service == "one":
            raise ValueError("a bad shard")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(output)

torch.set_num_threads(1)
if "RANK" in os.environ:
    serve("torchrun", int(os.environ["RANK"]))
else:
    for service in ("both", "one", "killed"):
        for rank in range(2):
            multiprocessing.get_context("fork").Process(target=serve, args=[service, rank]).start()
"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    """After the jobs have run. They meet in files, since a TCP store listens on all interfaces."""
    folder = tmp_path_factory.mktemp("jobs")
    (script := folder / "ranks.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    torchrun += [f"--rdzv-endpoint={folder}/rendezvous"]
    with running_collector() as running:
        environment = clean_environment(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{running.grpc}",
            TENSORTAP_SPOOL_DIR=str(folder / "spool"),
            GLOO_SOCKET_IFNAME="lo",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )
        for launcher in (torchrun, []):
            command = [sys.executable, *launcher, script, folder]
            subprocess.run(command, env=environment, timeout=240, check=False)
        yield running


def issues(collector, service):
    wait_for(lambda: not collector.api("workers", service=service, state="live")["workers"])
    listed = collector.api("issues", service=service)["issues"]
    return sorted((collector.api(f"issues/{one['id']}") for one in listed), key=lambda i: i["kind"])


def failed(collector, service, request):
    return [i["id"] for i in collector.api("issues", service=service, request_id=request)["issues"]]


@pytest.mark.parametrize("service", ["torchrun", "killed"])
def test_a_killed_rank_is_one_issue_that_names_it_and_the_requests_in_flight(collector, service):
    crash, *others = (one for one in issues(collector, service) if one["kind"] != "tensor")
    assert [one["samples"][0]["message"] for one in others] == []
    (replica,) = collector.api("replicas", service=service)["replicas"]
    _, dead = replica["members"]
    assert (crash["kind"], crash["count"], crash["workers"]) == ("crash", 1, 1)
    assert crash["samples"][0]["worker"] == dead["id"]
    said = f"Process {dead['pid']} was rank 1 of the replica {replica['id']}."
    assert said in crash["samples"][0]["message"]
    assert failed(collector, service, "doomed-2") == [crash["id"]]
    assert replica["health"] == "unhealthy"
    assert [one["issue"] for one in replica["reasons"]] == [crash["id"]]


def test_a_nan_in_every_rank_counts_once(collector):
    _, nan = issues(collector, "torchrun")
    assert (nan["kind"], nan["count"], nan["requests"], nan["workers"]) == ("tensor", 2, 2, 2)


@pytest.mark.parametrize(
    ("service", "title", "workers"),
    [("both", "ValueError: a bad batch", 2), ("one", "ValueError: a bad shard", 1)],
)
def test_an_exception_that_ends_the_job_is_one_issue(collector, service, title, workers):
    found = [(one["title"], one["count"], one["workers"]) for one in issues(collector, service)]
    assert found == [(title, 1, workers)]


def test_the_command_and_the_console_show_replicas(collector):
    def run(*arguments):
        command = [sys.executable, "-m", "tensortap_collector", *arguments, "--url", collector.url]
        environment = clean_environment(COLUMNS="250")
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    (replica,) = json.loads(run("replicas", "--service", "torchrun", "--json"))["replicas"]
    (row,) = (line for line in run("replicas").splitlines() if line.startswith(replica["id"]))
    assert all(part in row for part in ("unhealthy", "2 ranks", "rank 1 has crashed"))
    shown = run("replicas", replica["id"])
    assert all(part in shown for part in (*replica["workers"], "left (crashed)", "checksums"))
    page = collector.client.get("/fleet").raise_for_status().text
    assert all(part in page for part in (replica["id"], ">rank-1</a>"))
    assert "rank 1 has crashed or was killed" in page
    worker = collector.client.get("/fleet", params={"worker": replica["workers"][0]})
    assert f"<h1>{replica['id']}/rank-0</h1>" in worker.text
