"""Who sent a record: the worker behind an OTLP resource."""

from dataclasses import dataclass

from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.analyze.facts import Source
from tensortap_collector.analyze.values import Attributes, by_key, text
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

_SDK_NAME = "telemetry.sdk.name"


@dataclass(frozen=True, slots=True)
class Origin:
    worker: Worker
    source: Source  # with the model that the resource names, if any
    marks_echoes: bool = False  # our agent does, so its other records are all separate failures

    def source_of(self, attributes: Attributes) -> Source:
        """The source of a record, which may name a model of its own."""
        return self.source._replace(
            model=text(attributes.get(names.MODEL_NAME)) or self.source.model,
            version=text(attributes.get(names.MODEL_VERSION)) or self.source.version,
        )


def origin_of(resource: Resource) -> Origin:
    get = by_key(resource.attributes).get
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
    )
    model, version = text(get(names.MODEL_NAME)), text(get(names.MODEL_VERSION))
    source = Source(service, worker.id, model, version)
    return Origin(worker, source, marks_echoes=text(get(_SDK_NAME)) == "tensortap")
