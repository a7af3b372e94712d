"""Scores the output detector on the answers that `benchmarks.record_answers` has recorded.

python -m benchmarks.outputs DIRECTORY tuning|held-out

Replicas of 200 answers are drawn from them, once with all that an engine knows and once with only
token ids. A sound fleet has one kind of traffic alone, beside three peers with another, or after
another. A damaged replica is tried alone, beside three sound peers, and after its own sound past.
The thresholds were set on distilgpt2 and SmolLM2. GPT-2's prompts and faults were held out.
"""

import argparse
import itertools
import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tensortap._core.answers import HEAD, TAIL, Answer, measure
from tensortap_collector.fleet.outputs import culprits
from tensortap_proto.request_records import Shape
from tests.support.answers import replica

_TRAFFIC = ("prose", "questions", "code", "languages")
_EACH = 200  # answers of a replica
_chance, _prompts = random.Random(0), itertools.count()


def drawn(recorded: list[Any], *, told: bool, **wanted: object) -> list[Any]:
    """Answers drawn with replacement, each as if to a new prompt."""
    pool = []
    for one in (one for one in recorded if wanted.items() <= one.items()):
        extras = (one["prompt"], one["text"], one["temperature"]) if told else ()
        pool.append((answer := Answer(one["token_ids"], *extras), measure(answer)))
    chosen = _chance.choices(pool, k=_EACH)
    return [(answer._replace(prompt=str(next(_prompts))), shape) for answer, shape in chosen]


def blamed(*replicas: list[Any]) -> list[str]:
    fleet = [replica(str(number), answers) for number, answers in enumerate(replicas)]
    return [one.members[0].worker.id for one in culprits(fleet)]


def false_alarms(sound: list[Any], **how: Any) -> dict[str, bool]:
    """Each kind of traffic alone, beside three peers with another, and after another."""
    kinds = {kind: drawn(sound, traffic=kind, **how) for kind in _TRAFFIC}
    fleets = {f"{kind} alone": [answers] for kind, answers in kinds.items()}
    for one, other in itertools.permutations(kinds, 2):
        fleets[f"{one} beside {other}"] = [kinds[one], *[kinds[other]] * 3]
        fleets[f"{one} after {other}"] = [kinds[other] + kinds[one][:64]]
    return {name: bool(blamed(*fleet)) for name, fleet in fleets.items()}


def found(damaged: list[Any], sound: list[Any], **how: Any) -> list[str]:
    bad, good = drawn(damaged, **how), drawn(sound, **how)
    fleets = {"alone": [bad], "peers": [bad, good, good, good], "past": [good + bad[:64]]}
    return [name for name, fleet in fleets.items() if blamed(*fleet) == ["0"]]


def main(directory: Path, part: str) -> None:
    paths = sorted(directory.glob(f"{part} *.json"))
    if not paths:
        raise SystemExit(f"First run: python -m benchmarks.record_answers {directory} {part}")
    runs = {tuple(path.stem.split()[1:]): json.loads(path.read_text()) for path in paths}
    for (model, fault), recorded in runs.items():
        for temperature, told in itertools.product((0.0, 0.8), (True, False)):
            how: dict[str, Any] = {"temperature": temperature, "told": told}
            own = (one for one in recorded if one["temperature"] == temperature)
            shapes = Counter(Shape(measure(Answer(one["token_ids"])).shape).name for one in own)
            if fault == "sound":
                alarms = false_alarms(recorded, **how)
                raised = [name for name, alarm in alarms.items() if alarm]
                result = f"false alarms in {len(raised)} of {len(alarms)} fleets {raised}"
            else:
                result = f"found {found(recorded, runs[model, 'sound'], **how)}"
            print(model, fault, how, dict(shapes), result)
    tokens = [token for run in runs.values() for one in run for token in one["token_ids"]]
    starts, size = range(0, len(tokens) - 1000, 50), HEAD + TAIL
    answers = [Answer(tokens[at : at + size], tokens[at + size : at + 2 * size]) for at in starts]
    began = time.thread_time()
    for answer in answers:
        measure(answer)
    print(f"{(time.thread_time() - began) / len(answers) * 1e6:.0f} µs to measure a long answer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("part", choices=("tuning", "held-out"))
    main(**vars(parser.parse_args()))
