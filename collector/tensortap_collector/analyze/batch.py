"""Reads a batch into facts, in one pass whose loops run for every record that the fleet sends."""

from collections.abc import Iterable, Mapping, Sequence, Set

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import ResourceLogs
from opentelemetry.proto.metrics.v1.metrics_pb2 import ResourceMetrics
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tensortap_collector.analyze import duplicates, occurrences, tensors, values
from tensortap_collector.analyze.facts import SLICE, Facts, Finding, Inventory, Listing, Source
from tensortap_collector.analyze.grouping import Rule
from tensortap_collector.analyze.metrics import Measures
from tensortap_collector.analyze.occurrences import check_count, fold
from tensortap_collector.analyze.requests import RequestParts, may_name_requests
from tensortap_collector.analyze.resource import Origin, SpanModels, inventory_in, origin_of
from tensortap_collector.analyze.values import believable_time, by_key, integer
from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

MAX_LISTINGS = 10_000  # bounds the time for which one batch holds Redis


def analyze(
    batch: Batch,
    now: int,
    rules: Sequence[Rule] = (),
    earlier: Mapping[str, Set[str]] | None = None,
) -> Facts:
    """`now` is the time of arrival in Unix nanoseconds, as from `time.time_ns()`.

    `earlier` has stored issues from before a grouping rule, each with the ids that it stands for.

    Raises `TooManyErrors`.
    """
    found = _BatchReader(int(now) // 1000, rules, batch.data)
    if batch.signal is Signal.TRACES:
        found.read_spans(batch)
    elif isinstance(request := batch.request, ExportLogsServiceRequest):
        names_exceptions = names.EXCEPTION_EVENT.encode() in batch.data
        for records in request.resource_logs:
            found.read_logs(records, names_exceptions=names_exceptions)
    elif isinstance(request, ExportMetricsServiceRequest):
        for metrics in request.resource_metrics:
            found.read_metrics(metrics)
    if earlier:
        for finding in found.findings:
            if finding.issue_id in earlier.get(finding.earlier_id, ()):
                finding.issue_id = finding.earlier_id
    found.requests.read_findings(found.findings)
    return Facts(
        received=found.received,
        items=found.items,
        trace_ids=found.trace_ids - {b"", bytes(16)} | found.requests.log_keys,
        listings=list(found.listings.values()),
        issues=fold(found.findings),
        workers=list(found.workers.values()),
        models={source for source in found.sources if source.model},
        inventories=list(found.inventories.values()),
        rows=found.measures.rows,
        requests=found.requests.parts(),
        request_gaps=found.requests.gaps(),
        record_keys=found.keys.telling,
        latest=found.latest,
    )


class _BatchReader:
    """Collects the facts of one batch."""

    def __init__(self, received: int, rules: Sequence[Rule], data: bytes) -> None:
        self.received = received
        self.rules = rules
        self.items = 0
        self.trace_ids: set[bytes] = set()
        self.listings: dict[tuple[Source, int], Listing] = {}
        self.findings: list[Finding] = []
        self.workers: dict[tuple[str, str], Worker] = {}
        self.sources: set[Source] = set()
        self.inventories: dict[tuple[str, str], Inventory] = {}
        self.measures = Measures()
        self.keys = duplicates.RecordKeys()
        self.latest: dict[tuple[str, str], int] = {}
        self.names_requests = may_name_requests(data)
        self.requests = RequestParts(received)

    def read_spans(self, batch: Batch) -> None:
        models = SpanModels(batch.data)
        for group in batch.columns:
            origin = self._meet(group.resource)
            failures: list[duplicates.SpanFailure] = []
            failed: list[Span] = []
            for scope in group.scopes:
                self.items += len(scope.encoded)
                self.trace_ids |= scope.trace_ids
                self._note_time(origin, scope.ends[-1] if scope.ends else 0)
                failed_indexes: set[int] = set()
                for index, span in self.measures.add_scope(scope, models.of(scope, origin), origin):
                    self._read_span(span, origin, failures, failed)
                    check_count(len(self.findings) + len(failures))
                    if span.status.code == Status.STATUS_CODE_ERROR:
                        failed_indexes.add(index)
                if self.names_requests:
                    self.requests.read_spans(scope, failed_indexes, origin.worker)
            if failures:
                self.findings += duplicates.distinct(failures, failed, group, origin)

    def read_logs(self, records: ResourceLogs, *, names_exceptions: bool) -> None:
        origin = self._meet(records.resource)
        # Our agent decides by itself which exceptions are failures, and sends those as errors.
        reads_exceptions = names_exceptions and not origin.marks_echoes
        for scope in records.scope_logs:
            self.items += len(scope.log_records)
            for last in scope.log_records[-1:]:
                self._note_time(origin, last.time_unix_nano or last.observed_time_unix_nano)
            for record in scope.log_records:
                self.trace_ids.add(record.trace_id)
                time, severity = values.time_of(record, self.received), values.severity_of(record)
                self._list(origin.source, time, severity)
                known = len(self.findings)
                if severity >= values.ERROR or (
                    reads_exceptions and occurrences.is_exception(record, severity)
                ):
                    key = self.keys.of_log(record, origin)
                    self._keep(key, occurrences.in_log(record, time, origin, self.rules))
                    check_count(len(self.findings))
                if self.names_requests:
                    failed = len(self.findings) > known
                    self.requests.read_log(record, time, origin.worker, failed=failed)

    def read_metrics(self, metrics: ResourceMetrics) -> None:
        for scope in metrics.scope_metrics:
            for metric in scope.metrics:
                if kind := metric.WhichOneof("data"):
                    self.items += len(getattr(metric, kind).data_points)

    def _read_span(
        self, span: Span, origin: Origin, failures: list[duplicates.SpanFailure], failed: list[Span]
    ) -> None:
        name, has_failed = span.name, span.status.code == Status.STATUS_CODE_ERROR
        if name == names.INVENTORY_SPAN:
            self._read_inventory(span, origin)
        elif name == names.REQUESTS_SPAN:
            self.requests.read_summary(span, origin.worker)
        elif not (has_failed or span.events):  # Exceptions and tensors are both events.
            return
        elif name == names.UNSENT_SPAN:
            self.measures.add_unsent(span, origin)
        elif name == names.TENSOR_STATS_SPAN:
            if span.events:
                self._read_tensors(span, origin)
            if has_failed:
                failed.append(span)
        elif (seen := occurrences.in_span(span, self.received, origin, self.rules)) is not None:
            if (key := self.keys.of_span(span, origin)) not in self.keys.all:
                self.keys.all.add(key)
                for failure in seen:
                    failure.finding.record_key = key
                failures += seen
            failed.append(span)

    def _read_tensors(self, span: Span, origin: Origin) -> None:
        attributes = by_key(span.attributes)
        source = origin.source_of(attributes)
        time = believable_time(span.end_time_unix_nano, self.received)
        self.sources.add(source)
        if names.ANOMALY_KIND not in attributes:
            self._list(source, time, 0)
            steps = integer(attributes.get(names.STEPS)) or 1
            self.measures.add_steps(source.service, source.model, steps)
        elif not occurrences.is_echo(attributes):
            self._list(source, time, values.ERROR)
            if (key := self.keys.of_span(span, origin)) not in self.keys.all:
                self._keep(key, [tensors.anomaly_in(span, attributes, time, origin)])

    def _keep(self, key: bytes, findings: Iterable[Finding]) -> None:
        for finding in findings:
            finding.record_key = key
            self.keys.all.add(key)
            self.findings.append(finding)

    def _note_time(self, origin: Origin, nanoseconds: int) -> None:
        worker, time = origin.source[:2], believable_time(nanoseconds, self.received)
        self.latest[worker] = max(time, self.latest.get(worker, 0))

    def _read_inventory(self, span: Span, origin: Origin) -> None:
        found = inventory_in(span, origin.source, self.received)
        known = self.inventories.setdefault((found.service, found.worker), found)
        if found.time > known.time:
            self.inventories[found.service, found.worker] = found

    def _meet(self, resource: Resource) -> Origin:
        origin = origin_of(resource)
        self.workers[origin.source.service, origin.source.worker] = origin.worker
        self.sources.add(origin.source)
        return origin

    def _list(self, source: Source, time: int, severity: int) -> None:
        key = (source, time // SLICE)
        if (listing := self.listings.get(key)) is None:
            if len(self.listings) < MAX_LISTINGS:
                self.listings[key] = Listing(source, time, time, severity)
            return
        if time > listing.newest:
            listing.newest = time
        elif time < listing.oldest:
            listing.oldest = time
        if severity > listing.severity:
            listing.severity = severity
