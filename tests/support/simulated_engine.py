"""What a rank of a busy engine sends with every default on, for a model of 32 layers.

The costly parts are made once, by the agent's own code where it needs no model. Each message takes
one of a few variants of them, so thousands of workers fit in a part of a core.
"""

import functools
import itertools
import random
import time

import xxhash
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap._core.answers import Answer
from tensortap._core.output_tally import OutputTally
from tensortap._core.requests import FIRST_SHOWN_NS, PERIOD
from tensortap.tensors.step_times import Row, StepHistory
from tensortap_collector.otlp.batch import Signal
from tensortap_proto import attributes as names
from tensortap_proto.canaries import SKETCH_SIZE, Run, write_runs
from tensortap_proto.fleet_pb2 import (
    Canary,
    Check,
    Configuration,
    Gpu,
    GpuReading,
    Heartbeat,
    Model,
    Outputs,
    Position,
    StepTimes,
)
from tensortap_proto.request_records import NO_QUALITY, ROW, RUNNING, Quality, Shape
from tensortap_proto.step_times import Load
from tensortap_proto.wire import delimited, tag
from tests.support.batches import SECOND, pairs, tensor
from tests.support.simulated_worker import MODEL, SimulatedWorker

BATCH_SECONDS, WINDOW_SECONDS = 5, 10  # the agent's defaults
REQUESTS_A_SECOND = 2  # of a replica, each of whose ranks records them all
REQUEST_PREFIX = "chatcmpl-"
LAYERS = [*(f"model.layers.{n}" for n in range(32)), "output.logits"]

_PARTS = [f"self_attn.{part}_proj" for part in "qkvo"]
_PARTS += [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
_PARTS += ["input_layernorm", "post_attention_layernorm"]
_PARAMETERS = [f"{layer}.{part}.weight" for layer in LAYERS[:-1] for part in _PARTS]
_MODEL_CHECKS = "probes layers checksums canary step_times outputs".split()  # noqa: SIM905
_ENGINE_CHECKS = "steps step_load request_ids logits entropy waits errors configuration".split()  # noqa: SIM905
_VARIANTS = 8
_BEATS_A_CANARY = 4  # which then takes its share of the worker's time
_FAULTY_LAYER = 20
_GPU = "NVIDIA H200"
_SUMMARY = Span(
    attributes=pairs({names.CATEGORY: "tensortap", names.REQUESTS_LABELS: ["stop", MODEL]})
).SerializeToString()
_CAUSES = (
    "CUDA out of memory. Tried to allocate {}.00 MiB",
    "prompt of {} tokens exceeds the context",
    "no free block for sequence {}",
    "the KV transfer timed out after {} ms",
)


class EngineWorker(SimulatedWorker):
    """A simulated rank. Its `fault`, a key of `FAULTS`, shows in full from the next heartbeat."""

    def __init__(self, number, deployment, seed):
        super().__init__(number, deployment, seed)
        self.replica = self.replica or f"single-{number:04}"
        self.fault = None
        self._ranks, self._batches, self._hung_since = deployment.shards, 0, None
        self._owner = delimited(tag(1), self._resource().SerializeToString())
        self._running = []
        # The ranks of a replica serve the same requests.
        self._traffic = random.Random(f"{seed}/{self.replica}")
        self._beat = self._lasting_state()

    def load(self, checkpoint):
        super().load(checkpoint)
        self.checksums = _checksums(self._checkpoint)

    def traces(self):
        """The next batch, with how many spans and how many rows of requests it has."""
        seconds, now = self._batches * BATCH_SECONDS, time.time_ns()
        self._batches += 1
        sends = int((seconds + BATCH_SECONDS) // PERIOD - seconds // PERIOD)
        summaries = [self._requests(now - int(n * PERIOD * SECOND)) for n in range(sends)[::-1]]
        spans = [span for span, _ in summaries]
        if seconds % WINDOW_SECONDS == 0:
            self.span("decode", parent=self.request())
            spans += (span.SerializeToString() for span in self.spans)
            self.spans.clear()
            window = _window(self._pick(), self.version)
            spans.append(self._encoded(names.TENSOR_STATS_SPAN) + window)
        if seconds % names.INVENTORY_SECONDS == 0:
            loaded = Span.Event(name=MODEL, attributes=pairs(self.labels))
            spans.append(self._encoded(names.INVENTORY_SPAN, events=[loaded]))
        scope = b"".join(delimited(tag(2), span) for span in spans)
        batch = delimited(tag(1), self._owner + delimited(tag(2), scope))
        return batch, {"spans": len(spans), "rows": sum(rows for _, rows in summaries)}

    def error(self):
        """A batch of one, with its count. Without a request of its own, ranks would share one."""
        message = self.chance.choice(_CAUSES).format(self.chance.randrange(1000, 9000))
        self.log(message, attributes={names.REQUEST_ID: f"failed-{self.chance.getrandbits(64):x}"})
        record = self.logs[-1]
        record.trace_id, record.span_id = self.chance.randbytes(16), self.chance.randbytes(8)
        return dict(self.take_batches())[Signal.LOGS].SerializeToString(), {"errors": 1}

    def heartbeat(self):
        beat = Heartbeat.FromString(self._beat)
        self._sequence += 1
        (model,) = beat.models
        beat.sequence, fault = self._sequence, self.fault
        beat.steps = model.steps = 200_000 + 600 * self._sequence
        model.weights_age_millis = self._weights_age_millis + 10_000 * self._sequence
        model.weights_age_millis -= 3_600_000 * int(self.version)
        if fault == "weights":
            self.checksums = self.checksums | {_PARAMETERS[100]: 1}
        if self._sequence == 1 or fault == "weights":
            self._held = self._weights()
            self._held.bytes = 16 * 10**9 // self._ranks
        model.weights.CopyFrom(self._held)
        self._held.ClearField("parameters")
        if self._sequence == 1:
            beat.configuration.MergeFrom(_settings("vllm", 300))
            model.configuration.MergeFrom(_settings("model", 40))
        model.MergeFromString(_layers(self._pick(), 3.0 if fault == "divergence" else 1.0))
        model.step_times.MergeFromString(_step_times(self._pick(), 1.6 if fault == "slow" else 1))
        rounds = self._sequence // _BEATS_A_CANARY + self._phase
        canary = _canary(self._checkpoint, rounds % _VARIANTS, is_wrong=fault == "canary")
        model.canary.MergeFromString(canary)
        for n, run in enumerate(model.canary.runs[2:], start=1):
            run.number = 2 * rounds + 100 + n
            run.age_millis = self._sequence % _BEATS_A_CANARY * 10_000
        counts = model.requests
        counts.ended, counts.recent = 7200 + 10 * REQUESTS_A_SECOND * self._sequence, 100
        if fault == "error":
            counts.failed, counts.recent_failed = counts.ended // 2, 90
        if self.rank == 0:  # It also stands for the front end.
            model.outputs.MergeFromString(_outputs(self._pick(), 0.5 if fault == "output" else 0))
        if fault == "stuck":
            self._describe_hang(beat)
        return beat

    def _resource(self):
        """The agent marks its own copies of a failure, so the store need not look for any."""
        resource = super()._resource()
        resource.attributes.extend(pairs({"telemetry.sdk.name": "tensortap"}))
        return resource

    def _lasting_state(self):
        self._phase = self._pick()
        model = Model(name=MODEL, version=self.version, step_kind="decode")
        model.rank_group.extend(range(self._ranks) if self.shard else ())
        model.configuration.digest = _settings("model", 40).digest
        reading = GpuReading(
            **{"utilization_percent": 96, "throttle_reasons": 0, "sm_clock_mhz": 1980},
            **{"memory_clock_mhz": 3201, "power_watts": 560, "power_limit_watts": 700},
            **{"pcie_generation": 5, "pcie_width": 16, "pcie_replays": 0},
            **{"nvlinks": 18, "nvlink_errors": 0},
        )
        gpu = Gpu(uuid=self.gpu, model=_GPU, readings=[reading] * 4, usual=reading)
        gpu.memory_used_bytes, gpu.memory_total_bytes = 128 << 30, 141 << 30
        gpu.temperature_celsius, gpu.ecc_uncorrected = self.chance.randrange(55, 78), 0
        checks = [Check(name=name, model=MODEL) for name in _MODEL_CHECKS]
        return Heartbeat(
            resource=self._resource().SerializeToString(),
            started_unix_micro=self._started // 1000 - 3600 * 10**6,
            models=[model],
            gpus=[gpu],
            checks=checks + [Check(name=name) for name in _ENGINE_CHECKS],
            configuration=Configuration(digest=_settings("vllm", 300).digest),
        ).SerializeToString()

    def _describe_hang(self, beat):
        self._hung_since = self._hung_since or time.time_ns() // 1000
        at = Position(model=MODEL, version=self.version, state=Position.IN_STEP, millis=30_000)
        beat.hang.position.CopyFrom(at)
        beat.hang.noticed_unix_micro, beat.stuck = self._hung_since, True
        beat.hang.age_millis = (time.time_ns() // 1000 - self._hung_since) // 1000

    def _requests(self, now):
        """A span of records. A long request is also in the one before, as still running."""
        chance, rows, ended, self._running = self._traffic, {}, self._running, []
        for _ in range(int(REQUESTS_A_SECOND * PERIOD)):
            took = int(chance.uniform(0.5, 8) * SECOND)
            request = f"{REQUEST_PREFIX}{chance.getrandbits(128):032x}", took, chance.randbytes(16)
            (self._running if took > FIRST_SHOWN_NS else ended).append(request)
        for flags, requests in ((0, ended), (RUNNING, self._running)):
            for request_id, took, trace_id in requests:
                steps, prompt = took // 15_000_000, 20 + took % 2000
                usage = (-1,) * 6 if flags else (took % 9000, 40 * prompt, prompt, steps, 0, 0)
                rows[request_id] = ROW.pack(
                    *(now - took, now, trace_id, steps, 9 * steps, 14, *usage),
                    *(0 if flags else 1, 2, flags),
                    *(NO_QUALITY if flags else Quality(Shape.VARIED, False, 0, 0, prompt, 2)),
                )
        # By hand, since protobuf's constructors would be most of the load's own CPU time.
        ids = b"".join(delimited(tag(1), delimited(tag(1), one.encode())) for one in rows)
        described = _attribute(names.REQUESTS_IDS, delimited(tag(5), ids))
        described += _attribute(names.REQUESTS_ROWS, delimited(tag(7), b"".join(rows.values())))
        return self._encoded(names.REQUESTS_SPAN) + _SUMMARY + described, len(rows)

    def _encoded(self, name, **fields):
        """A span. More fields are added to it by appending their bytes."""
        now, ids = time.time_ns(), self.chance.randbytes(24)
        span = Span(name=name, trace_id=ids[:16], span_id=ids[16:], **fields)
        span.start_time_unix_nano, span.end_time_unix_nano = now - 10**8, now
        return span.SerializeToString()

    def _pick(self):
        return self.chance.randrange(_VARIANTS)


# By the kind of issue that each must raise, the detector that does so.
FAULTS = {
    "stuck": "hangs",
    "vanished": "silence",
    "weights": "weights",
    "canary": "canaries",
    "divergence": "layers",
    "output": "outputs",
    "error": "rollouts",
    "slow": "slow",
}


def _attribute(key, value):
    return delimited(tag(9), delimited(tag(1), key.encode()) + delimited(tag(2), value))


@functools.cache
def _checksums(checkpoint):
    return {name: xxhash.xxh3_64_intdigest(f"{checkpoint} {name}".encode()) for name in _PARAMETERS}


@functools.cache
def _settings(owner, count):
    settings = {f"{owner}.section_{n % 12}.setting_number_{n}": str(n % 7) for n in range(count)}
    return Configuration(digest=count, settings=settings)


def _rms(depth, chance):
    return (0.5 + depth / 4) * chance.lognormvariate(0, 0.02)


@functools.cache
def _window(variant, version):
    chance, events = random.Random(variant), []
    for depth, name in enumerate(LAYERS):
        rms, peak = _rms(depth, chance), 20 * _rms(depth, chance)
        figures = dict.fromkeys(names.TENSOR_STATISTICS, 0) | {"count": chance.getrandbits(25)}
        figures |= {"l2norm": 190 * rms, "min": -peak, "max": peak, "absmax": peak}
        events.append(tensor(name, typical_rms=rms, **figures | {"mean": rms / 50}))
        events[-1].attributes.extend(pairs({names.TENSOR_DEVICE: "cuda:0"}))
    described = {names.MODEL_NAME: MODEL, names.MODEL_VERSION: version}
    described |= {names.STEPS: 600, names.STEP_KIND: "decode"}
    return Span(attributes=pairs(described), events=events).SerializeToString()


@functools.cache
def _layers(variant, gain):
    chance, model = random.Random(variant), Model()
    for depth, name in enumerate(LAYERS):
        factor = gain if depth >= _FAULTY_LAYER else 1
        model.layers.add(name=name, rms=[factor * _rms(depth, chance) for _ in range(8)])
    return model.SerializeToString()


@functools.cache
def _canary(checkpoint, variant, *, is_wrong):
    """No two runs are identical, as when they share their steps with other requests."""
    chance, runs = random.Random(variant), []
    for number in range(1, 5):
        exact, sketches = random.Random(checkpoint), {}
        noise = chance if number > 2 else random.Random(number)
        for depth, name in enumerate(LAYERS):
            error = is_wrong and number > 2 and depth >= _FAULTY_LAYER
            sketches[name] = [
                exact.random() + error + noise.uniform(-1, 1) * 5e-4 * (depth + 1)
                for _ in range(SKETCH_SIZE)
            ]
        logs = [-5 * exact.random() + noise.uniform(-0.02, 0.02) for _ in range(31)]
        runs.append(Run(number, 3_600_000, sketches, 34, logs, loss=2.4))
    canary = Canary(input=1, dtype="bfloat16", vocabulary=128_256)
    write_runs(canary, runs)
    return canary.SerializeToString()


@functools.cache
def _outputs(variant, garbled):
    """The last minute's answers have this share of garbage."""
    chance, tally, count = random.Random(variant), OutputTally(), 600
    for n in range(count):
        shape = Shape.LOOPED if chance.random() < 0.02 else Shape.VARIED
        if n > count - 60 * REQUESTS_A_SECOND and chance.random() < garbled:
            shape = Shape.GARBLED
        answer = Answer(token_ids=[n], temperature=chance.choice((0, 0.8)))
        # Another prefix, since a finding stores rows for its examples, which no worker has sent.
        request_id = f"answered-{chance.getrandbits(128):032x}"
        tally.add_answer(request_id, answer, Quality(shape), "stop", n / REQUESTS_A_SECOND)
    tally.describe(outputs := Outputs())
    return outputs.SerializeToString()


def _steps(chance, ends, factor=1):
    """Timed steps of continuous batching, at these times. Some take in a prompt."""
    sequences = 8
    for end in ends:
        sequences = min(max(sequences + chance.choice((-1, 0, 1)), 2), 24)
        prompt = int(chance.lognormvariate(5.5, 1)) + 1 if chance.random() < 0.04 else 0
        context = int(sequences * chance.uniform(300, 1200))
        load = Load(sequences + prompt, sequences + bool(prompt), context + prompt, context)
        load = load._replace(attended=context + prompt**2)
        seconds = (0.012 + 3e-5 * load.tokens + 2e-7 * context) * chance.lognormvariate(0, 0.03)
        phase = "mixed" if prompt else "decode"
        yield Row(int(end * SECOND), seconds * factor, phase, load, not prompt, on_device=True)


@functools.cache
def _past():
    """An hour's, so that all three long windows are full."""
    history = StepHistory()
    for row in _steps(random.Random(0), (n / 2 for n in range(7200))):
        history.add(row)
    history.describe(times := StepTimes(), 3620 * SECOND)
    return times.past


@functools.cache
def _step_times(variant, factor):
    history, ends = StepHistory(), itertools.takewhile((40.0).__gt__, itertools.count(0.0, 0.05))
    for row in _steps(random.Random(variant), ends, factor):
        history.add(row)
    history.describe(times := StepTimes(hardware=_GPU, stack_samples=40), 40 * SECOND - 1)
    times.ClearField("past")
    times.past.extend(_past())
    for place in range(3):
        frames = [
            f"models/llama.py:{300 + 9 * n + place} in LlamaDecoderLayer.forward" for n in range(8)
        ]
        times.stacks.add(frames=frames, samples=10)
    return times.SerializeToString()
