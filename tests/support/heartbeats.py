"""Builds heartbeats, and sends one over either transport."""

import itertools

import grpc
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Heartbeat, HeartbeatReply, Model, Parameter, Weights
from tests.support.batches import pairs

_sequence = itertools.count(1)


def heartbeat(worker="w1", *, service="llm", resource=None, **fields):
    described = {names.SERVICE_NAME: service, names.SERVICE_INSTANCE_ID: worker} | (resource or {})
    fields = {"sequence": next(_sequence), "started_unix_micro": 1_750_000_000 * 10**6} | fields
    return Heartbeat(resource=Resource(attributes=pairs(described)).SerializeToString(), **fields)


def model(*checksums, name="gpt2", version="1", listed=True, **fields):
    """With a parameter for each checksum: h.0.weight, h.1.weight and so on."""
    weights = Weights(layout=1, digest=hash(checksums) % 2**64) if checksums else None
    if weights and listed:
        weights.parameters.extend(
            Parameter(name=f"h.{n}.weight", checksum=one) for n, one in enumerate(checksums)
        )
    return Model(name=name, version=version, weights=weights, **fields)


def beat(collector, message, *, over="http"):
    payload = message if isinstance(message, bytes) else message.SerializeToString()
    if over == "grpc":
        with grpc.insecure_channel(collector.grpc) as channel:
            reply = channel.unary_unary("/tensortap.fleet.v1.Fleet/Beat")(payload, timeout=30)
    else:
        headers = {"content-type": "application/x-protobuf"}
        response = collector.client.post("/v1/heartbeat", content=payload, headers=headers)
        reply = response.raise_for_status().content
    return HeartbeatReply.FromString(reply)
