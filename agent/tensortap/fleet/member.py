"""Wires heartbeats, GPU health, live settings and stuck steps to one agent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensortap.fleet import watched
from tensortap.fleet.gpus import Gpus
from tensortap.fleet.heartbeat import Heartbeats
from tensortap.fleet.live import LiveSettings
from tensortap.fleet.state import State
from tensortap.fleet.stuck import StuckSteps

if TYPE_CHECKING:
    from tensortap._agent import Agent


class Member:
    """A `forked` child joins the fleet only when it sends or watches something.

    Most never do, such as a data loader's, and they are killed without notice.
    """

    def __init__(self, agent: Agent, gpus: Sequence[str], *, forked: bool) -> None:
        settings, pipeline = agent.settings, agent.pipeline
        self._pipeline, self._forked = pipeline, forked
        self._stuck = StuckSteps(settings.stuck_step, agent.record_log)
        self._live = LiveSettings(agent.set_sample_ratio, pipeline.wake)
        self._gpus = Gpus(gpus, agent.record_log)
        self._heartbeats = None
        signals = (settings.logs, settings.traces)
        destinations = [signal.destination for signal in signals if signal.destination]
        if settings.heartbeats and destinations:
            self._heartbeats = Heartbeats(
                destinations,
                State(pipeline, self._gpus, self._live),
                is_worker=self._is_worker,
                on_settings=self._live.replace if settings.live_settings else lambda ignored: None,
            )

    def start(self) -> None:
        if self._heartbeats:
            watched.wanted = self._heartbeats.wanted
            self._heartbeats.start()
        self._gpus.start(self._is_worker)

    def tick(self) -> bool:
        """Return whether more ticks are needed. A watch asks for its own."""
        self._stuck.tick()
        return self._live.tick()

    def pause(self, deadline: float) -> None:
        if self._heartbeats:
            self._heartbeats.pause(deadline)

    def resume(self) -> None:
        if self._heartbeats:
            self._heartbeats.resume()

    def leave(self, deadline: float) -> None:
        if self._heartbeats:
            self._heartbeats.leave(deadline)

    def stop(self, deadline: float) -> None:
        if self._heartbeats:
            self._heartbeats.stop(deadline)
        self._live.close()
        self._gpus.stop(deadline)

    def abandon(self) -> None:
        watched.wanted = None  # Another thread may have held its lock.
        self._live.abandon()

    def _is_worker(self) -> bool:
        began = self._heartbeats is not None and self._heartbeats.began.is_set()
        return not self._forked or began or self._pipeline.has_sent
