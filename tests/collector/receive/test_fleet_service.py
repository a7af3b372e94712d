"""Heartbeats and live settings, from the wire to the API and the command line."""

import gzip
import json
import re

import grpc
import pytest
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto import attributes as names
from tensortap_proto.canaries import Run, write_runs
from tensortap_proto.fleet_pb2 import Check, Gpu, Heartbeat, StepBucket, Xid
from tests.support.batches import batch, error, log
from tests.support.collector import running_collector, wait_for
from tests.support.heartbeats import beat, heartbeat, model
from tests.support.otlp_client import send

CONFIG = """
heartbeat_seconds = 4

[[grouping]]
fingerprint = "storage"
message = "bucket|volume"
"""
PROTOBUF = {"content-type": "application/x-protobuf"}


@pytest.fixture(scope="module")
def collector():
    with running_collector(config=CONFIG) as running:
        yield running


def cli(collector, *arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--url", collector.url])
    assert result.exit_code == status, result.output
    return result.output


def add(collector, **body):
    return collector.client.post("/api/v1/settings", json=body).raise_for_status().json()["id"]


def given(collector, worker, **fields):
    return [setting.id for setting in beat(collector, heartbeat(worker, **fields)).settings]


@pytest.mark.parametrize("over", ["grpc", "http"])
def test_a_heartbeat_is_answered_and_listed(collector, over):
    sent = heartbeat(service=over, resource={names.HOST_NAME: "gpu-17"}, steps=7, dropped=2)
    sent.counters["spans_dropped"] = 2
    assert beat(collector, sent, over=over).interval_millis == 4000
    (worker,) = collector.api("workers", service=over)["workers"]
    assert (worker["id"], worker["host"], worker["state"]) == ("w1", "gpu-17", "live")
    assert (worker["heartbeat"]["steps"], worker["heartbeat"]["dropped"]) == (7, 2)
    assert worker["heartbeat"]["counters"] == {"spans_dropped": 2}
    assert collector.metric("tensortap_receive_heartbeats_total", transport=over) >= 1


def timed_model(buckets=30):
    held = model(1)
    for window, steps in ((held.step_times.past.add(), 90), (held.step_times.recent.add(), 10)):
        for size in range(1, buckets + 1):
            load = {"ranges": bytes([size, 1, 0, 0]), "tokens": size, "sequences": 1}
            times = {"typical_seconds": 0.02, "mean_seconds": 0.025}
            window.buckets.append(StepBucket(phase="decode", steps=steps, **load, **times))
        window.waits.steps, window.waits.stretch = steps, steps * 0.6931
    return held


@pytest.mark.parametrize("goodbye", [False, True])
def test_a_workers_step_times_are_shown(collector, goodbye):
    worker, gpu = f"timed-{goodbye}", {names.GPU_MODEL: "H100"}
    beat(collector, heartbeat(worker, models=[timed_model()], resource=gpu, goodbye=goodbye))
    (found,) = collector.api("workers", worker=worker)["workers"]
    times = found["heartbeat"]["models"][0]["step_times"]
    assert (times["hardware"], len(times["all"]), times["recent"][0]["steps"]) == ("H100", 30, 10)
    assert times["all"][1] == {
        **{"phase": "decode", "tokens": 2, "sequences": 1, "context": None, "attended": None},
        **{"load": "given", "clock": "host", "steps": 100, "graph_steps": 0, "eager_steps": 0},
        **{"typical_seconds": 0.02, "mean_seconds": 0.025},
    }
    shown = cli(collector, "workers", worker)
    assert times["waiting_share"] == 0.5
    assert re.search(r"In collectives +50% of a recent step", shown)
    assert re.search(r"Step times of gpt2 on H100\n.*\n *decode +1 +1 .* 100 +20 ms +25 ms", shown)


def test_step_times_never_make_a_heartbeat_too_large(collector):
    for goodbye in (False, True):
        sent = heartbeat("many", models=[timed_model(100)] * 32, goodbye=goodbye)
        assert beat(collector, sent).interval_millis


def test_checks_and_what_a_digest_covers_are_shown(collector):
    held = model(1, step_kind="decode")
    held.weights.bytes = 5 << 20
    chosen = [Check(name="hooks"), Check(name="layers", model="gpt2", state=Check.OFF)]
    packed = Check(name="checksums", model="gpt2", state=Check.PARTIAL, reason="9 are packed")
    beat(collector, heartbeat("a", service="checked", models=[held], checks=[*chosen, packed]))
    beat(collector, heartbeat("b", service="checked", checks=chosen))
    beat(collector, heartbeat("c", service="checked", models=[model(1)]))  # an older agent

    impaired, _, older = collector.api("workers", service="checked")["workers"]
    assert impaired["checks"] == [
        {"name": "hooks", "model": None, "state": "on", "reason": None},
        {"name": "layers", "model": "gpt2", "state": "off", "reason": None},
        {"name": "checksums", "model": "gpt2", "state": "partial", "reason": "9 are packed"},
    ]
    assert older["checks"] == []
    models = (one["heartbeat"]["models"][0] for one in (impaired, older))
    assert [(one["bytes"], one["step_kind"]) for one in models] == [
        (5 << 20, "decode"),
        (None, None),
    ]
    _, first, second, _ = cli(collector, "workers", "--service", "checked").splitlines()
    assert "checksums partial" in first
    assert "1 on, 1 off" in second
    shown = cli(collector, "workers", "a", "--service", "checked")
    assert re.search(r"5\.0 MiB +0 +decode", shown)
    assert re.search("checksums +gpt2 +partial +9 are packed", shown)


def test_a_wrong_canary_is_an_issue_and_shows_on_its_worker_and_its_replica(collector):
    def send_all():
        for worker, value in (("a", 1), ("b", 1), ("odd", 2)):
            held = model(1, canary={"input": 1, "dtype": "float32"})
            run = Run(sketches={"h.0": [1] * 8, "<h.1>": [value] * 8}, loss=2.5)
            write_runs(held.canary, [run, run])
            resource = {names.GPU_ID: f"GPU-{worker}"}
            beat(collector, heartbeat(worker, service="tested", models=[held], resource=resource))
        return collector.api("issues", service="tested", kind="canary")["issues"]

    (issue,) = wait_for(send_all)
    assert issue["title"] == "Canary of gpt2 differs from its peers, first in <h.1>"
    (sample,) = collector.api(f"issues/{issue['id']}")["samples"]
    assert sample["worker"] == "odd"
    assert "on GPU GPU-odd" in sample["message"]
    (replica,) = collector.api("replicas", service="tested", health="unhealthy")["replicas"]
    assert (replica["id"], replica["reasons"][0]["issue"]) == ("odd", issue["id"])
    (worker,) = collector.api("workers", service="tested", worker="odd")["workers"]
    canary = worker["heartbeat"]["models"][0]["canary"]
    assert (canary["state"], canary["layer"], canary["loss"]) == ("wrong", "<h.1>", 2.5)
    shown = cli(collector, "workers", "a", "--service", "tested")
    assert re.search(r"gpt2 +sound +1 +2 +2\.50 +It agrees with 1 peer", shown)
    page = collector.client.get("/fleet", params={"service": "tested", "worker": "odd"}).text
    assert "Against 2 peers with equal weights, &lt;h.1&gt; came out different" in page


@pytest.mark.parametrize("text", ["", "\N{SNOWMAN}" * 1000], ids=["short", "long"])
def test_too_many_checks_are_cut_and_the_impaired_one_stays(collector, text):
    many = [Check(name=text, model=text, state=Check.OFF, reason=text)] * 200
    last = Check(name="probes", state=99, reason="x" * 70_000)
    beat(collector, heartbeat(service="many", checks=[*many, last]))
    (worker,) = collector.api("workers", service="many")["workers"]
    *others, kept = worker["checks"]
    assert 0 < len(others) < 96
    assert (kept["name"], kept["state"], len(kept["reason"])) == ("probes", "unavailable", 300)


def test_a_late_heartbeat_does_not_undo_a_goodbye(collector):
    late = heartbeat(service="late")
    beat(collector, heartbeat(service="late", goodbye=True))
    beat(collector, late)
    assert len(collector.api("workers", service="late", state="left")["workers"]) == 1
    assert collector.api("workers", service="late", state="live")["workers"] == []
    assert len(collector.api("workers", service="late", state="live,left")["workers"]) == 1


def test_a_worker_that_crashed_has_left_but_is_told_from_one_that_shut_down(collector):
    beat(collector, heartbeat("calm", service="ends", goodbye=True))
    beat(collector, heartbeat("killed", service="ends", goodbye=True, crashed=True))
    left = collector.api("workers", service="ends", state="left")["workers"]
    assert [(one["state"], one["heartbeat"]["crashed"]) for one in left] == [
        *(("left", False), ("left", True))
    ]
    _, calm, killed = cli(collector, "workers", "--service", "ends").splitlines()
    assert ("crashed" in calm, "left (crashed)" in killed) == (False, True)

    def page(**query):
        return collector.client.get("/fleet", params={"service": "ends", **query}).text

    assert "1 crashed" in page()
    assert page().index(">killed<") < page().index(">calm<")
    assert [f">{name}<" in page(q="crashed") for name in ("calm", "killed")] == [False, True]
    assert [">crashed<" in page(worker=name) for name in ("calm", "killed")] == [False, True]


@pytest.mark.parametrize(
    ("service", "checksums", "uncompared"),
    [
        ("all-different", [(1, 1), (2, 2), (3, 3)], 3),
        ("one-random", [(9, 1), (9, 2), (9, 3)], 0),
        ("one-damaged", [(9, 1), (9, 1), (9, 1), (9, 2)], 0),
        ("too-few", [(1, 1), (2, 2)], 0),
    ],
)
def test_replicas_whose_weights_all_differ_are_said_to_be_uncompared(
    collector, service, checksums, uncompared
):
    for number, checksum in enumerate(checksums):
        beat(collector, heartbeat(f"w{number}", service=service, models=[model(*checksum)]))
    (listed,) = collector.api("models", service=service)["models"]
    assert listed["uncompared"] == uncompared
    page = collector.client.get("/fleet", params={"service": service}).text
    for shown in (page, cli(collector, "models", "--service", service)):
        assert ("not compared" in shown) == ("version of its own" in shown) == bool(uncompared)


def test_parameters_are_asked_for_until_any_replica_has_sent_them(collector):
    def wanted(worker, **options):
        sent = heartbeat(worker, service="lists", models=[model(5, 6, **options)])
        return list(beat(collector, sent).wanted_digests)

    assert wanted("w1", listed=False) == [model(5, 6).weights.digest]
    assert wanted("w1") == []
    assert wanted("w2", listed=False) == []


def test_bad_heartbeats_are_refused_and_odd_ones_break_no_list(collector):
    def post(content, **headers):
        headers = PROTOBUF | {name.replace("_", "-"): value for name, value in headers.items()}
        return collector.client.post("/v1/heartbeat", content=content, headers=headers).status_code

    assert post(b"\xff\xff") == post(b"") == 400
    assert post(Heartbeat(resource=b"\xff").SerializeToString()) == 400
    assert post(b"{}", content_type="application/json") == 415
    assert post(heartbeat(settings=["x" * 70_000]).SerializeToString()) == 413
    with pytest.raises(grpc.RpcError) as caught:
        beat(collector, b"\xff\xff", over="grpc")
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    odd = heartbeat("\x1b[2J", service="odd", sequence=2**64 - 1, started_unix_micro=2**63 - 1)
    odd.gpus.add().xids.add(time_unix_micro=-(2**63))
    assert post(gzip.compress(odd.SerializeToString()), content_encoding="gzip") == 200
    shown = cli(collector, "workers", "--service", "odd") + cli(collector, "workers", "\x1b[2J")
    assert shown.count(r"\x1b[2J") == 2


def test_workers_shows_gpu_health_and_workers_of_other_sdks(collector):
    gpu = Gpu(uuid="GPU-1", memory_used_bytes=20 << 30, memory_total_bytes=80 << 30)
    gpu.temperature_celsius, gpu.ecc_uncorrected = 71, 2
    gpu.xids.append(Xid(code=79, time_unix_micro=1_750_000_000 * 10**6))
    gpu.readings.add(throttle_reasons=0x24, power_watts=348, power_limit_watts=350, nvlinks=0)
    gpu.xids.append(Xid(code=13))  # an application's, which is no fault
    beat(collector, heartbeat("ours", service="mixed", gpus=[gpu], models=[model()], steps=1234))
    sent = batch(log(), service="mixed", worker="theirs")
    send(collector, sent.data, signal=sent.signal)

    _, ours, theirs = cli(collector, "workers", "--service", "mixed").splitlines()
    for part in ("live", "1,234", "25% memory, 71 °C, Xid 79, 2 ECC errors", "gpt2:1"):
        assert part in ours
    assert theirs.split()[:3] == ["theirs", "mixed", "-"]
    shown = cli(collector, "workers", "ours")
    for part in ("20.0 GiB of 80.0 GiB", "power cap, thermal", "348 W, limit 350 W", "0 up"):
        assert part in shown
    assert "no heartbeats" in cli(collector, "workers", "theirs")
    shown = cli(collector, "replicas", "ours", "--gpu", "GPU-1")
    assert ["drain", "ours,", "GPU", "GPU-1", "(gpu_fault)"] in map(str.split, shown.splitlines())
    assert "no such worker" in cli(collector, "workers", "nobody", status=4)
    assert "state must be" in cli(collector, "workers", "--state", "dead", status=2)


def test_a_setting_reaches_only_its_targets_and_the_newest_comes_last(collector):
    everyone = add(collector, service="aim", sample_ratio=0)
    holders = add(collector, model="aimed", probe_depth="leaves")
    one = add(collector, service="aim", worker="w2", profile_steps=3)
    fields = {"service": "aim", "models": [model(name="aimed")]}
    wait_for(lambda: given(collector, "w2", **fields) == [everyone, holders, one])
    assert given(collector, "w1", service="aim") == [everyone]
    assert given(collector, "w2", service="other") == []
    ratio, depth = beat(collector, heartbeat("w1", **fields)).settings
    assert (ratio.WhichOneof("value"), depth.model) == ("sample_ratio", "aimed")
    assert 0 < ratio.remaining_millis <= 900_000


def test_a_setting_expires(collector):
    brief = add(collector, service="brief", sample_ratio=1, seconds=1)
    wait_for(lambda: brief not in [one["id"] for one in collector.api("settings")["settings"]])
    assert given(collector, "w1", service="brief") == []


def test_the_command_line_sets_lists_and_unsets(collector):
    arguments = ("--service", "shell", "--log-level", "sched*=VERBOSE", "--for", "2m", "--json")
    made = json.loads(cli(collector, "set", *arguments))["id"]
    (setting,) = wait_for(lambda: beat(collector, heartbeat(service="shell")).settings)
    assert (setting.log_level.pattern, setting.log_level.level) == ("sched*", "verbose")
    assert setting.remaining_millis <= 120_000

    beat(collector, heartbeat(service="shell", settings=[made]))
    (row,) = [row for row in cli(collector, "settings").splitlines() if row.startswith(made)]
    assert row.split()[-3:] == ["1", "service", "shell"]
    assert "sched*=verbose" in cli(collector, "unset", made)
    wait_for(lambda: given(collector, "w1", service="shell") == [])
    cli(collector, "unset", made, status=4)


def test_a_setting_for_the_start_of_an_id_says_that_it_reaches_nobody(collector):
    beat(collector, heartbeat("named-in-full"))
    for worker, warns in (("named-in", True), ("named-in-full", False)):
        said = cli(collector, "set", "--worker", worker, "--profile-steps", "1")
        assert ("no worker has exactly that id" in said) == warns
        cli(collector, "unset", said.split()[0])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--sample-ratio 1", "whom it is for"),
        ("--service s", "exactly one of --log-level"),
        ("--service s --sample-ratio 2", "sample_ratio"),
        ("--service s --sample-ratio nan", "0 to 1"),
        ("--service s --log-level loud", "'verbose'"),
        ("--service s --log-level *a*b*c*d*=info", "4 wildcards"),
        ("--service s --probe-depth all", "'leaves'"),
        ("--service s --profile-steps 1 --for 2d", "24h"),
        ("--service s --profile-steps 1 --for soon", "such as"),
    ],
)
def test_a_bad_setting_is_explained(collector, arguments, complaint):
    assert complaint in cli(collector, "set", *arguments.split(), status=2)


@pytest.mark.parametrize(
    "body",
    [
        '{"service": "s", "command": "ls"}',
        '{"service": "s", "sample_ratio": NaN}',
        '{"service": "\\ud800", "sample_ratio": 1}',
        '{"service": "s", "\\ud800": 1}',
        '{"service": "s", "sample_ratio": 1, "profile_steps": 1}',
    ],
)
def test_only_the_fixed_list_can_be_set(collector, body):
    headers = {"content-type": "application/json"}
    response = collector.client.post("/api/v1/settings", content=body, headers=headers)
    assert response.status_code == 400


def test_the_config_files_grouping_rules_apply(collector):
    sent = batch(error("no such bucket"), error("the volume is gone"), service="ruled")
    send(collector, sent.data, signal=sent.signal)
    assert [issue["count"] for issue in collector.api("issues", service="ruled")["issues"]] == [2]
