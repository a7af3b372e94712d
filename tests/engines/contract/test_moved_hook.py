"""A release that has renamed a method which the plugin hooks. All else must go on."""

import json

import httpx
import pytest

from tests.engines import asking
from tests.engines.models import BAD
from tests.support.collector import wait_for


@pytest.fixture(scope="module")
def server(serve, small_model):
    env = {"TENSORTAP_STUCK_STEP": "10000", "TENSORTAP_FAIL_HEALTH": "1"}
    return serve("moved", small_model, env=env, moved=True, fork=True).ready()


def test_that_part_is_off_and_says_why_once(server, collector):
    method, check = server.MOVABLE
    request_id = server.complete("The sky is", ignore_eos=True)["id"]
    assert asking.request(collector, request_id, lambda found: found["steps"] == 4)["issues"] == []

    (rank,) = asking.ranks(collector, "moved")
    assert (asking.checks(rank)["steps"], asking.checks(rank)["checksums"]) == ("on", "on")
    (replica,) = asking.replicas(collector, "moved")
    for shown in (rank, replica):
        (off,) = (one for one in shown["checks"] if one["name"] == check)
        assert off["state"] == "unavailable"
        assert method in off["reason"]
    assert server.output().count(f"{check!r} check is unavailable") == 1
    assert server.is_healthy()
    assert asking.titles(collector, "moved") == []


def test_a_nan_is_still_found(server, collector):
    request_id = server.complete(BAD, max_tokens=1)["id"]
    assert asking.issue_of(collector, "moved", request_id)["title"].startswith("NaN in")


def test_a_hang_is_stuck_names_its_request_and_fails_the_health_check(server, collector):
    server.plant("stall_in", "model.layers.1")
    with pytest.raises(httpx.ReadTimeout):
        server.complete("Hello", request_id="hung", timeout=12)
    issue = asking.issue_of(collector, "moved", "hung")
    assert issue["title"].startswith("A step of model is stuck: it has not ended")
    assert "faults.py" in json.dumps(collector.api(f"issues/{issue['id']}"))
    wait_for(lambda: not server.is_healthy())
