"""/api/v1/batches, against a real Redis."""

import base64

import anyio
import pytest

from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_collector.query import batches as batch_routes
from tensortap_collector.query.params import cursor_for
from tests.support.batches import SECOND, START, batch, log, span

pytestmark = pytest.mark.anyio

TEN_PAST = "2025-06-15T15:06:50Z"  # START, and ten seconds
TWENTY_PAST = "2025-06-15T15:07:00Z"


async def listed(api, **filters):
    return [base64.b64decode(each["data"]) for each in await api.all("batches", **filters)]


async def test_paging_gives_every_batch_once_and_byte_for_byte(api):
    sent = [batch(log(f"{n}") if n % 3 else span()) for n in range(150)]
    for each in sent:
        await api.add(each)
    for limit in (7, 1000):
        assert sorted(await listed(api, limit=limit)) == sorted(each.data for each in sent)
    assert set(await listed(api, signal="traces")) == {each.data for each in sent[::3]}


async def test_paging_ends_although_data_keeps_arriving(api):
    for _ in range(3):
        await api.send(log())
    first = await api.get("batches", limit=1)
    await anyio.sleep(0.002)  # Positions have milliseconds.
    await api.send(log("later"))
    assert len(await listed(api, cursor=first["next_cursor"])) == 2


async def test_the_range_is_of_the_records_own_times_and_keeps_batches_whole(api, monkeypatch):
    monkeypatch.setattr(batch_routes, "_PAGE_BATCHES", 2)  # So that some pages are empty.
    straddling = batch(log(at=START), log(at=START + 10 * SECOND))
    overlapping = batch(span(at=START + 20 * SECOND + SECOND // 2))
    outside = [batch(log(at=START + n * SECOND)) for n in (1, 2, 9, 20, 21)]
    for each in (*outside, straddling, overlapping):
        await api.add(each)
    found = await listed(api, since=TEN_PAST, until=TWENTY_PAST)
    assert sorted(found) == sorted([straddling.data, overlapping.data])


async def test_another_services_records_are_cut_out_of_a_shared_batch(api):
    ours, theirs = batch(log(), service="llm"), batch(log(), service="search")
    await api.add(Batch.decode(Signal.LOGS, theirs.data + ours.data))
    await api.send(log(), service="search")
    assert await listed(api, service="llm") == [ours.data]


async def test_a_batch_is_known_by_its_id(api):
    await api.send(span())
    (found,) = await api.all("batches")
    assert (await api.get(f"batches/{found['id']}"))["held"]
    assert not (await api.get(f"batches/{'0' * 32}"))["held"]


async def test_bad_parameters_are_explained(api):
    await api.send(span())
    nowhere = batch_routes._CURSOR.pack(0, 1, b"\xff" * 19, b"\xff" * 19)
    assert (await api.get("batches", cursor=cursor_for(nowhere)))["batches"] == []
    for path, message in {
        "batches?until=soon": "until must be an age",
        "batches?since=1m&until=2m": "until must be later than since",
        "batches?signal=spans": "traces, logs, metrics",
        f"batches?cursor={cursor_for(b'of another list')}": "cursor must be",
        "batches/xyz": "32 hex digits",
    }.items():
        response = await api.http.get(path)
        assert (response.status_code, message in response.json()["error"]) == (400, True), path
