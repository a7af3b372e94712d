"""What a fleet detector takes and returns, and the error record that a finding becomes."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_ERROR
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.analyze import grouping
from tensortap_collector.analyze.paces import PaceMemory
from tensortap_collector.analyze.peers import Replica
from tensortap_collector.analyze.releases import Release
from tensortap_collector.analyze.values import clip
from tensortap_collector.store.heartbeats import HeartbeatHeader, State, StoredHeartbeat
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Model, Parameter
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import Worker

_SCOPE = "tensortap.fleet"

_Attributes = Mapping[str, str | bytes | Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class FleetSummary:
    """The fleet at one moment. Times are Redis's, in milliseconds."""

    now: int
    collector: str  # the one that checks
    up_since: Mapping[str, int]  # the collectors that are up, and from when without a lapse
    headers: Sequence[HeartbeatHeader] = ()  # of every process
    # The last heartbeat of each process that is overdue.
    overdue: Mapping[HeartbeatHeader, StoredHeartbeat] = field(default_factory=dict)
    # The processes that have or just had a stuck step, with the others of their replicas.
    hung: Sequence[StoredHeartbeat] = ()

    # These are dear to read, so only detectors that compare peers get them.
    live: Mapping[tuple[str, str], StoredHeartbeat] = field(default_factory=dict)  # by worker
    parameters: Mapping[int, Sequence[Parameter]] = field(default_factory=dict)  # by digest
    releases: Sequence[Release] = ()  # of the live models, with those that have ended
    paces: PaceMemory = field(default_factory=PaceMemory)

    @functools.cached_property
    def replicas(self) -> list[Replica]:
        live = self.live.values()
        return [Replica(one.worker, model) for one in live for model in one.heartbeat.models]


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetFinding:
    """A fault with its culprit. A detector returns it for as long as the fault shows."""

    key: str  # equal for the same finding, in any round and at any collector
    kind: IssueKind
    fingerprint: Sequence[str]  # equal for the findings of one issue
    title: str  # names no worker, since the issue may come to have several
    evidence: str  # the figures behind it, in sentences
    resource: bytes  # the culprit's, serialised
    fellows: Sequence[bytes] = ()  # the resources of other ranks that share this one failure
    model: Model | None = None
    stack: str = ""
    span: tuple[bytes, bytes] = (b"", b"")  # the ids of the trace and the span that it is in
    last_steps: bytes = b""
    is_explained: bool = False  # by another finding, so it makes no record
    tensor: str = ""
    # All the workers that show the fault, as of a whole version. It yields to another issue that
    # names more than half of their replicas.
    workers: Sequence[Worker] = ()
    is_early: bool = False  # It is not recorded yet, but less exact findings yield to it already.
    # It rests on totals, which outlast the fault. So if it goes and comes back, that is no news.
    is_cumulative: bool = False
    request_ids: Sequence[str] = ()  # examples, whose pages then lead to the issue
    failed_requests: int = 0  # It also yields to errors on its workers that account for these.
    # The states that processes take once the finding is recorded.
    new_states: Mapping[HeartbeatHeader, State] = field(default_factory=dict)

    def as_log_request(self, now: int) -> bytes:
        """An OTLP logs request with one error record, which is stored like any other."""
        attributes: _Attributes = {
            names.ISSUE_KIND: self.kind,
            names.FINGERPRINT: self.fingerprint,
            names.ISSUE_TENSOR: self.tensor,
            names.EXCEPTION_STACKTRACE: self.stack,
            names.LAST_STEPS: self.last_steps,
            names.REQUEST_ID: self.request_ids,
            names.MODEL_NAME: self.model.name if self.model else "",
            names.MODEL_VERSION: self.model.version if self.model else "",
        }
        request = ExportLogsServiceRequest()
        resource = Resource.FromString(self.resource)
        scope = request.resource_logs.add(resource=resource).scope_logs.add()
        scope.scope.name = _SCOPE
        scope.log_records.add(
            time_unix_nano=now * 10**6,
            observed_time_unix_nano=now * 10**6,
            severity_number=SEVERITY_NUMBER_ERROR,
            severity_text="ERROR",
            body=_value(f"{self.title}\n{self.evidence}"),
            attributes=_pairs(attributes),
            trace_id=self.span[0],
            span_id=self.span[1],
        )
        for fellow in self.fellows:
            request.resource_logs.add(resource=Resource.FromString(fellow), scope_logs=[scope])
        return request.SerializeToString()


@dataclass(frozen=True, slots=True, kw_only=True)
class Outlier:
    """A replica that differs from its peers."""

    kind: IssueKind
    replica: Replica
    tensor: str  # the parameter, or the first layer to diverge; empty for a whole checkpoint
    title: str
    evidence: str

    @property
    def fingerprint(self) -> tuple[str, str, str]:
        return self.kind, self.replica.model.name, self.tensor

    def finding(self, fleet: FleetSummary) -> FleetFinding:
        worker, model = self.replica.worker, self.replica.model
        stored = fleet.live[worker.service, worker.id]
        return FleetFinding(
            key=json.dumps([*self.fingerprint, model.version, stored.header.member.decode()]),
            kind=self.kind,
            fingerprint=self.fingerprint,
            title=self.title,
            evidence=self.evidence,
            resource=stored.heartbeat.resource,
            model=model,
            tensor=self.tensor,
            workers=[worker],
        )


def issue_id_of(service: str, fingerprint: Sequence[str]) -> str:
    """Of the issue that a finding's record joins."""
    return grouping.by_fingerprint(service, [clip(part) for part in fingerprint if part]).issue_id


def resource_of(service: str, instance: str) -> bytes:
    """For a culprit that sends no heartbeats, such as a relay."""
    attributes = {names.SERVICE_NAME: service, names.SERVICE_INSTANCE_ID: instance}
    return Resource(attributes=_pairs(attributes)).SerializeToString()


def _pairs(attributes: _Attributes) -> list[KeyValue]:
    return [KeyValue(key=key, value=_value(value)) for key, value in attributes.items() if value]


def _value(value: str | bytes | Sequence[str]) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=value)
    if isinstance(value, bytes):
        return AnyValue(bytes_value=value)
    return AnyValue(array_value=ArrayValue(values=map(_value, value)))
