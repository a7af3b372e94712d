"""Collectors with a small fleet, with a busy one, and with tokens and no data; one Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import simulated_events as events
from tests.support.batches import batch
from tests.support.busy_fleet import busy_collector
from tests.support.collector import running_collector
from tests.support.simulated_fleet import SimulatedFleet

# So long between heartbeats that no worker is missed while the tests run.
CONFIG = """
heartbeat_seconds = 300
jaeger_url = "https://jaeger.example"
"""
FAULTS = (
    events.bad_host,
    events.bad_version,
    events.failure_in_three_forms,
    events.status_report,
    events.error_storm,
    events.xid_event,
    events.nan_in_a_layer,
    events.stuck_step,
)


class HastyFleet(SimulatedFleet):
    def round(self, **options):
        self._next_round = 0
        super().round(**options)


@pytest.fixture(scope="package")
def collector():
    """Shared, so a test that adds data uses a service of its own.

    `workers` are the simulated ones, and `planted` has each fault's outcome by its name.
    """
    with (
        running_collector(config=CONFIG) as running,
        HastyFleet(running.grpc, size=48, seed=5) as fleet,
    ):
        fleet.run(rounds=3)
        running.planted = {fault.__name__: fault(fleet) for fault in FAULTS}
        fleet.round()
        running.workers = fleet.workers
        yield running


@pytest.fixture(scope="package")
def busy():
    """A live fleet of 500 workers with 300 issues, as `busy_collector` describes.

    Shared, so a test that adds data uses a service of its own, and puts back a status that it sets.
    """
    with busy_collector() as running:
        yield running


@pytest.fixture(scope="package")
def empty_collector():
    """It stays empty. Its tokens are "ingest", "read" and "admin", and its client has the last."""
    tokens = {f"TENSORTAP_{name.upper()}_TOKEN": name for name in ("ingest", "read", "admin")}
    with running_collector(env=tokens, token="admin") as running:
        yield running


@pytest.fixture
def send(collector):
    """Sends spans or log records, with the options of `batches.batch`."""

    def send(*records, to=collector, **origin):
        sent = batch(*records, **origin)
        headers = {"content-type": "application/x-protobuf"}
        path = "/v1/traces" if hasattr(records[0], "parent_span_id") else "/v1/logs"
        to.client.post(path, content=sent.data, headers=headers).raise_for_status()

    return send


@pytest.fixture(scope="package")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)  # for a loaded machine
    with (
        sync_playwright() as playwright,
        contextlib.closing(
            playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        ) as launched,
    ):
        yield launched


@pytest.fixture
def page(browser, collector):
    """A tab in which `goto("/")` is `collector`. Script errors and CSP violations fail it."""
    yield from _tab(browser, collector)


@pytest.fixture
def busy_page(browser, busy):
    """Like `page`, for `busy`."""
    yield from _tab(browser, busy)


def _tab(browser, collector):
    complaints = []

    def note(message):
        # A page with status 404 is reported like this too.
        if message.type == "error" and "the server responded with a status" not in message.text:
            complaints.append(message.text)

    with contextlib.closing(browser.new_context(base_url=collector.url)) as context:
        tab = context.new_page()
        tab.on("console", note)
        tab.on("pageerror", lambda error: complaints.append(str(error)))
        yield tab
    assert not complaints
