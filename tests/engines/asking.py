"""What a user would ask the collector about one service."""

import base64
import json
import subprocess
import sys
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.collector import clean_environment, wait_for
from tests.support.otlp_sink import attributes

_ANALYSIS_SECONDS = 4  # for a worker that has vanished to become an issue
_LOSS_SECONDS = 15  # for which the collector lets a replica's peers speak before its loss

GUESSING = "Canary of model is closer to guessing than to a working model"
# These serve a model that was cut to a few layers, and so is garbage. The issue that says so is
# true, comes at no fixed time, and has a test of its own.
serving_cuts = set()


def issues(collector, service, *, known=False, **filters):
    found = collector.api("issues", service=service, status="open,regressed", **filters)["issues"]
    is_hidden = service in serving_cuts and not known
    return [one for one in found if not (is_hidden and one["title"] == GUESSING)]


def resolve_pauses(collector, service):
    """A starting engine holds the GIL for seconds on a busy machine, and the tests' heartbeats are
    so frequent that it may vanish then. If it does so again, the issue comes back.
    """
    for issue in issues(collector, service, kind="vanished"):
        path = f"/api/v1/issues/{issue['id']}/status"
        collector.client.post(path, json={"status": "resolved"}).raise_for_status()


def issue_of(collector, service, request_id):
    """The one issue of a request, once it has come."""
    (issue,) = wait_for(lambda: issues(collector, service, request_id=request_id))
    return issue


def titles(collector, service, **filters):
    return sorted(issue["title"] for issue in issues(collector, service, **filters))


def workers(collector, service):
    return collector.api("workers", service=service)["workers"]


def ranks(collector, service):
    """The workers that run a model, each with that under `model`."""
    served = ((one, (one["heartbeat"] or {}).get("models")) for one in workers(collector, service))
    return [
        worker | {"model": models[0]}
        for worker, models in served
        if models and worker["role"] == "rank"
    ]


def canary_runs(collector, service):
    """How many there have been, by the id of each rank that has had its first two."""
    canaries = {one["id"]: one["model"]["canary"] for one in ranks(collector, service)}
    return {rank: one["runs"] for rank, one in canaries.items() if one and one["runs"] >= 2}


def judged(collector, service):
    """Wait until whatever the canaries so far would raise has been raised."""
    for rank in ranks(collector, service):
        if (canary := rank["model"]["canary"]) and canary["runs"] == 2:
            time.sleep(max(_LOSS_SECONDS - canary["age_seconds"], 0))
    caught_up(collector, service)
    time.sleep(_ANALYSIS_SECONDS)


def replicas(collector, service):
    return collector.api("replicas", service=service)["replicas"]


def request(collector, request_id, until=lambda found: True):
    """A request's page, once its engine has finished it and `until` holds of it."""

    def whole():
        answer = collector.client.get(f"/api/v1/requests/{request_id}")
        found = answer.json()
        ended = answer.is_success and found["finish_reason"] and found["outcome"] != "running"
        return ended and until(found) and found

    return wait_for(whole)


def spans(collector, service, name):
    """The attributes of all spans of that name, in the order of their arrival."""
    found, paging = [], {}
    while True:
        page = collector.api("batches", signal="traces", service=service, **paging)
        for batch in page["batches"]:
            sent = ExportTraceServiceRequest.FromString(base64.b64decode(batch["data"]))
            scopes = (scope for one in sent.resource_spans for scope in one.scope_spans)
            found += (
                attributes(one) for scope in scopes for one in scope.spans if one.name == name
            )
        if not page["next_cursor"]:
            return found
        paging = {"cursor": page["next_cursor"]}


def checks(worker):
    return {check["name"]: check["state"] for check in worker["checks"]}


def caught_up(collector, service):
    """Wait for two more heartbeats from each worker. Its errors travel faster."""

    def heard():
        return {one["id"]: one["last_seen"] for one in workers(collector, service)}

    for _ in range(2):
        before = heard()
        wait_for(lambda: before.items().isdisjoint(heard().items()))  # noqa: B023


def settled_issues(collector, service):
    """The issues of a service that has ended, once no more can come."""
    wait_for(lambda: all(worker["state"] != "live" for worker in workers(collector, service)))
    time.sleep(_ANALYSIS_SECONDS)
    return issues(collector, service)


def settled_titles(collector, service):
    return sorted(issue["title"] for issue in settled_issues(collector, service))


def command(collector, *arguments):
    line = [sys.executable, "-m", "tensortap_collector", *arguments, "--json"]
    env = clean_environment(TENSORTAP_URL=str(collector.client.base_url))
    return json.loads(subprocess.run(line, env=env, capture_output=True, check=True).stdout)
