"""How well errors are grouped, beside Drain3: `python -m benchmarks.grouping [FILE.jsonl]`.

Each row of the file has a `type`, a `message`, a `label` and a `cause`. Rows with one label belong
together, rows with different causes do not, and other pairs are not scored. Without a file, the
rows are errors that the installed PyTorch, ONNX Runtime, transformers and Python are made to raise.

All labels are model-labelled. Only a set's first score, before any rule was written for it, says
anything about new causes.
"""

import argparse
import itertools
import json
import sys
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from tensortap_collector.analyze.grouping import by_cause, cause_of
from tensortap_collector.analyze.values import MAX_STACK


class Row(NamedTuple):
    label: str
    cause: str
    type: str
    message: str


class Score(NamedTuple):
    precision: float
    recall: float
    f1: float
    mistakes: Counter[str]


def read_rows(path: Path) -> list[Row]:
    lines = filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n"))
    return [Row(*(row[field] for field in Row._fields)) for row in map(json.loads, lines)]


def score(rows: Sequence[Row], groups: Sequence[Hashable]) -> Score:
    right = merged = split = 0
    mistakes: Counter[str] = Counter()
    for (a, group), (b, other) in itertools.combinations(zip(rows, groups, strict=True), 2):
        if a.label == b.label and group == other:
            right += 1
        elif a.label == b.label:
            split += 1
            mistakes[f"split {a.label}"] += 1
        elif a.cause != b.cause and group == other:
            merged += 1
            mistakes[f"merged {a.cause} with {b.cause}"] += 1
    return Score(
        precision=right / max(right + merged, 1),
        recall=right / max(right + split, 1),
        f1=2 * right / max(2 * right + merged + split, 1),
        mistakes=mistakes,
    )


def our_groups(rows: Sequence[Row]) -> list[str]:
    return [by_cause("service", cause_of(row.type, row.message)).issue_id for row in rows]


def drain_groups(rows: Sequence[Row], *, masked: bool) -> list[int]:
    from drain3 import TemplateMiner
    from drain3.masking import MaskingInstruction
    from drain3.template_miner_config import TemplateMinerConfig

    config = TemplateMinerConfig()
    if masked:
        patterns = (r"0x[0-9a-fA-F]+", r"(?:/[\w.-]+){2,}", r"\d+(?:\.\d+)*")
        config.masking_instructions = [MaskingInstruction(p, "*") for p in patterns]
    miner = TemplateMiner(config=config)
    return [miner.add_log_message(row.message)["cluster_id"] for row in rows]


def slowest_message(length: int) -> float:
    """CPU seconds for the worst of some texts that make patterns backtrack."""
    pieces = ["a", "1", " ", "\n", "a.", "a/", "a-", "a:", "a::", "[", "(", "'", "#,", "a.cc:1 "]
    pieces += ["[rank0]:", "Error: ", "NCCL error: aa ", "Traceback (most recent call last):\n"]
    pieces += ["1.", "a{}:", "12 ", "a=", "1\n", "error ", "failed to a: ", "\nCaused by: a"]
    times = []
    for piece in pieces:
        message = piece * (length // len(piece))
        start = time.process_time()
        cause_of("", message)
        times.append(time.process_time() - start)
    return max(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    if (path := parser.parse_args().file) is None:
        from benchmarks.provoked_errors import provoke

        rows = [Row(name, name, type(e).__name__, str(e)) for name, e in provoke()]
    else:
        rows = read_rows(path)
    start = time.process_time()
    groups = our_groups(rows)
    seconds = time.process_time() - start
    ours = score(rows, groups)
    print(f"{len(rows)} messages of {len({row.cause for row in rows})} causes\n")
    print("| | precision | recall | F1 |\n| --- | --- | --- | --- |")
    for name, result in (
        ("tensortap", ours),
        ("Drain3", score(rows, drain_groups(rows, masked=False))),
        ("Drain3, numbers and paths masked", score(rows, drain_groups(rows, masked=True))),
    ):
        print(f"| {name} | {result.precision:.3f} | {result.recall:.3f} | {result.f1:.3f} |")
    print(f"\n{seconds / len(rows) * 1e6:.0f} µs for each message not seen before")
    for length in (MAX_STACK // 16, MAX_STACK // 4, MAX_STACK):
        print(f"{slowest_message(length) * 1e3:.1f} ms for the worst text of {length} characters")
    for mistake, pairs in ours.mistakes.most_common():
        print(f"{mistake}: {pairs} pairs")
    return 0 if ours.f1 >= 0.95 and ours.precision >= 0.99 else 1


if __name__ == "__main__":
    sys.exit(main())
