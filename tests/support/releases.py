"""Builds what a replica's heartbeat says of one version of a model."""

from tensortap_proto.canaries import Run, write_runs
from tensortap_proto.fleet_pb2 import AnswerCounts, Configuration, StepBucket, StepWindow
from tests.support.heartbeats import model

MODEL = "org/model"
HOUR = 3_600_000


def served(
    version,
    *,
    age=0,
    checksums=(1, 2, 3),
    requests=(0, 400),
    recent=None,
    answers=(2, 200),
    loss=1.6,
    tokenizer=1,
    dtype="float32",
    seconds=0.02,
    load=6,
    name=MODEL,
):
    """`requests`, `recent` and `answers` are each how many went wrong, and of how many."""
    built = model(*checksums, name=name, version=version, steps=1000, weights_age_millis=age)
    failed, ended = built.requests.failed, built.requests.ended = requests
    latest = min(ended, 100)
    built.requests.recent_failed, built.requests.recent = recent or (
        failed * latest // max(ended, 1),
        latest,
    )
    if answers:
        built.outputs.answers = answers[1]
        built.outputs.recent.add(
            decoding=AnswerCounts.SAMPLED, collapsed=answers[0], judged=answers[1]
        )
    if loss:
        built.canary.input, built.canary.dtype, built.canary.vocabulary = tokenizer, dtype, 50_000
        sketches = {f"h.{n}": [sum(checksums[: n + 1]) / 10] * 8 for n in range(len(checksums))}
        write_runs(built.canary, [Run(n, 60_000, sketches=sketches, loss=loss) for n in (1, 2)])
    if seconds:
        bucket = StepBucket(phase="decode", ranges=bytes([load, load, 0, 0]), steps=500)
        bucket.tokens = bucket.sequences = 1.5**load
        bucket.typical_seconds, bucket.mean_seconds, bucket.spread = seconds, seconds, 0.05
        built.step_times.hardware = "H100"
        built.step_times.recent.append(StepWindow(buckets=[bucket]))
    settings = {"model.dtype": dtype, "version.torch": "2.9.0"}
    built.configuration.CopyFrom(Configuration(digest=sum(dtype.encode()), settings=settings))
    return built
