"""The shapes of an occurrence's last steps and of its evidence on memory."""

from tensortap_collector import formats
from tensortap_collector.analyze.last_steps import explain
from tensortap_collector.query.params import Json
from tensortap_collector.query.shapes import optionals, texts, timestamp
from tensortap_proto.stored_pb2 import LastStep, Occurrence, OutOfMemory

_STATES = {number: name.lower() for name, number in LastStep.State.items()}
_SOURCES = {number: name.lower() for name, number in OutOfMemory.Source.items()}


def last_steps(found: Occurrence) -> list[Json]:
    return [
        {
            "start": timestamp(step.start_unix_micro),
            "state": _STATES.get(step.state),
            "seconds": step.micros / 1e6 if step.HasField("micros") else None,
            **texts(step, "model", "phase"),
            "shape": list(step.shape),
            **optionals(step, "load", "sequences", "context", "queued"),
            "kv_cache_usage": round(step.kv_cache_usage, 4)
            if step.HasField("kv_cache_usage") and 0 <= step.kv_cache_usage <= 1
            else None,
            **texts(step, "host_bytes", "gpu_bytes"),
            "requests": step.requests,
            "request_ids": list(step.request_ids),
        }
        for step in found.last_steps.steps
    ]


def out_of_memory(found: Occurrence) -> Json | None:
    if not found.last_steps.HasField("out_of_memory"):
        return None
    oom = found.last_steps.out_of_memory
    causes, sentence = explain(found.last_steps, found.time_unix_micro)
    return {
        "source": _SOURCES.get(oom.source),
        "causes": causes,
        "explanation": sentence,
        **optionals(oom, *formats.MEMORY_FIGURES),
        **texts(oom, "gpu"),
        "gpu_processes": [
            {"pid": one.pid, "used_bytes": one.used_bytes or None, "own": one.own}
            for one in oom.gpu_processes
        ],
        "history": [
            {"time": timestamp(mark.time_unix_micro), **texts(mark, "host_bytes", "gpu_bytes")}
            for mark in found.last_steps.marks
        ],
    }
