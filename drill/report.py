"""The result of a run, as Markdown and as JSON. Both are written again after each row."""

import dataclasses
import json
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from drill.engine_signals import Shown
from drill.kinds import Answer, Family, Fault
from drill.scoring import AIM, Score

_COLUMNS = (
    *("incident", "family", "victim", "found", "culprit", "layer or cause", "requests"),
    *("seconds", "beyond one", "vLLM /health", "vLLM /metrics", "vLLM NaN counter"),
)
_METHOD = (
    "- The replicas take turns to serve, since they share a few cores. The victim's service gets "
    "most turns during an incident, and for a short rush hour before a slow or a hung one.",
    "- The models are distilgpt2 in fp32 on a CPU, and vLLM runs with `--enforce-eager`.",
    "- `culprit` is the replica, and in one with two ranks the rank. `layer or cause` is the "
    "planted block or parameter, or else a phrase of the issue. For `frozen-replica` that is only "
    "its title.",
    "- The rollout and the scale-down are of the PyTorch replicas.",
    "- A fault lasts until shortly after its issue has come, and is missed after four minutes. "
    "vLLM's signals are read for just as long.",
    "- `seconds` counts from the planting, or from when a replica that starts with its fault began "
    "to serve.",
    "- `requests` is how many of those named in the issue's samples were on the victim while the "
    "fault lasted, and held its word if it has one.",
)


@dataclasses.dataclass(frozen=True)
class Row:
    """One incident: what was planted, and what tensortap and vLLM said of it."""

    incident: str
    family: Family
    victim: str
    fault: Fault
    expected: Answer
    score: Score
    vllm: Shown | None  # None for a PyTorch replica


class Report:
    """Collects the rows and the sound periods, and keeps the files in `directory` up to date."""

    def __init__(
        self, directory: Path, seed: int, planned: int, settings: Mapping[str, str]
    ) -> None:
        self._directory, self._seed, self._planned = directory, seed, planned
        self._settings, self._began = settings, time.monotonic()
        self._rows: list[Row] = []
        self._sound: list[tuple[str, int]] = []  # with their seconds
        self._false: list[str] = []
        self._requests: int | None = None  # once the run is complete

    @property
    def passed(self) -> bool:
        right = sum(row.score.right_culprit for row in self._rows)
        return self._requests is not None and right >= AIM * self._planned and not self._false

    def add(self, row: Row) -> str:
        """Returns its line of the table."""
        self._rows.append(row)
        self._false += (f"During {row.incident}: {one}" for one in row.score.false)
        self._write()
        return _line(_cells(row))

    def add_sound(self, name: str, seconds: float, false: Sequence[str]) -> None:
        self._sound.append((name, round(seconds)))
        self._false += (f"During the {name}: {one}" for one in false)
        self._write()

    def complete(self, requests: int) -> None:
        self._requests = requests
        self._write()

    def markdown(self) -> str:
        scores = [row.score for row in self._rows]
        times = [one.seconds for one in scores if one.seconds is not None]
        median = f"{statistics.median(times):.0f} s" if times else "not measured"
        on_vllm = [(row.score, row.vllm) for row in self._rows if row.vllm]
        minutes = (time.monotonic() - self._began) / 60
        length = f"{self._requests:,} requests" if self._requests is not None else "not complete"
        changed = ", ".join(f"`{name}={value}`" for name, value in self._settings.items())
        sound = ", ".join(f"{name} ({seconds} s)" for name, seconds in self._sound)
        lines = [
            f"# Incident drill, seed {self._seed}: {minutes:.0f} minutes, {length}",
            "",
            *map(_line, (_COLUMNS, ["---"] * len(_COLUMNS), *map(_cells, self._rows))),
            "",
            f"- Of {self._planned} incidents, {len(times)} were found, "
            f"{sum(one.right_culprit for one in scores)} with the right culprit and "
            f"{sum(one.right_cause for one in scores)} with the right layer or cause.",
            *(
                f"  - Missed {row.incident}, but late or less exactly raised {row.score.instead}"
                for row in self._rows
                if row.score.instead
            ),
            f"- The median time to the issue was {median}.",
            f"- Of {len(on_vllm)} on vLLM, tensortap found {sum(one.found for one, _ in on_vllm)}. "
            f"While they lasted, vLLM's health check showed "
            f"{sum(bool(one.health) for _, one in on_vllm)}, its metrics "
            f"{sum(bool(one.metrics) for _, one in on_vllm)} and its NaN counter "
            f"{sum(bool(one.nan_counter) for _, one in on_vllm)}; any of them "
            f"{sum(any(dataclasses.astuple(one)) for _, one in on_vllm)}.",
            f"- vLLM ran with `TENSORTAP_VLLM=layers`. All settings were defaults but {changed}.",
            f"- Nothing was planted in: {sound}.",
            f"- Issues beyond one: {sum(len(one.extra) for one in scores)}.",
            *(f"  - {row.incident}: {one}" for row in self._rows for one in row.score.extra),
            f"- False issues: {len(self._false)}.",
            *(f"  - {one}" for one in self._false),
            "",
            "## Method",
            "",
            *_METHOD,
        ]
        return "\n".join(lines) + "\n"

    def _write(self) -> None:
        whole = {
            "seed": self._seed,
            "passed": self.passed,
            "planned": self._planned,
            "requests": self._requests,
            "settings": self._settings,
            "incidents": [dataclasses.asdict(row) for row in self._rows],
            "sound": self._sound,
            "false_issues": self._false,
        }
        (self._directory / "report.json").write_text(json.dumps(whole, indent=1))
        (self._directory / "report.md").write_text(self.markdown())


def _cells(row: Row) -> list[str]:
    score = row.score
    verdicts = (score.found, score.right_culprit, score.right_cause)
    shown = [one or "nothing" for one in dataclasses.astuple(row.vllm)] if row.vllm else ["-"] * 3
    return [
        *(row.incident, row.family, row.victim),
        *("yes" if one else "NO" for one in verdicts),
        f"{score.requests_touched} of {score.requests_named}" if score.requests_named else "none",
        "-" if score.seconds is None else f"{score.seconds:.0f}",
        str(len(score.extra)),
        *shown,
    ]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
