"""How old the fleet's pages may be, and the plot's layout."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tensortap_collector.analyze.paces import Pace, Slowdown
from tensortap_collector.console import fleet_overview, pace_plot
from tensortap_collector.console.fleet_overview import Overview


@pytest.mark.parametrize(
    ("size", "age", "shown", "readings"),
    [(3, 0, 2, 2), (1000, 1, 1, 1), (1000, 30, 1, 2), (1000, 61, 2, 2), (500, 7, 2, 2)],
)
def test_a_snapshot_is_served_only_within_its_lifetime(monkeypatch, size, age, shown, readings):
    read = []

    async def members():
        read.append(size)
        return [len(read)] * size

    async def nothing(*_):
        return []

    async def visit_twice():
        overview = Overview(None, SimpleNamespace(members=members))
        overview.totals = nothing
        await overview.snapshot()
        clock.monotonic = lambda: age
        second = await overview.snapshot()
        await asyncio.sleep(0)
        return second.everyone[0]

    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(fleet_overview, "time", clock)
    monkeypatch.setattr(fleet_overview.replicas, "read", nothing)
    with ThreadPoolExecutor(1) as threads:  # Playwright may have this thread's loop.
        assert (threads.submit(asyncio.run, visit_twice()).result(), len(read)) == (shown, readings)


def test_the_plot_keeps_any_factor_on_its_axis_and_says_what_it_leaves_out():
    def replica(name, model, factor):
        slow = Slowdown(factor, "peers", "", False, "", "") if factor and factor > 1.2 else None
        pace = Pace("llm", name, name, model, "1", factor, 9, slow)
        return SimpleNamespace(paces=[pace], members=[SimpleNamespace(state="live")])

    factors = (0.01, 1, 1.3, 2, 3, 900, None)
    wide = [replica(f"r{n}", "wide", factor) for n, factor in enumerate(factors)]
    plot = pace_plot.plot([*wide, *(replica("r", f"m{n}", 1) for n in range(9))])
    row = plot.rows[0]
    assert ([dot.factor for dot in row.named], row.slow, row.replicas) == ([900, 3, 2], 4, 6)
    assert [row.dots[0].x, row.dots[1].x, row.dots[-1].x] == [4, dict(plot.ticks)[1], 96]
    assert (len(plot.rows), plot.left_out, plot.uncompared) == (8, 2, 1)
