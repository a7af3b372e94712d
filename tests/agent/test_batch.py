from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from tensortap._delivery.batch import halves


def _described(payload):
    return [
        (group.schema_url, scope.scope.name, record.time_unix_nano)
        for group in ExportLogsServiceRequest.FromString(payload).resource_logs
        for scope in group.scope_logs
        for record in scope.log_records
    ]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 4), max_size=3), max_size=3))
def test_halves_hold_each_record_once_under_its_own_resource_and_scope(groups):
    request = ExportLogsServiceRequest()
    for g, sizes in enumerate(groups):
        group = request.resource_logs.add(schema_url=f"group {g}")
        for s, size in enumerate(sizes):
            scope = group.scope_logs.add(scope={"name": f"scope {s}"})
            for number in range(size):
                scope.log_records.add(time_unix_nano=number)
    payload = request.SerializeToString()
    records, both = _described(payload), halves(payload)
    if len(records) < 2:
        assert both is None
    else:
        assert [each for half in both for each in _described(half.payload)] == records
        assert [half.records for half in both] == [len(records) // 2, (len(records) + 1) // 2]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.binary(max_size=40))
def test_other_bytes_are_left_whole_or_made_smaller(payload):
    assert all(len(half.payload) < len(payload) for half in halves(payload) or ())
