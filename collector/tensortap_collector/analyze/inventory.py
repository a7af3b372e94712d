"""Reads a worker's list of its loaded models."""

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze.facts import HeldModel, Inventory, Source
from tensortap_collector.analyze.values import believable_time, by_key, text, texts
from tensortap_proto import attributes as names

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
