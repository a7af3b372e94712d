import time

import pytest
import torch

import tensortap as tap
from tensortap._core.step import Step
from tensortap_proto.fleet_pb2 import HeartbeatReply, Setting

log = tap.logger("kv.cache")


def send(fleet, *settings, millis=60_000):
    """Return once the worker has read a reply with these settings."""
    made = [Setting(id=f"s{n}", remaining_millis=millis, **each) for n, each in enumerate(settings)]
    fleet.fleet_reply = HeartbeatReply(interval_millis=50, settings=made)
    seen = len(fleet.heartbeats)
    fleet.wait_for(lambda: len(fleet.heartbeats) >= seen + 2)
    return list(fleet.heartbeats[-1].settings)


def level(pattern, name):
    return {"log_level": {"pattern": pattern, "level": name}}


def test_a_log_level_beats_the_workers_own_until_it_is_withdrawn(fleet):
    tap.init(endpoint=fleet.endpoint, log_level="kv.cache=error")
    assert send(fleet, level("kv.*", "info"), level("kv.*", "verbose")) == ["s0", "s1"]
    log.verbose("heard")
    assert not tap.logger("other").is_enabled("info")
    assert send(fleet) == []
    log.warning("unheard")
    assert tap.flush(20)
    assert [record.body.string_value for record in fleet.logs] == ["heard"]


def test_a_setting_expires_while_the_collector_is_away(fleet):
    tap.init(endpoint=fleet.endpoint)
    send(fleet, level("*", "verbose"), millis=500)
    fleet.stall()
    deadline = time.monotonic() + 20
    while log.is_enabled("verbose") and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not log.is_enabled("verbose")


def test_settings_end_with_the_agent(fleet, sink):
    tap.init(endpoint=fleet.endpoint)
    send(fleet, level("*", "verbose"))
    assert log.is_enabled("verbose")
    tap.init(endpoint=sink.endpoint)
    assert not log.is_enabled("verbose")


@pytest.mark.parametrize(("own", "live", "kept"), [(1, 0, "after"), (0, 1, "during")])
def test_sampling_follows_the_setting_and_goes_back(fleet, own, live, kept):
    tap.init(endpoint=fleet.endpoint, sample_ratio=own)
    send(fleet, {"sample_ratio": live})
    tap.begin("op", "during").end()
    send(fleet)
    tap.begin("op", "after").end()
    assert tap.flush(20)
    assert [span.name for span in fleet.spans] == [kept, "events.unsent"]


def test_probe_depth_reaches_the_named_model_even_if_it_is_watched_later(fleet, watch_stub):
    tap.init(endpoint=fleet.endpoint)
    other, leaves = watch_stub("bert"), {"probe_depth": "leaves", "model": "gpt2"}
    send(fleet, leaves)
    named = watch_stub("gpt2")
    send(fleet, leaves)
    assert (named.depth, other.depth) == ("leaves", None)
    send(fleet)
    assert named.depth is None


def test_a_profile_covers_so_many_steps_once_and_logs_where_it_is(fleet):
    tap.init(endpoint=fleet.endpoint)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with tap.watch(model, name="tiny"):
        model(torch.ones(1, 2))
        for _ in range(2):
            send(fleet, {"profile_steps": 2})
            for _ in range(3):
                model(torch.ones(1, 2))
    assert tap.flush(20)
    traces = {span.trace_id for span in fleet.named("torch.profiler")}
    assert len(traces) == 2
    assert {span.trace_id for span in fleet.named("aten::linear")} == traces
    assert {record.trace_id for record in fleet.logs} == traces


def test_a_profile_that_is_withdrawn_in_a_step_still_stops_the_profiler(fleet, watch_stub):
    tap.init(endpoint=fleet.endpoint)
    model = watch_stub("gpt2")
    send(fleet, {"profile_steps": 50})
    model.observer.before_step(Step())
    send(fleet)
    model.observer.after_step()
    assert model.observer is None
    assert not torch.autograd._profiler_enabled()
    assert tap.flush(20)


def test_invalid_and_unknown_settings_are_ignored_and_the_rest_apply(fleet):
    tap.init(endpoint=fleet.endpoint)
    invalid = [{}, {"sample_ratio": float("nan")}, {"probe_depth": "x"}, level("*", "loud")]
    assert send(fleet, level("*", "info"), level("*a" * 20, "info"), *invalid) == ["s0"]
    assert log.is_enabled("info")
    assert tap.counters()["live_settings.ignored"] >= 5


def test_a_worker_can_opt_out(fleet):
    tap.init(endpoint=fleet.endpoint, live_settings=False)
    assert send(fleet, level("*", "verbose")) == []
    assert not log.is_enabled("verbose")
