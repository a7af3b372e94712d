"""Run the faults against tensortap's agent and the stock SDK, and print the table.

The exit status is 1 if tensortap broke a promise, or a run could not be completed.
"""

import argparse
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.faults import FAULTS
from tests.chaos.processes import interrupted
from tests.chaos.rig import LONG, SHORT, run
from tests.chaos.workload import AGENTS

_TITLES = {"tensortap": "tensortap", "stock": "stock SDK"}


def main():
    by_name = {fault.__name__: fault for fault in FAULTS}
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--fault", action="append", choices=by_name, help="default: all")
    parser.add_argument("--agent", action="append", choices=AGENTS, help="default: both")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="with the test suite's timings")
    parser.add_argument("--jobs", type=int, default=8, help="how many runs overlap")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    faults = [by_name[name] for name in dict.fromkeys(options.fault or by_name)]
    agents = list(dict.fromkeys(options.agent or AGENTS))
    timings = SHORT if options.short else LONG

    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda *_: interrupted.set())
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            (fault, agent): pool.submit(_attempt, fault, agent, timings, options.seed)
            for fault in faults
            for agent in agents
        }
    if interrupted.is_set():
        sys.exit("Interrupted.")
    results = {key: future.result() for key, future in runs.items()}
    print(_table(results, faults, agents, timings))
    if failed := [
        f"{fault.__name__} ({agent})"
        for (fault, agent), result in results.items()
        if result is None or (agent == "tensortap" and result.breaches)
    ]:
        sys.exit(f"Failed with seed {options.seed}: {', '.join(failed)}")


def _attempt(fault, agent, timings, seed):
    if interrupted.is_set():
        return None
    started, result = time.monotonic(), None
    try:
        result = run(fault, agent=agent, timings=timings, seed=seed)
        ledger = result.ledger
        again = ledger.spans.exported_again + ledger.logs.exported_again
        verdict = "; ".join(result.breaches) or "ok"
        verdict += f" ({ledger.repeated_batches} retries recognised, {again} records re-exported)"
    except Exception:  # noqa: BLE001 - the other runs go on, and the exit status tells
        verdict = "interrupted" if interrupted.is_set() else traceback.format_exc()
    sys.stderr.write(f"{fault.__name__}, {agent}, {time.monotonic() - started:.0f} s: {verdict}\n")
    return result


def _table(results, faults, agents, timings):
    header = ["fault", "agent", "spans lost", "log records lost", "occurrences lost"]
    rows = [[*header, "counted twice"], ["---"] * 6]
    for fault in faults:
        for agent in agents:
            label = FAULTS[fault].format(timings=timings) if agent == agents[0] else ""
            rows.append([label, _TITLES[agent], *_cells(results[fault, agent])])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cells(result):
    if result is None:
        return ["not completed", "", "", ""]
    tallies = result.ledger.spans, result.ledger.logs, result.ledger.occurrences
    lost = [f"{tally.lost:,} of {tally.made:,}" for tally in tallies]
    return [*lost, f"{sum(tally.twice for tally in tallies):,}"]


if __name__ == "__main__":
    main()
