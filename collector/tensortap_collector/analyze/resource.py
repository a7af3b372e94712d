"""Reads the worker behind an OTLP resource, and the models that its spans name.

Reading each span's attributes would double the cost of a batch; searching its bytes does not.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import xxhash
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze.facts import HeldModel, Inventory, Source
from tensortap_collector.analyze.values import Attributes, believable_time, by_key, text, texts
from tensortap_collector.otlp.columns import ScopeColumns
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

_SDK_NAME = "telemetry.sdk.name"

# A worker sends the same resource with each message, so those that are small are remembered.
MAX_KNOWN_RESOURCES, MAX_KNOWN_BYTES = 8192, 2048


@dataclass(frozen=True, slots=True)
class Origin:
    """What a resource says of the worker that sent some records."""

    worker: Worker
    source: Source  # with the model that the resource names, if any
    marks_echoes: bool = False  # our agent does, so its other records are all separate failures
    hash: int = 0  # of the worker's record

    def source_of(self, attributes: Attributes) -> Source:
        """The source of a record, which may name a model of its own."""
        return self.source._replace(
            model=model_in(attributes) or self.source.model,
            version=text(attributes.get(names.MODEL_VERSION)) or self.source.version,
        )


def model_in(attributes: Attributes) -> str:
    return text(attributes.get(names.MODEL_NAME)) or text(attributes.get(names.REQUESTED_MODEL))


def origin_of(resource: Resource) -> Origin:
    """Callers share the result, so its `worker` must be copied before it is changed."""
    encoded = resource.SerializeToString()
    return _known_origin(encoded) if len(encoded) <= MAX_KNOWN_BYTES else _read_origin(resource)


@functools.lru_cache(MAX_KNOWN_RESOURCES)
def _known_origin(encoded: bytes) -> Origin:
    return _read_origin(Resource.FromString(encoded))


def _read_origin(resource: Resource) -> Origin:
    get = (attributes := by_key(resource.attributes)).get
    service = text(get(names.SERVICE_NAME)) or "unknown_service"
    host, pod, pid = (
        text(get(key)) for key in (names.HOST_NAME, names.POD_NAME, names.PROCESS_PID)
    )
    process = ":".join(filter(None, (pod or host, pid)))
    worker = Worker(
        id=text(get(names.SERVICE_INSTANCE_ID)) or process or service,
        service=service,
        service_version=text(get(names.SERVICE_VERSION)),
        host=host,
        pod=pod,
        pid=pid,
        rank=text(get(names.RANK)),
        gpu=text(get(names.GPU_ID)),
        gpu_model=text(get(names.GPU_MODEL)),
        gpu_driver=text(get(names.GPU_DRIVER)),
        replica=text(get(names.REPLICA)),
        role=text(get(names.ROLE)),
    )
    model, version = model_in(attributes), text(get(names.MODEL_VERSION))
    source = Source(service, worker.id, model, version)
    marks_echoes = text(get(_SDK_NAME)) == "tensortap"
    return Origin(
        worker, source, marks_echoes, xxhash.xxh3_64_intdigest(worker.SerializeToString())
    )


MAX_MODELS = 1000
_MAX_PROVIDERS, _MAX_OUTPUTS = 16, 64


def inventory_in(span: Span, source: Source, received: int) -> Inventory:
    models = []
    for event in span.events[:MAX_MODELS]:
        get = by_key(event.attributes).get
        if name := text(get(names.MODEL_NAME)):
            model = HeldModel(
                name=name,
                version=text(get(names.MODEL_VERSION)),
                providers=texts(get(names.MODEL_PROVIDERS))[:_MAX_PROVIDERS],
                outputs=texts(get(names.MODEL_OUTPUTS))[:_MAX_OUTPUTS],
                since=believable_time(event.time_unix_nano, received),
            )
            models.append(model)
    time = believable_time(span.end_time_unix_nano, received)
    return Inventory(source.service, source.worker, time, models)


# An attribute's key, and the tag of its value.
_MODELS = tuple(name.encode() + b"\x12" for name in (names.MODEL_NAME, names.REQUESTED_MODEL))
_PROFILE = names.PROFILE_KIND.encode() + b"\x12"


class SpanModels:
    """Tells which model each span of a batch names, mostly from its bytes."""

    def __init__(self, data: bytes) -> None:
        self._has_profile = _PROFILE in data
        self._keys = keys = [key for key in _MODELS if key in data]
        self._has_one = (
            len(keys) == 1
            and not self._has_profile
            and data.count(keys[0]) == data.count(_model_mark(data, keys[0]))
        )

    def of(self, scope: ScopeColumns, origin: Origin) -> str | Sequence[str | None]:
        """The model of all the scope's spans, or that of each. A captured profile's have None."""
        usual = origin.source.model
        if not (self._keys or self._has_profile):
            return usual
        if self._has_one:
            # Not `in`, which first tries the needle as an integer and takes twice as long.
            places = list(map(bytes.rfind, scope.encoded, repeat(self._keys[0])))
            first = next((index for index, place in enumerate(places) if place >= 0), None)
            if first is None:
                return usual
            if model := model_in(by_key(scope.span(first).attributes)):
                if model == usual or -1 not in places:
                    return model
                return [usual if place < 0 else model for place in places]
        return list(self._of_each(scope, origin))

    def _of_each(self, scope: ScopeColumns, origin: Origin) -> Iterator[str | None]:
        known = {b"": origin.source.model}
        for index, data in enumerate(scope.encoded):
            if self._has_profile and _PROFILE in data:
                yield None
                continue
            # A mark may be inside some text, so the first span with each is read properly.
            mark = b"".join([_model_mark(data, key) for key in self._keys])
            model = known.get(mark)
            if model is None and (model := model_in(by_key(scope.span(index).attributes))):
                known[mark] = model
            yield model or origin.source.model


def _model_mark(data: bytes, key: bytes) -> bytes:
    """The first attribute with this key, and its value, as encoded, or nothing."""
    at = data.find(key, 0, len(data) - 1)
    return data[at : at + len(key) + 1 + data[at + len(key)]] if at >= 0 else b""
