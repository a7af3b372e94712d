"""The relay's spool, and the threads that forward it and the spools of dead workers."""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensortap._delivery.destination import Signal
from tensortap._delivery.queue import SendQueue
from tensortap._delivery.sender import Sender
from tensortap._delivery.spool import files
from tensortap._delivery.spool.directory import Directory, Found, route_of
from tensortap._delivery.spool.files import Priority
from tensortap._delivery.spool.journal import Spool
from tensortap._delivery.spool.recovery import SpoolRecovery
from tensortap_collector.receive.admission import Full, TooLarge, Unavailable
from tensortap_collector.relay.settings import RelaySettings
from tensortap_collector.settings import StartupError
from tensortap_proto.wire import Batch

log = logging.getLogger(__name__)

# Errors have their own, so that they pass while the collector pushes back on the rest.
_QUEUES: dict[tuple[Signal, bool], Priority] = {
    ("logs", True): Priority.ERRORS,
    ("traces", True): Priority.ERRORS,
    ("heartbeat", True): Priority.ERRORS,
    ("logs", False): Priority.LOGS,
    ("traces", False): Priority.BULK,
    ("metrics", False): Priority.BULK,
}
_STOP_SECONDS = 2


class Leftovers:
    """What earlier relays left in the spool, which counts against this one's bound.

    Otherwise each restart during an outage would add a full spool to the disk.
    Make it before the recovery starts, which would hold their locks. Raises OSError.
    """

    def __init__(self, ours: Iterable[Found]) -> None:
        self._sizes: dict[Path, dict[str, int]] = {}
        for found in ours:
            if found.keep and (directory := Directory.claim(found.path)):
                try:
                    self._sizes[found.path] = {
                        file.path.name: files.footprint(file.path.lstat().st_size)
                        for file in files.listed(found.path)
                    }
                finally:
                    directory.release()

    def measure(self) -> tuple[int, int]:
        """Return the batches that remain, and their bytes."""
        for path, sizes in self._sizes.items():
            if sizes:
                names: list[str] = []
                with contextlib.suppress(FileNotFoundError):
                    names = os.listdir(path)
                self._sizes[path] = {name: sizes[name] for name in names if name in sizes}
        remaining = [size for sizes in self._sizes.values() for size in sizes.values()]
        return len(remaining), sum(remaining)


class Outbox(Collector):
    """Keeps acknowledged batches on disk until upstream has them.

    `routes` are those of the workers that send to this relay. Raises `StartupError`.
    """

    def __init__(self, settings: RelaySettings, *, routes: Iterable[str]) -> None:
        self._settings = settings
        self._root, self._limit = settings.spool_root, settings.spool_bytes
        self._upstreams = {signal: settings.upstream_for(signal) for signal, _ in _QUEUES}
        upstreams, owner = list(self._upstreams.values()), settings.spool_owner
        self._new_recovery = functools.partial(
            SpoolRecovery, self._root, upstreams, limit=self._limit, owner=owner, routes=set(routes)
        )
        self._recovery = self._new_recovery()
        try:
            self._root.prepare()
            self._leftovers = Leftovers(filter(self._recovery.is_ours, self._root.directories()))
            self._spool = Spool(
                self._root, route_of(upstreams), owner=owner, limit=self._limit, durable=True
            )
        except OSError as error:
            raise StartupError(
                f"Cannot keep a spool in {self._root.path}: {error.strerror}. "
                "Choose another with --spool-dir."
            ) from None
        self._left_batches = self._left_bytes = 0
        self._look_after_disk()
        self._queues = {
            (signal, is_urgent): SendQueue(
                signal, self._upstreams[signal], spool=self._spool, priority=priority
            )
            for (signal, is_urgent), priority in _QUEUES.items()
        }
        self._senders = [Sender(queue) for queue in self._queues.values()]
        for sender in self._senders:
            sender.start()
        self._recovery.start()

    async def put(self, signal: Signal, batch: Batch, *, is_urgent: bool) -> None:
        """Return once the batch is synced to the disk, or raise `Refusal`."""
        if len(batch.payload) > self._limit // 2:  # It might wait for room for ever.
            raise TooLarge(
                f"a request holds at most {self._limit // 2} bytes, half of the relay's spool;"
                " send smaller batches"
            )
        if await asyncio.to_thread(self._queues[signal, is_urgent].store, batch):
            return
        if self._spool.is_broken:
            raise Unavailable("the relay cannot write to its disk")
        raise Full("the relay's spool is full, because its upstream is away or slow")

    def check(self) -> None:
        """Raise `Unavailable` if the spool is of no use. Being full is upstream's doing."""
        if not os.access(self._spool.directory.path, os.W_OK):
            raise Unavailable("the relay's spool directory is gone or read-only")

    async def watch(self) -> None:
        """Run until cancelled."""
        was_failing = False
        while True:
            await asyncio.sleep(0.5)
            await asyncio.to_thread(self._look_after_disk)
            if self._is_failing != was_failing:
                if was_failing := not was_failing:
                    log.warning("%s takes no batches, so they wait", self._settings.upstream)
                else:
                    log.info("%s takes batches again", self._settings.upstream)

    def close(self) -> None:
        """Deliver what can be within `drain_seconds`: in a pod, the disk goes with the relay."""
        deadline = time.monotonic() + self._settings.drain_seconds
        marks = [(sender, sender.hurry(deadline)) for sender in self._senders]
        self._recovery.linger(deadline)
        self._recovery.stop(time.monotonic() + _STOP_SECONDS)
        if time.monotonic() < deadline:  # A worker may have died just before.
            self._new_recovery().sweep_until(deadline)
        for sender, mark in marks:
            sender.queue.wait(mark, deadline)
        for sender in self._senders:
            sender.stop(time.monotonic() + _STOP_SECONDS)
        self._look_after_disk()
        if self._waiting:
            log.warning("%d batches stay in %s for the next relay", self._waiting, self._root.path)
        self._spool.close()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "tensortap_relay_waiting_batches",
            "Acknowledged batches that upstream lacks.",
            self._waiting,
        )
        yield GaugeMetricFamily(
            "tensortap_relay_spool_bytes",
            "What waiting batches take of the disk.",
            self._spool.used + self._left_bytes,
        )
        yield GaugeMetricFamily(
            "tensortap_relay_spool_limit_bytes",
            "The most that waiting batches may take.",
            self._limit,
        )
        yield GaugeMetricFamily(
            "tensortap_relay_upstream_failing",
            "1 while a batch has to be sent again.",
            self._is_failing,
        )
        yield CounterMetricFamily(
            "tensortap_relay_lost_records",
            "Records that upstream refused for good, or that were lost from the disk.",
            sum(queue.lost for queue in self._queues.values()) + self._recovery.lost,
        )

    @property
    def _waiting(self) -> int:
        return sum(queue.waiting for queue in self._queues.values()) + self._left_batches

    @property
    def _is_failing(self) -> bool:
        return any(queue.is_failing for queue in self._queues.values())

    def _look_after_disk(self) -> None:
        self._spool.directory.renew(self._root)
        with contextlib.suppress(OSError):
            self._left_batches, self._left_bytes = self._leftovers.measure()
        self._spool.limit = max(self._limit - self._left_bytes, 0)
