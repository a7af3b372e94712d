"""Wires heartbeats, GPU health, live settings, stuck steps and crash reports to one agent."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence

from tensortap._core.agent import Agent
from tensortap._core.models import Watched, registry
from tensortap._delivery.spool.crash import CrashFiles, expect_end
from tensortap._delivery.spool.recovery import SpoolRecovery
from tensortap.fleet.aftermath import Aftermath
from tensortap.fleet.gil_watchdog import GilWatchdog, ReporterConfig
from tensortap.fleet.gpu_health import Gpus
from tensortap.fleet.heartbeat import HeartbeatBuilder, Heartbeats
from tensortap.fleet.live_settings import LiveSettings, StepProfile
from tensortap.fleet.stuck_steps import StuckSteps
from tensortap_proto import attributes as names
from tensortap_proto import replicas
from tensortap_proto.fleet_pb2 import Heartbeat

_LINGERING, _STOPPING_TIME = 1.0, 0.2
_LAST_XIDS_TIME = 0.05  # A worker often ends because of an Xid that has not been polled yet.


class FleetServices:
    """What runs beside an agent's pipeline. `profile` starts the profile that a setting asks for.

    A child of the process `parent_pid`, which did not ask for an agent, joins the fleet only once
    it records something. Most never do, such as a data loader's, and are killed without notice.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        profile: Callable[[str, int, Sequence[Watched]], StepProfile],
        faulthandler: bool,
        watchdog: bool,
        parent_pid: int | None,
    ) -> None:
        settings, pipeline, record_log = agent.settings, agent.pipeline, agent.recorder.record_log
        self._agent, self._pipeline, self._parent_pid = agent, pipeline, parent_pid
        self._sends = any(each.host != "memory" for each in settings.destinations)
        # A collector cannot report to a receiver that gets this worker's logs and not its traces.
        is_rank = agent.config.identity.attributes().get(names.ROLE) == replicas.RANK
        is_rank &= len(settings.heartbeat_destinations) == 1
        self._stuck = StuckSteps(
            settings.stuck_step,
            record_log,
            floor=settings.stuck_step_floor,
            is_rank=is_rank,
            last_steps=agent.recorder.last_steps.encoded,
        )
        self._live = LiveSettings(agent.set_sample_ratio, pipeline.wake, profile)
        self._gpus = Gpus(agent.config.identity.assignment, record_log, pipeline.update_resource)
        agent.recorder.last_steps.gpus = self._gpus.latest
        self._heartbeats = self._recovery = self._crash_files = self._aftermath = None
        if spool := pipeline.spool:
            self._recovery = SpoolRecovery.of(settings)
            self._crash_files = CrashFiles(
                spool.directory.path,
                pipeline.resource,
                forked=parent_pid is not None,
                faulthandler=faulthandler,
            )
            agent.recorder.steps.share = self._crash_files.map_steps
            if replica := agent.config.identity.shared.get(names.REPLICA):
                self._aftermath = Aftermath(agent, str(replica), spool.root, spool.directory)
                agent.recorder.errors.explains = self._aftermath.explains
        self._builder = HeartbeatBuilder(
            pipeline,
            self._recovery,
            self._gpus,
            self._live,
            agent.requests.outcomes,
            self._stuck.describe,
        )
        if settings.heartbeats and settings.destinations:
            self._heartbeats = Heartbeats(
                settings.heartbeat_destinations,
                self._builder,
                before_sending=self._note,
                is_worker=self._is_worker,
                on_settings=self._live.replace if settings.live_settings else lambda ignored: None,
            )
            self._stuck.collector = self._heartbeats
        self._watchdog = None
        if watchdog and self._sends and settings.stuck_step < math.inf and GilWatchdog.can_run():
            config = ReporterConfig(
                stuck_step=settings.stuck_step,
                floor=settings.stuck_step_floor,
                logs=settings.logs.destination,
                heartbeats=tuple(settings.heartbeat_destinations),
                is_rank=is_rank,
                spool=spool.directory.path if spool else None,
            )
            self._watchdog = GilWatchdog(config, pipeline.resource)
            self._stuck.take_hang = self._watchdog.take_hang

    def start(self) -> None:
        if self._heartbeats:
            self._heartbeats.start()
        self._gpus.start(self._is_worker)
        if self._recovery:
            self._recovery.start(is_wanted=self._is_worker, chore=self._renew_files)

    def beat_soon(self) -> None:
        self._guard_gil()
        if self._heartbeats:
            self._heartbeats.wanted.set()

    def tick(self) -> bool:
        """Return whether more ticks are needed. A watch asks for its own."""
        self._stuck.tick()
        self._guard_gil()
        return self._live.tick()

    def may_reach_collector(self, deadline: float) -> bool:
        """Whether what only tensortap's collector can read is worth sending."""
        if self._heartbeats:
            return self._heartbeats.may_reach_collector(deadline)
        return self._sends

    def should_only_spool(self) -> bool:
        """When the receiver is away, or a short-lived child's parent can deliver for it."""
        if not self._pipeline.can_spool:
            return False
        if self._heartbeats and self._heartbeats.is_failing:
            return True
        has_answered = self._builder.acknowledged or self._agent.has_delivered
        return self._parent_pid == os.getppid() and not has_answered

    def look_for_deaths(self) -> None:
        if self._aftermath:
            self._aftermath.look()

    def expect_end(self) -> None:
        expect_end(True)
        self._stuck.close()
        self._gpus.stop(time.monotonic() + _LAST_XIDS_TIME)

    def leave(self, deadline: float) -> None:
        if self._heartbeats:
            self._heartbeats.leave(deadline)

    def stop(self, deadline: float, *, spool_only: bool) -> None:
        """After the pipeline has stopped. Lets go of the spool."""
        joined_by = 0 if spool_only else deadline
        try:
            if self._watchdog:
                self._watchdog.stop(joined_by)
            if self._heartbeats:
                self._heartbeats.stop(joined_by)
            if self._recovery:
                if not spool_only:
                    lingering = time.monotonic() + _LINGERING
                    self._recovery.linger(min(deadline - _STOPPING_TIME, lingering))
                self._recovery.stop(joined_by)
            self._live.close()
            self._gpus.stop(joined_by)
        finally:
            self._leave_spool()

    def abandon(self) -> None:
        self._live.abandon()
        if self._watchdog:
            self._watchdog.abandon()

    def _guard_gil(self) -> None:
        """From the first watch on. A forked child's count once they have run there."""
        if self._watchdog and not all(watch.dormant for watch in registry.watches()):
            self._watchdog.start()

    def _note(self, heartbeat: Heartbeat) -> None:
        for keeper in (self._crash_files, self._watchdog):
            if keeper:
                keeper.note(heartbeat)

    def _renew_files(self) -> None:
        if self._crash_files and (spool := self._pipeline.spool):
            spool.directory.renew(spool.root)
            self._crash_files.renew()
            if self._is_worker():
                self._crash_files.note_host(self._agent.recorder.steps.snapshot)

    def _leave_spool(self) -> None:
        if self._crash_files and (spool := self._pipeline.spool):
            self._crash_files.close()
            if self._heartbeats and (goodbye := self._heartbeats.unsent_goodbye()):
                spool.write_goodbye(goodbye)
            spool.close()

    def _is_worker(self) -> bool:
        began = self._heartbeats is not None and self._heartbeats.began.is_set()
        return self._parent_pid is None or began or self._pipeline.has_sent
