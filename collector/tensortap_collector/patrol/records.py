"""What the patrol finds, as the OTLP error records from which every issue is made."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_ERROR
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.analyze.replicas import Outlier
from tensortap_collector.patrol.silence import Cut
from tensortap_collector.store.fleet_beats import Beat, Pulse
from tensortap_proto import attributes as names

_SCOPE = "tensortap.patrol"
_NAMED_WORKERS = 10

_Attributes = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True, slots=True)
class Report:
    key: str  # equal for the same finding, in any round and at any collector
    payload: bytes  # an OTLP logs request


def vanished(beat: Beat, now: int) -> Report:
    pulse, heartbeat = beat.pulse, beat.heartbeat
    where = f" on {beat.worker.host}" if beat.worker.host else ""
    evidence = [
        f"{pulse.worker}{where} has sent no heartbeat for {(now - pulse.seen) / 1000:.0f} s."
        f" It had run {heartbeat.steps:,} steps."
    ]
    if pulse.relay:
        evidence.append(f"It was heard through the relay {pulse.relay}.")
    for gpu in heartbeat.gpus:
        if gpu.xids:
            evidence.append(f"{gpu.uuid} had reported Xid {gpu.xids[-1].code}.")
    attributes: dict[str, str | Sequence[str]] = {
        names.ISSUE_KIND: "vanished",
        names.FINGERPRINT: ["vanished"],
    }
    if len(heartbeat.models) == 1:
        attributes[names.MODEL_NAME] = heartbeat.models[0].name
        attributes[names.MODEL_VERSION] = heartbeat.models[0].version
    resource = Resource.FromString(heartbeat.resource)
    title = "Worker vanished without a goodbye"
    return Report(
        json.dumps(["vanished", pulse.member.decode(), pulse.seen]),
        _request(resource, now, title, " ".join(evidence), attributes),
    )


def cut_off(cut: Cut, now: int) -> Report:
    """The route is the culprit, so the record is its own and none of its workers'."""
    kind, name = cut.route
    workers = sorted(pulse.worker for pulse in cut.pulses)
    listed = ", ".join(workers[:_NAMED_WORKERS]) + (", …" if workers[_NAMED_WORKERS:] else ".")
    evidence = f"All {len(workers):,} workers of the {kind} {name} are silent: {listed}"
    owner = {names.SERVICE_NAME: f"tensortap-{kind}", names.SERVICE_INSTANCE_ID: name}
    attributes = {names.ISSUE_KIND: "vanished", names.FINGERPRINT: ["unreachable"]}
    title = f"All the workers of a {kind} went silent together"
    return Report(
        json.dumps(["unreachable", kind, name, max(pulse.seen for pulse in cut.pulses)]),
        _request(Resource(attributes=_pairs(owner)), now, title, evidence, attributes),
    )


def outlier_key(outlier: Outlier, pulse: Pulse) -> str:
    return json.dumps([*outlier.fingerprint, outlier.replica.model.version, pulse.member.decode()])


def outlying(outlier: Outlier, beat: Beat, now: int) -> Report:
    attributes: _Attributes = {
        names.ISSUE_KIND: outlier.kind,
        names.FINGERPRINT: outlier.fingerprint,
        names.ISSUE_TENSOR: outlier.tensor,
        names.MODEL_NAME: outlier.replica.model.name,
        names.MODEL_VERSION: outlier.replica.model.version,
    }
    resource = Resource.FromString(beat.heartbeat.resource)
    return Report(
        outlier_key(outlier, beat.pulse),
        _request(resource, now, outlier.title, outlier.evidence, attributes),
    )


def _request(
    resource: Resource, now: int, title: str, evidence: str, attributes: _Attributes
) -> bytes:
    request = ExportLogsServiceRequest()
    scope = request.resource_logs.add(resource=resource).scope_logs.add()
    scope.scope.name = _SCOPE
    scope.log_records.add(
        time_unix_nano=now * 10**6,
        observed_time_unix_nano=now * 10**6,
        severity_number=SEVERITY_NUMBER_ERROR,
        severity_text="ERROR",
        body=_value(f"{title}\n{evidence}"),
        attributes=_pairs(attributes),
    )
    return request.SerializeToString()


def _pairs(attributes: _Attributes) -> list[KeyValue]:
    return [KeyValue(key=key, value=_value(value)) for key, value in attributes.items() if value]


def _value(value: str | Sequence[str]) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=value)
    return AnyValue(array_value=ArrayValue(values=map(_value, value)))
