"""What a user would ask the collector about one service."""

import json
import subprocess
import sys
import time

from tests.support.collector import clean_environment, wait_for

_ANALYSIS_SECONDS = 4  # for a worker that has vanished to become an issue


def issues(collector, service, **filters):
    return collector.api("issues", service=service, **filters)["issues"]


def issue_of(collector, service, request_id):
    """The one issue of a request, once it has come."""
    (issue,) = wait_for(lambda: issues(collector, service, request_id=request_id))
    return issue


def titles(collector, service, **filters):
    return sorted(issue["title"] for issue in issues(collector, service, **filters))


def workers(collector, service):
    return collector.api("workers", service=service)["workers"]


def ranks(collector, service):
    """The workers that have a model, each with that under `model`."""
    served = ((one, (one["heartbeat"] or {}).get("models")) for one in workers(collector, service))
    return [worker | {"model": models[0]} for worker, models in served if models]


def checks(worker):
    return {check["name"]: check["state"] for check in worker["checks"]}


def caught_up(collector, service):
    """Wait for three more heartbeats from each worker. Its errors travel faster."""

    def heard():
        return {one["id"]: one["last_seen"] for one in workers(collector, service)}

    for _ in range(3):
        before = heard()
        wait_for(lambda: before.items().isdisjoint(heard().items()))  # noqa: B023


def settled_titles(collector, service):
    """The issues of a service that has ended, once no more can come."""
    wait_for(lambda: all(worker["state"] != "live" for worker in workers(collector, service)))
    time.sleep(_ANALYSIS_SECONDS)
    return titles(collector, service)


def command(collector, *arguments):
    line = [sys.executable, "-m", "tensortap_collector", *arguments, "--json"]
    env = clean_environment(TENSORTAP_URL=str(collector.client.base_url))
    return json.loads(subprocess.run(line, env=env, capture_output=True, check=True).stdout)
