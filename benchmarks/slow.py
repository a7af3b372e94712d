"""How well slow replicas are found, in simulated fleets that replay tests/data/step_times.

    python -m benchmarks.slow faults [MODEL ...]
    python -m benchmarks.slow sound --hours 2500 [MODEL ...]
    python -m benchmarks.slow cost

Sound replicas differ by up to 3% either way, and each has its own mix of loads. Steps are drawn
independently, so the recording machine's changes of speed count as noise, and drifts and noisy
neighbours are not simulated.

A fault counts if it is found within 2 minutes. The constants were chosen on distilgpt2, with
another seed.
"""

import argparse
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensortap_collector.analyze import slowness
from tensortap_collector.analyze.step_tables import WINDOWS, Floats, Ints, Table
from tensortap_collector.fleet import slow
from tensortap_proto.fleet_pb2 import StepTimes, StepWindow
from tests.support.step_times import MODELS
from tests.support.timed_fleet import HEARTBEAT_SECONDS, TimedFleet, TimedWorker, traffic

SIZES = (1, 2, 3, 8)
MIXES = [("tokens", 0), *itertools.product(("tokens", "context"), (-1, 1))]
FAULTS = [(how, factor) for how in ("later", "always") for factor in (1.3, 1.5, 3)]
FAULTS += [("stalls", 1.3), ("stalls", 1.5)]
ONSET, WATCHED = 90, 120  # seconds
POOL = 120  # windows of each kind of traffic


def faults(model: str, clock: str, seed: int, repeats: int) -> None:
    """One replica of each fleet is slow. It all runs through the summaries and the detector."""
    delays, missed, false = [], Counter[object](), 0
    for repeat, size, (how, factor) in itertools.product(range(repeats), SIZES, FAULTS):
        if (size, how) == (1, "always"):
            continue  # There is nothing to compare it with.
        chance = random.Random(name := f"{seed} {model} {repeat} {size} {how} {factor}")
        fleet = TimedFleet(
            TimedWorker(f"w{n}", traffic(model, *chance.choice(MIXES), clock), name)
            for n in range(size)
        )
        for one in fleet.workers:
            one.factor = chance.uniform(0.97, 1.03)
        culprit, *peers = fleet.workers
        usual = statistics.mean(one.factor for one in peers or [culprit])
        onset = 0 if how == "always" else fleet.run(ONSET).now
        false += len(fleet.findings)
        fleet.findings.clear()
        culprit.factor = usual if how == "stalls" else usual * factor
        if how == "stalls":
            culprit.stalls = 1, 1 - 1 / factor
        while "w0" not in fleet.findings and fleet.now < onset + WATCHED:
            fleet.run(2)
        if found := fleet.findings.pop("w0", None):
            delays.append((found[0] - onset, how))
        else:
            missed[size, how, factor] += 1
        false += len(fleet.findings)
    score = 2 * len(delays) / (2 * len(delays) + missed.total() + false)
    print(
        f"{model}, {clock}: found {len(delays)}, missed {missed.total()} {dict(missed)}, false",
        f"{false}, F1 {score:.3f}",
    )
    for how in ("later", "stalls", "always"):
        if own := sorted(delay for delay, kind in delays if kind == how):
            print(
                f"  {how}: {sum(one <= 30 for one in own)} of {len(own)} within 30 s,",
                f"median {statistics.median(own):.0f} s, at most {own[-1]} s",
            )


class _Pool:
    """Summaries that the agent's code has made, which are then drawn by their numbers."""

    def __init__(self, summaries: Sequence[Sequence[StepWindow]]) -> None:
        self._table = Table.of(summaries)
        self._sizes = np.bincount(self._table.owner, minlength=len(summaries))
        self._starts = np.cumsum(self._sizes) - self._sizes

    def draw(self, numbers: Ints, owners: Ints, windows: Ints, factors: Floats) -> Table:
        sizes = self._sizes[numbers]
        rows = np.repeat(self._starts[numbers] - np.cumsum(sizes) + sizes, sizes)
        rows += np.arange(len(rows))
        owner, sums = np.repeat(owners, sizes), self._table.sums.take(rows, axis=1)
        sums[1] += sums[0] * np.log(factors)[owner]
        sums[2] *= factors[owner]
        return Table(owner, np.repeat(windows, sizes), self._table.bucket[rows], sums)


def _pools(model: str, clock: str, seed: int) -> tuple[_Pool, _Pool, int]:
    """Windows and pasts: each mix busy, with rare stalls, and mostly idle, and two extremes."""
    kinds = [(mix, *rest) for mix in MIXES for rest in ((1, None), (1, (30, 0.3)), (0.2, None))]
    kinds += [(("tokens", lean), 1, None) for lean in (-2, 2)]
    windows, pasts = [], []
    for number, (mix, busy, stalls) in enumerate(kinds):
        worker = TimedWorker(str(number), traffic(model, *mix, clock), seed)
        worker.busy, worker.stalls = busy, stalls
        for step in range(POOL):
            times = worker.times(30 + 5 * step, StepTimes())
            windows.append(times.recent[-2:-1])
            pasts.append(times.past)
    return _Pool(windows), _Pool(pasts), len(kinds)


def _onward(chance: np.random.Generator, last: Ints, count: int) -> Ints:
    """Places in a pool, the latest first, by strides too short to draw a recent window again."""
    strides = chance.integers(1, POOL // WINDOWS, (len(last), count))
    return np.asarray((last[:, None] + strides.cumsum(axis=1))[:, ::-1] % POOL)


def sound(model: str, clock: str, seed: int, hours: int) -> None:
    """Each heartbeat of each replica is judged, but from tables, which spares decoding them.

    A fleet lives for 20 minutes, and a replica's traffic changes about every five.
    """
    windows, pasts, kinds = _pools(model, clock, seed)
    chance = np.random.default_rng([seed, MODELS.index(model)])
    sizes = SIZES * 10 + (40,)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    count, beats = len(groups), 1200 // HEARTBEAT_SECONDS
    everyone, false, done = np.arange(count), Counter[str](), 0.0
    while done < hours:
        kind, factors = chance.integers(kinds, size=count), chance.uniform(0.97, 1.03, count)
        past = pasts.draw(
            kind * POOL + chance.integers(POOL, size=count), everyone, 0 * kind, factors
        )
        recent = kind[:, None] * POOL + _onward(chance, chance.integers(POOL, size=count), WINDOWS)
        # A heartbeat has 15 to 20 s.
        has = np.arange(WINDOWS) < chance.integers(WINDOWS - 1, WINDOWS + 1, (count, 1))
        trails = [slowness.Trail.empty(count) for _ in slowness.BASES]
        owners, places = np.nonzero(has)
        raised = np.zeros((len(trails), count), bool)
        for beat in range(beats):
            kind = np.where(chance.random(count) < 1 / 30, chance.integers(kinds, size=count), kind)
            new = kind[:, None] * POOL + _onward(chance, recent[:, 0], 2)
            recent = np.hstack([new, recent[:, :-2]])
            workers = slowness.Workers(
                recent=windows.draw(recent[has], owners, places, factors),
                past=past,
                earlier_versions=Table.of([]),
                earlier_version=np.full(count, -1),
                groups=groups,
                seen=np.full(count, 1000.0 + beat * HEARTBEAT_SECONDS),
                ages=np.full(count, 1000.0),
                spans=has * 5.0 * np.arange(1, WINDOWS + 1),
            )
            judgement = slowness.judge(workers, trails)
            trails = judgement.trails
            raised |= np.array([judgement.is_slow(basis) for basis in range(len(trails))])
        false.update(slowness.BASES[basis] for basis in raised.argmax(axis=0)[raised.any(axis=0)])
        done += count * beats * HEARTBEAT_SECONDS / 3600
    print(f"{model}, {clock}: {false.total()} false {dict(false)} in {done:,.0f} replica-hours")


def cost(model: str, clock: str, seed: int) -> None:
    """The CPU time of one round of the detector, with all windows full."""
    times = TimedWorker("", traffic(model, clock=clock), seed).times(3600, StepTimes())
    for size in (200, 2000):
        fleet = TimedFleet((TimedWorker(f"w{n}", None) for n in range(size)), round_seconds=10)
        for one in fleet.workers:
            one.busy = 0
            one.model.step_times.CopyFrom(times)
        summary = fleet.run(HEARTBEAT_SECONDS).summary()
        began = time.process_time()
        slow.detect(summary)
        took = time.process_time() - began
        assert len(fleet.memory.paces) == size
        print(f"{model}, {size} replicas: {took:.2f} s of CPU, {took / size * 1000:.2f} ms each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("faults", "sound", "cost"))
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--clock", choices=("cpu_seconds", "seconds"), default="cpu_seconds")
    parser.add_argument("--seed", type=int, default=1000, help="the constants were chosen with 0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--hours", type=int, default=2500, help="for each model")
    given = parser.parse_intermixed_args()
    for model in given.models:
        if given.part == "faults":
            faults(model, given.clock, given.seed, given.repeats)
        elif given.part == "sound":
            sound(model, given.clock, given.seed, given.hours)
        else:
            cost(model, given.clock, given.seed)


if __name__ == "__main__":
    main()
