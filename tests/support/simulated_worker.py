"""What one inference worker puts on the wire, with no model and no agent behind it."""

import math
import random
import time
from collections import deque
from dataclasses import dataclass

import xxhash
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.otlp.batch import Signal
from tensortap_proto import attributes as names
from tensortap_proto.canaries import SKETCH_SIZE, Run, write_runs
from tensortap_proto.fleet_pb2 import AnswerCounts, Gpu, Heartbeat, Layer, Model, Parameter, Weights
from tensortap_proto.step_times import EDGES
from tests.support.batches import pairs, tensor, value

INFO, WARNING, ERROR = 9, 13, 17
MODEL = "gpt2"
PARAMETERS = [
    f"transformer.h.{block}.{module}.{kind}"
    for block in range(6)
    for module in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    for kind in ("weight", "bias")
]
# As distilgpt2 has it: the rms with prompts of 24 tokens, and the power of the length that it falls
# with. The first token's activations are huge, so short prompts look much like a fault.
LAYERS = {
    "transformer.h.0": (2.5, 0.40),
    "transformer.h.1": (12.3, 0.50),
    "transformer.h.2": (13.1, 0.50),
    "transformer.h.3": (13.7, 0.49),
    "transformer.h.4": (14.4, 0.48),
    "transformer.h.5": (13.1, 0.18),
    "output.logits": (63.0, -0.09),
}
_USUAL_PROMPT = 24
_WIDTH = 768
_GPUS_PER_HOST = 8
_WINDOWS_KEPT = 6
_STEP_KIND = "up to 32,768 values a row"
_ROUNDING = {"float32": 1e-6, "bfloat16": 3e-3}  # of a sketch, for each layer up to it
_ANSWERS = 100  # that are recent


@dataclass(frozen=True)
class Deployment:
    service: str = "llm"
    version: str = "1"
    shards: int = 1


class SimulatedWorker:
    """Builds one worker's messages. Faults set its attributes, and add to `logs` and `spans`."""

    def __init__(self, number, deployment, seed):
        self.chance = random.Random(f"{seed}/{number}")
        self.id, self.host = f"worker-{number:04}", f"gpu-{number // _GPUS_PER_HOST:02}"
        self.gpu = f"GPU-{self.chance.getrandbits(64):016x}"
        self.service, self.version = deployment.service, deployment.version
        self.rank = number % deployment.shards
        self.shard = f"{self.rank}/{deployment.shards}" if deployment.shards > 1 else ""
        self.replica = f"replica-{number // deployment.shards:03}" if self.shard else None
        self.driver = "550.90.07" if number // _GPUS_PER_HOST % 5 else "570.86.15"
        self.prompt_tokens = _USUAL_PROMPT * self.chance.lognormvariate(0, 0.1)
        self.load("released")
        self.revision, self.updating = "", False
        self.gains = {}  # by layer: what its output, and so all later ones, are multiplied by
        self.dtype = "float32"  # of its canary, or None if it has none
        self.errors = {}  # by layer: the relative error that begins there, which only a canary sees
        self.loops, self.garbled = 0.02, 0.0  # shares of its answers
        self.batch, self.slowness = self.chance.choice((4, 8, 16)), 1.0
        self.xids = []
        self.serving = self.alive = True
        self.leaving = False
        self.logs, self.spans = [], []
        self.sent_digests = set()
        self._started, self._sequence, self._steps = time.time_ns(), 0, 0
        self._history = {name: deque(maxlen=_WINDOWS_KEPT) for name in LAYERS}
        self._canary, self._runs = None, []

    def load(self, checkpoint):
        prefix = f"{self.service} {self.version} {self.shard} {checkpoint}"
        self.checksums = {name: _hash(f"{prefix} {name}") for name in PARAMETERS}
        self._checkpoint = prefix
        # However long a run takes, its rollouts have only just moved.
        self._weights_age_millis = 86_400_000 if checkpoint == "released" else 0

    def serve(self):
        """One window's work: a sampled request, its logs and the layers' statistics."""
        request = self.request()
        self.span("decode", parent=request)
        self.log(f"generated {self.chance.randrange(1, 200)} tokens", INFO, span=request)
        if self.chance.random() < 0.1:
            self.log(f"error budget at {self.chance.randrange(90, 100)}%; retrying", WARNING)
        steps, events = self.chance.randrange(50, 400), []
        self._end_window()
        for name, history in self._history.items():
            rms = history[-1]
            norm, peak = rms * math.sqrt(_WIDTH), rms * 20
            figures = {"l2norm": norm, "min": -peak, "max": peak, "mean": rms / 50, "nan": 0}
            events.append(tensor(name, typical_rms=rms, **figures))
        described = {**self.labels, names.STEPS: steps, names.STEP_KIND: _STEP_KIND}
        self.span(names.TENSOR_STATS_SPAN, described, events=events)
        self._steps += steps

    def fill_history(self):
        """As if it had served for long enough to be compared with its replicas."""
        for _ in range(_WINDOWS_KEPT):
            self._end_window()

    @property
    def labels(self):
        return {names.MODEL_NAME: MODEL, names.MODEL_VERSION: self.version}

    def request(self, **fields):
        request_id = f"req-{self.chance.getrandbits(48):012x}"
        return self.span("generate", {**self.labels, names.REQUEST_ID: request_id}, **fields)

    def span(self, name, attributes=None, *, parent=None, **fields):
        end = parent.end_time_unix_nano - 1000 if parent else time.time_ns()
        span = Span(
            name=name,
            trace_id=parent.trace_id if parent else self.chance.randbytes(16),
            span_id=self.chance.randbytes(8),
            parent_span_id=parent.span_id if parent else b"",
            start_time_unix_nano=parent.start_time_unix_nano + 1000 if parent else end - 10**8,
            end_time_unix_nano=end,
            attributes=pairs(attributes),
            **fields,
        )
        self.spans.append(span)
        return span

    def log(self, message, severity=ERROR, attributes=None, *, span=None):
        record = LogRecord(
            time_unix_nano=time.time_ns(),
            severity_number=severity,
            body=value(message),
            attributes=pairs(self.labels | (attributes or {})),
        )
        if span:
            record.trace_id, record.span_id = span.trace_id, span.span_id
        self.logs.append(record)

    def take_batches(self):
        """What it has recorded since the last call, as pairs of a signal and its request."""
        logs, traces = Signal.LOGS.request_type(), Signal.TRACES.request_type()
        resource = self._resource()
        logs.resource_logs.add(resource=resource).scope_logs.add(log_records=self.logs)
        traces.resource_spans.add(resource=resource).scope_spans.add(spans=self.spans)
        both = (Signal.LOGS, logs, self.logs), (Signal.TRACES, traces, self.spans)
        self.logs, self.spans = [], []
        return [(signal, request) for signal, request, records in both if records]

    def heartbeat(self):
        self._sequence += 1
        layers = [Layer(name=name, rms=rms) for name, rms in self._history.items() if rms]
        model = Model(name=MODEL, version=self.version, weights=self._weights(), layers=layers)
        model.steps, model.step_kind = self._steps, _STEP_KIND
        model.weights_age_millis = self._weights_age_millis
        if self.dtype and not self.updating:
            self._run_canary(model.canary)
        self._describe_steps(model)
        gpu = Gpu(uuid=self.gpu, model="NVIDIA H200", xids=self.xids, ecc_uncorrected=0)
        gpu.memory_used_bytes, gpu.memory_total_bytes = (
            self.chance.randrange(90, 130) << 30,
            141 << 30,
        )
        gpu.temperature_celsius = self.chance.randrange(55, 78)
        return Heartbeat(
            resource=self._resource().SerializeToString(),
            sequence=self._sequence,
            started_unix_micro=self._started // 1000,
            goodbye=self.leaving,
            steps=self._steps,
            models=[model],
            gpus=[gpu],
        )

    def _run_canary(self, canary):
        """A round of two runs. New weights that were announced, or a new dtype, start anew."""
        if self._canary != (described := (self._checkpoint, self.revision, self.dtype)):
            self._canary, self._runs = described, []
        done = self._runs[-1].number if self._runs else 0
        self._runs[2:] = [Run(done + n, sketches=self._sketches(), loss=3.6) for n in (1, 2)]
        canary.input, canary.dtype, canary.vocabulary = 1, self.dtype, 50257
        write_runs(canary, self._runs)

    def _sketches(self):
        exact, error, sketches = random.Random(self._checkpoint), 0, {}
        for depth, name in enumerate(LAYERS, start=1):
            error += self.errors.get(name, 0) + math.log(self.gains.get(name, 1))
            noise = _ROUNDING[self.dtype] * depth
            sketches[name] = [
                exact.random() + error + self.chance.uniform(-noise, noise)
                for _ in range(SKETCH_SIZE)
            ]
        return sketches

    def _describe_steps(self, model):
        """Their answers and their times."""
        looped = round(_ANSWERS * self.loops * self.chance.uniform(0.5, 1.5))
        garbled = round(_ANSWERS * self.garbled)
        model.outputs.answers = _ANSWERS * self._sequence
        model.outputs.recent.add(
            decoding=AnswerCounts.SAMPLED, judged=_ANSWERS, looped=looped, garbled=garbled
        )
        times = model.step_times
        times.hardware = "NVIDIA H200"
        self._fill(times.past.add(age_millis=20_000, millis=600_000), 1)
        for age in (15_000, 10_000, 5000, 0):
            self._fill(times.recent.add(age_millis=age, millis=5000), self.slowness)

    def _fill(self, window, slowness):
        seconds = (0.01 + self.batch / 4000) * slowness * self.chance.lognormvariate(0, 0.02)
        window.buckets.add(
            phase="decode",
            ranges=bytes([EDGES.index(self.batch)] * 2 + [0, 0]),
            tokens=self.batch,
            sequences=self.batch,
            steps=int(0.0008 * window.millis / seconds),
            typical_seconds=seconds,
            mean_seconds=seconds,
            spread=0.05,
        )

    def _end_window(self):
        gain = 1.0
        shortness = _USUAL_PROMPT / (self.prompt_tokens * self.chance.lognormvariate(0, 0.08))
        for name, (usual, power) in LAYERS.items():
            gain *= self.gains.get(name, 1)
            rms = usual * shortness**power * gain * self.chance.lognormvariate(0, 0.01)
            self._history[name].append(rms)

    def _weights(self):
        digest = _hash(repr(self.checksums))
        weights = Weights(layout=_hash(MODEL), shard=self.shard, digest=digest)
        weights.revision, weights.updating = self.revision, self.updating
        if digest not in self.sent_digests:
            self.sent_digests.add(digest)
            for name, checksum in self.checksums.items():
                weights.parameters.append(Parameter(name=name, checksum=checksum))
        return weights

    def _resource(self):
        described = {
            names.SERVICE_NAME: self.service,
            names.SERVICE_VERSION: "2.4.0",
            names.SERVICE_INSTANCE_ID: self.id,
            names.HOST_NAME: self.host,
            names.RANK: self.rank,
            names.GPU_ID: self.gpu,
            names.GPU_MODEL: "NVIDIA H200",
            names.GPU_DRIVER: self.driver,
        }
        if self.replica:
            described |= {names.REPLICA: self.replica, names.ROLE: "rank"}
        return Resource(attributes=pairs(described))


def _hash(text):
    return xxhash.xxh3_64_intdigest(text.encode())
