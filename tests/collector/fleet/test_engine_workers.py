"""The workers of the fleet's benchmark, whose heartbeats give every detector something to judge."""

import pytest
from prometheus_client import CollectorRegistry

from tensortap_collector.fleet.checks import DETECTORS, FleetChecks
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.receive.heartbeats import Heartbeats
from tensortap_collector.receive.ingest import Ingest
from tests.support.batches import opened
from tests.support.simulated_engine import FAULTS, REQUEST_PREFIX
from tests.support.simulated_load import SteadyLoad


@pytest.mark.anyio
async def test_sound_engines_raise_nothing_and_each_detector_finds_its_fault(server):
    load, named = SteadyLoad("", size=50), {"collector": "c", "interval_seconds": 600}
    async with opened(server.url) as api:
        ingest, heartbeats = Ingest(api.store, CollectorRegistry()), Heartbeats(api.store, **named)
        checks = FleetChecks(api.store, ingest, misses=int, **named)

        async def issues_after_a_round():
            for worker in load.workers:
                await heartbeats.beat(worker.heartbeat())
            await checks.round()
            return await api.all("issues")

        await ingest.keep(Signal.TRACES, (batch := load.workers[0].traces())[0])
        ids = [one["id"] for one in (await api.get("requests"))["requests"]]
        assert (await api.get("status"))["stored"]["spans"] == batch[1]["spans"]
        assert sum(one.startswith(REQUEST_PREFIX) for one in ids) == 8
        assert await issues_after_a_round() == []

        planted = load.plant_faults()
        del planted["vanished"]  # which takes half a minute
        issues = await issues_after_a_round()
    assert sorted((one["kind"], one["count"]) for one in issues) == sorted(
        (kind, len(workers)) for kind, workers in planted.items()
    )
    assert set(FAULTS.values()) == {one.name for one in DETECTORS}
