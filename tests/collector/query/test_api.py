import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensortap_collector.query.params import cursor_for
from tensortap_proto import attributes as names
from tests.support.batches import (
    anomaly,
    error,
    exception,
    log,
    opened,
    pairs,
    span,
    tensor,
    trace_id,
    window,
)

pytestmark = pytest.mark.anyio

LISTS = ("issues", "logs", "tensors", "workers", "models")


async def test_an_empty_store_answers_with_empty_lists(api):
    for name in LISTS:
        assert (await api.get(name)).items() >= {name: [], "next_cursor": None}.items()
    assert (await api.get("status"))["stored"] == {"spans": 0, "logs": 0, "metric_points": 0}


async def test_workers_and_models_are_listed_once_each(api):
    for n in range(15):
        resource = {names.HOST_NAME: "gpu-17", names.RANK: n % 5}
        summary = window(tensor("h.0"), version="2" if n % 5 == 4 else "1")
        await api.send(summary, worker=f"w{n % 5}", resource=resource)
    await api.send(log(), service="llm2", worker="x", resource={names.MODEL_NAME: "t5"})

    workers = await api.all("workers", service="llm", limit=2)
    models = await api.all("models", limit=1)

    assert [(w["id"], w["host"], w["rank"], w["gpu"]) for w in workers] == [
        (f"w{n}", "gpu-17", str(n), None) for n in range(5)
    ]
    assert [(m["service"], m["name"], m["version"], m["workers"]) for m in models] == [
        *(("llm", "gpt2", "1", 4), ("llm", "gpt2", "2", 1), ("llm2", "t5", None, 1))
    ]


async def test_a_bad_request_gets_a_message_that_names_the_cause(server):
    async with opened(server.url) as api:
        await api.send(error())
        (issue,) = await api.all("issues")
        for path, status, word in [
            ("issues?limit=0", 400, "limit"),
            ("logs?limit=1001", 400, "limit"),
            ("workers?limit=²", 400, "limit"),
            ("models?cursor=é", 400, "cursor"),
            ("logs?cursor=abcdefgh", 400, "cursor"),
            ("logs?severity=loud", 400, "severity"),
            ("logs?since=yesterday", 400, "since"),
            ("logs?trace=12", 400, "trace id"),
            ("tensors?layer=h.0", 400, "'layer'"),
            (f"logs?text={'a' * 1001}", 400, "text"),
            ("issues?status=open&status=muted", 400, "status must be given only once"),
            ("workers?state=live,dead", 400, "state"),
            ("issue", 404, "no such route"),
            (f"issues/{issue['id']}/status", 405, "POST"),
            ("traces/xyz", 400, "trace id"),
            (f"traces/{trace_id(5).hex()}", 404, "no such trace"),
            ("issues/0123456789abcdef", 404, "no such issue"),
            (f"issues/{issue['id']}:recent", 404, "no such issue"),
        ]:
            response = await api.http.get(path)
            assert response.status_code == status, path
            assert word in response.json()["error"]


async def test_extreme_times_and_another_lists_cursors_are_harmless(api):
    await api.send(error())
    for since in ("0001-01-01T00:00:00+23:00", "999999999999d"):
        assert len(await api.all("logs", since=since)) == 1
    assert await api.all("logs", since="9999-12-31T23:59:59-23:00") == []
    for name in LISTS:
        for position in (b"\0", b"\xff" * 50, b'["llm", "w1"]'):
            response = await api.http.get(name, params={"cursor": cursor_for(position)})
            # A cursor of issues is no position, and to go on from a wrong one would repeat some.
            assert response.status_code == (400 if name == "issues" else 200)


SCALARS = (
    st.floats()
    | st.integers(-(2**63), 2**63 - 1)
    | st.text(max_size=9)
    | st.binary(max_size=9)
    | st.booleans()
)
KEYS = sorted(
    {name for name in vars(names).values() if isinstance(name, str) and "." in name}
    | set(names.TENSOR_STATISTICS.values())
)


async def test_no_value_or_time_breaks_a_script_a_query_or_the_json(api):
    cases = []

    @settings(max_examples=25, derandomize=True, database=None, suppress_health_check=HealthCheck)
    @given(
        st.lists(SCALARS | st.lists(SCALARS, max_size=3), min_size=1, max_size=7),
        st.sampled_from([0, 1, 999, 2**63, 2**64 - 1]),
    )
    def collect(values, at):
        cases.append(({key: values[n % len(values)] for n, key in enumerate(KEYS)}, at))

    collect()
    for odd, at in cases:
        summary = window(tensor("h.0"), at=at)
        blamed = anomaly("h.3", at=at, attributes=odd)
        for each in (summary, blamed):
            each.events[-1].attributes.extend(pairs(odd))
        failed = span(at=at, events=[exception(attributes=odd)])
        assert await api.send(summary, blamed, failed, resource=odd)
        assert await api.send(error(at=at, attributes=odd), resource=odd)
    await api.store.trim()

    issues = [f"issues/{issue['id']}" for issue in await api.all("issues")]
    for path in (*LISTS, *issues, f"traces/{trace_id(1).hex()}"):
        response = await api.http.get(path)
        assert response.status_code == 200
        json.loads(response.text, parse_constant=pytest.fail)


async def test_a_bad_body_gets_a_message_that_names_the_cause(server):
    async with opened(server.url) as api:
        for body, words in [
            ('{"service": "llm",}', "not JSON"),
            ("[" * 16_000, "nested"),
            ("[]", "JSON object"),
            ('{"service": "llm", "ratio": 1}', "'ratio': unknown field"),
            ('{"service": "llm", "log_level": "info"}', "'log_level': must be an object"),
        ]:
            headers = {"content-type": "application/json"}
            response = await api.http.post("settings", content=body, headers=headers)
            assert response.status_code == 400
            assert words in response.json()["error"]


async def test_a_times_offset_needs_no_escaping(server):
    async with opened(server.url) as api:
        await api.send(error())  # at 15:06:40 UTC
        for since, count in [("17:06:39.5+02:00", 1), ("17:06:41+02:00", 0)]:
            response = await api.http.get(f"issues?since=2025-06-15T{since}")
            assert len(response.json()["issues"]) == count
