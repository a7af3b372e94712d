"""Tells which ranks of a replica keep the others waiting, from where each of them stands.

Inside one CUDA graph all ranks are in the same place, so none is singled out.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensortap_proto.fleet_pb2 import Position

_FRAME = re.compile(r'^  File "(.{1,600})", line (\d{1,9}), in (.{1,600})\n(?:    (.*))?', re.M)
# The packages that ranks talk through: torch's, vLLM's and SGLang's.
_COMMUNICATES = re.compile(r"/(?:torch|vllm|srt)/distributed/")
_COLLECTIVE = re.compile(r"all_?(?:reduce|gather|to_all)|reduce_scatter|barrier|c10d")
_MAY_WAIT = re.compile(r"wait|recv|poll|select|synchronize|acquire|\.get\(|\.result\(")
_HOOKS = re.compile(
    r"/tensortap/(?:_base|integrations)/"
)  # the agent's, around the program's calls
_COMPARED_FRAMES = 2
# An engine has few steps under way at once. Counts that differ by more did not begin ranks.
_MOST_BEHIND = 8
_NAMED = 8


class Frame(NamedTuple):
    path: str
    line: str
    function: str
    source: str

    def __str__(self) -> str:
        return f"{self.function} ({self.path.rpartition('/')[2]}:{self.line})"


@dataclass(frozen=True, slots=True, eq=False)
class Rank:
    """One rank of a replica in which a step is stuck."""

    name: str  # such as "rank 1"
    position: Position  # the last that is known, if it is `absent`
    is_stuck: bool = False  # by its own account
    absent: str = ""  # why nothing is known of it now, as in "rank 1 has crashed"

    @property
    def frames(self) -> list[Frame]:
        """Of its model's thread, innermost first."""
        first = self.position.stack.partition("\nThread ")[0]
        found = (Frame(*each) for each in reversed(_FRAME.findall(first)))
        return [one for one in found if not _HOOKS.search(one.path)]

    @property
    def in_collective(self) -> bool:
        """Between steps, a rank of an engine waits for work in the same packages."""
        frames = self.frames
        if any(_COLLECTIVE.search(f"{one.function} {one.source}") for one in frames[:2]):
            return True
        in_step = self.position.state == Position.IN_STEP
        return in_step and any(_COMMUNICATES.search(one.path) for one in frames[:4])

    @property
    def may_wait(self) -> bool:
        """Whether it looks as if it waited for another process."""
        if self.in_collective or self.position.state == Position.ON_DEVICE:
            return True
        return any(_MAY_WAIT.search(f"{one.function} {one.source}") for one in self.frames[:2])

    @property
    def place(self) -> tuple[Frame, ...]:
        """Not within a collective, where a rank may poll and so be found on any line."""
        if self.position.state == Position.ON_DEVICE:
            return ()
        frames = self.frames
        inner = [at for at, one in enumerate(frames[:8]) if _COMMUNICATES.search(one.path)]
        own = frames[inner[-1] + 1 :] if inner and self.in_collective else frames
        # Hosts may keep the same code in different folders.
        return tuple(
            one._replace(path=one.path.rpartition("/")[2]) for one in own[:_COMPARED_FRAMES]
        )

    @property
    def progress(self) -> int:
        """A step that has ended is ahead of one that has not."""
        return 2 * self.position.steps + (self.position.state == Position.BETWEEN_STEPS)

    @property
    def where(self) -> str:
        if self.position.state == Position.ON_DEVICE:
            return "waiting for the GPU"
        between = "between steps" if self.position.state == Position.BETWEEN_STEPS else ""
        inner = f"in {frames[0]}" if (frames := self.frames) else ""
        return ", ".join(filter(None, (between, inner))) or "in the step"


class Verdict(NamedTuple):
    culprits: Sequence[Rank]  # empty if nothing singles any out
    text: str


def judge(ranks: Sequence[Rank]) -> Verdict:
    """At least one of them is stuck."""
    if culprits := [one for one in ranks if one.absent or one.position.holds_gil]:
        why = [f"{one.name} {one.absent or f'holds the GIL, {one.where}'}" for one in culprits]
        return _blame(culprits, why, ranks)
    furthest = max(one.position.steps for one in ranks if one.is_stuck)
    ranks = [
        one for one in ranks if one.is_stuck or abs(one.position.steps - furthest) <= _MOST_BEHIND
    ]
    if len(ranks) == 1:
        text = f"{ranks[0].name.capitalize()} is {ranks[0].where}."
        if ranks[0].in_collective:
            return Verdict((), f"{text} It is not known what it waits for, so none is blamed.")
        return Verdict(ranks, text)
    # One that is in a collective waits for the others, even if it is a step behind them.
    suspects = [one for one in ranks if not one.in_collective] or ranks
    last = min(one.progress for one in suspects)
    culprits = [one for one in suspects if one.progress == last]
    if len(culprits) == len(ranks):
        places = Counter(one.place for one in ranks)
        ((usual, alike),) = places.most_common(1)
        if alike == len(ranks):
            text = f"All {alike} ranks are in the same place, {ranks[0].where}, so none is blamed."
            return Verdict((), text)
        culprits = [one for one in ranks if one.place != usual]
        if 2 * alike <= len(ranks):
            each = "; ".join(f"{one.name} is {one.where}" for one in ranks[:_NAMED])
            return Verdict((), f"The ranks are in different places, and none stands out: {each}.")
    ahead = max(one.progress for one in ranks)
    why = [
        f"{one.name} is {'behind' if one.progress < ahead else 'elsewhere in the code'},"
        f" {one.where}, having begun {one.position.steps:,} steps"
        for one in culprits
    ]
    return _blame(culprits, why, ranks)


def _blame(culprits: Sequence[Rank], why: Sequence[str], ranks: Sequence[Rank]) -> Verdict:
    sentences = [f"{one[0].upper()}{one[1:]}." for one in why[:_NAMED]]
    if others := [one for one in ranks if one not in culprits]:
        shown = max(others, key=lambda one: one.is_stuck)
        alike = sum(one.place == shown.place for one in others)
        if alike < len(others):
            who = f"{alike} of the {len(others)} other ranks {'is' if alike == 1 else 'are'}"
        else:
            who = "The other rank is" if alike == 1 else f"The {alike} other ranks are"
        sentences.append(f"{who} {shown.where}, having begun {shown.position.steps:,} steps.")
    return Verdict(culprits, " ".join(sentences))
