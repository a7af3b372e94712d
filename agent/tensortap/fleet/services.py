"""Wires heartbeats, GPU health, live settings, stuck steps and crash reports to one agent."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensortap._core import watched
from tensortap._delivery.spool.crash import CrashFiles
from tensortap._delivery.spool.own import adopter_of, heartbeat_destinations
from tensortap.fleet.gpu_health import Gpus
from tensortap.fleet.heartbeat import Heartbeats, State
from tensortap.fleet.live_settings import LiveSettings
from tensortap.fleet.stuck_steps import StuckSteps

if TYPE_CHECKING:
    from tensortap._core.agent import Agent

_LINGERING, _STOPPING_TIME = 1.0, 0.2


class FleetServices:
    """A `forked` child joins the fleet only when it sends or watches something.

    Most never do, such as a data loader's, and they are killed without notice.
    """

    def __init__(self, agent: Agent, gpus: Sequence[str], *, forked: bool) -> None:
        settings, pipeline = agent.settings, agent.pipeline
        self._pipeline, self._forked = pipeline, forked
        self._sends = any(each.host != "memory" for each in settings.destinations)
        self._stuck = StuckSteps(settings.stuck_step, agent.record_log)
        self._live = LiveSettings(agent.set_sample_ratio, pipeline.wake)
        self._gpus = Gpus(gpus, agent.record_log)
        self._heartbeats = self._adopter = self._crash_files = None
        if spool := pipeline.spool:
            self._adopter = adopter_of(spool, settings)
            self._crash_files = CrashFiles(spool.directory.path, pipeline.resource, forked=forked)
        if settings.heartbeats and settings.destinations:
            self._heartbeats = Heartbeats(
                heartbeat_destinations(settings.destinations),
                State(pipeline, self._adopter, self._gpus, self._live),
                before_sending=self._crash_files.note if self._crash_files else lambda beat: None,
                is_worker=self._is_worker,
                on_settings=self._live.replace if settings.live_settings else lambda ignored: None,
            )

    def start(self) -> None:
        if self._heartbeats:
            watched.wanted = self._heartbeats.wanted
            self._heartbeats.start()
        self._gpus.start(self._is_worker)
        if self._adopter and (spool := self._pipeline.spool):
            self._adopter.start(
                is_wanted=self._is_worker, chore=lambda: spool.directory.renew(spool.root)
            )

    def tick(self) -> bool:
        """Return whether more ticks are needed. A watch asks for its own."""
        self._stuck.tick()
        return self._live.tick()

    def may_reach_collector(self, deadline: float) -> bool:
        """Whether what only tensortap's collector can read is worth sending."""
        if self._heartbeats:
            return self._heartbeats.may_reach_collector(deadline)
        return self._sends

    def leave(self, deadline: float) -> None:
        if self._heartbeats:
            self._heartbeats.leave(deadline)

    def stop(self, deadline: float) -> None:
        """After the pipeline has stopped. Lets go of the spool."""
        try:
            if self._heartbeats:
                self._heartbeats.stop(deadline)
            if self._adopter:
                self._adopter.linger(min(deadline - _STOPPING_TIME, time.monotonic() + _LINGERING))
                self._adopter.stop(deadline)
            self._live.close()
            self._gpus.stop(deadline)
        finally:
            self._leave_spool()

    def abandon(self) -> None:
        watched.wanted = None  # Another thread may have held its lock.
        self._live.abandon()

    def _leave_spool(self) -> None:
        if self._crash_files and (spool := self._pipeline.spool):
            self._crash_files.close()
            if self._heartbeats and (goodbye := self._heartbeats.unsent_goodbye()):
                spool.write_goodbye(goodbye)
            spool.close()

    def _is_worker(self) -> bool:
        began = self._heartbeats is not None and self._heartbeats.began.is_set()
        return not self._forked or began or self._pipeline.has_sent
