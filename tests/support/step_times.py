"""Real models' recorded step times, and the summaries that an agent would make of them."""

import csv
import functools
from pathlib import Path

from tensortap.tensors.step_times import Row, StepHistory
from tensortap_proto.fleet_pb2 import StepTimes
from tensortap_proto.step_times import Load

MODELS = ("distilgpt2", "minilm", "minilm_onnx", "smollm2")


@functools.cache
def recorded(model, clock="cpu_seconds"):
    """`clock` may also be "seconds", the wall time on a busy machine."""
    with (Path(__file__).parents[1] / "data" / "step_times" / f"{model}.csv").open() as file:
        return [_row(line, clock) for line in csv.DictReader(file)]


def _row(line, clock):
    tokens, sequences, context = (int(line[part]) for part in ("tokens", "sequences", "context"))
    load = Load(tokens, sequences, context, tokens * context // sequences)
    return Row(0, float(line[clock]), line["phase"], load)


def summarised(rows, *, factor=1.0, hardware="H100"):
    """As the long past of a worker that has run these steps."""
    history = StepHistory()
    for row in rows:
        history.add(row._replace(seconds=row.seconds * factor))
    history.describe(times := StepTimes(hardware=hardware), 60 * 10**9)
    return times


def unlike_traffic(rows, part, chance):
    """Share the rows out, so that one set mostly has more of a part of the load than the other."""
    ranked, light, heavy = sorted(rows, key=lambda row: getattr(row.load, part)), [], []
    for rank, row in enumerate(ranked):
        (heavy if chance.random() < (rank + 0.5) / len(ranked) else light).append(row)
    chance.shuffle(light)
    chance.shuffle(heavy)
    return light, heavy
