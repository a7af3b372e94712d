"""Which replica a process joins, and what it makes of a death there."""

import contextvars
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

import tensortap as tap
from tensortap._base.resource import detect_identity, place
from tensortap._core import agent as agents
from tensortap._core.backlog import backlog
from tensortap.engines import membership
from tensortap.engines.engine import start_agent
from tensortap.engines.serving import ServedRequests
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes


@pytest.fixture(autouse=True)
def _endpoint(sink, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{sink.endpoint}")
    yield
    tap.shutdown()


def own():
    resource = agents.running.config.identity.attributes()
    return resource.get(names.REPLICA), resource.get(names.ROLE)


def child(answers, place):
    start_agent("engine", {}, **place)
    answers.put((agents.running.pipeline.instance_id, *own()))
    tap.shutdown()


def in_child(method, **place):
    context = multiprocessing.get_context(method)
    process = context.Process(target=child, args=[answers := context.SimpleQueue(), place])
    process.start()
    process.join()
    assert process.exitcode == 0
    return answers.get()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_engines_children_join_its_replica_unless_they_begin_a_server(method):
    start_agent("engine", {}, role="frontend", server=membership.OWN)
    first = agents.running.pipeline.instance_id
    assert first.startswith(f"{place()}-{os.getpid()}-")
    assert own() == (first, "frontend")
    assert in_child(method, role="core", data_parallel_rank=1)[1:] == (f"{first}/dp1", "core")
    instance, replica, _ = in_child(method, role="frontend", server=membership.OWN)
    assert replica == instance != first


def test_the_programs_own_agent_learns_its_place_and_keeps_the_rest(sink):
    tap.init(service="mine", instance_id="w", endpoint=sink.endpoint)
    start_agent("engine", {}, role="core", server=membership.meeting_at("leader", 29501))
    start_agent("engine", {names.RANK: 3}, role="rank")
    agent = agents.running
    start_agent("engine", {}, role="frontend")
    assert agents.running is agent
    assert own() == ("leader:29501", "rank")
    resource = agent.config.identity.attributes()
    assert (resource[names.SERVICE_NAME], agent.pipeline.instance_id) == ("mine", "w")


def test_the_users_name_for_a_replica_wins(monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"{names.REPLICA}=blue")
    start_agent("engine", {}, role="frontend", server=membership.OWN)
    assert own() == ("blue", "frontend")


@pytest.mark.parametrize(
    ("variables", "replica"),
    [
        ({"MASTER_ADDR": "leader", "LOCAL_WORLD_SIZE": "2"}, "leader:29500"),
        ({"MASTER_ADDR": "leader", "LOCAL_WORLD_SIZE": "4"}, f"{place()}:29500"),
        ({"MASTER_ADDR": "127.0.0.1", "POD_NAME": "llm-0"}, "llm-0:29500"),
        ({"MASTER_ADDR": "leader", "WORLD_SIZE": "1"}, None),
        ({}, None),
    ],
)
def test_a_job_is_named_after_where_its_ranks_meet(monkeypatch, variables, replica):
    for name, value in (
        {"RANK": "0", "WORLD_SIZE": "4", "MASTER_PORT": "29500"} | variables
    ).items():
        monkeypatch.setenv(name, value)
    assert detect_identity({}).attributes().get(names.REPLICA) == replica


@pytest.mark.parametrize(("changed", "role"), [({}, "child"), ({"LOCAL_RANK": "0"}, "rank")])
def test_a_process_that_only_inherits_a_ranks_variables_is_no_rank(monkeypatch, changed, role):
    job = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    assert [detect_identity({}).shared[names.ROLE] for _ in range(2)] == ["rank", "rank"]
    program = (
        "from tensortap._base.resource import detect_identity;"
        f"print(detect_identity({{}}).shared[{names.ROLE!r}])"
    )
    said = subprocess.check_output([sys.executable, "-c", program], env=os.environ | changed)
    assert said.decode().strip() == role


def die(replica):
    program = (
        f"import os, tensortap; tensortap.init(resource={{{names.REPLICA!r}: {replica!r}}});"
        f"os.kill(os.getpid(), {signal.SIGKILL:d})"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL


def test_only_a_death_in_its_own_server_and_lifetime_explains_an_error(sink, monkeypatch):
    monkeypatch.setattr(backlog, "tick", bool)
    die("s")
    tap.init(resource={names.REPLICA: "s"})
    die("other")
    tap.capture_exception(ValueError("its own"))
    with tap.event("session", "generate", request_id="in-flight"):
        die("s/dp1")
        contextvars.Context().run(ServedRequests("engine").begin, "just-come")
        tap.capture_exception(ValueError("a consequence"))
    assert tap.flush(20)
    sent = [attributes(record) for record in sink.logs]
    echoes = {one.get(names.EXCEPTION_MESSAGE): names.ERROR_ECHO in one for one in sent}
    assert (echoes["its own"], echoes["a consequence"]) == (False, True)
    (joined,) = (one for one in sent if one.get(names.ERROR_COUNT) == 0)
    assert list(joined[names.FINGERPRINT]) == ["crash", "killed"]
    assert sorted(joined[names.REQUEST_ID]) == ["in-flight", "just-come"]
