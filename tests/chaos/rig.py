"""One run of one fault: builds its processes, counts at the end, and leaves nothing behind."""

import contextlib
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.grpc_servers import Destination, LossyProxy
from tests.chaos.ledger import Ledger, read_ledger
from tests.chaos.processes import Server, Worker, pause, reserved_address, wait_until


@dataclass(frozen=True)
class Timings:
    """How long the parts of a run last, in seconds."""

    outage: float
    fault: float  # how long each other fault lasts
    calm: float  # ordinary load before, between and after faults
    rounds: int  # how often a server is killed
    batch_delay_ms: int | None  # None for each agent's default


SHORT = Timings(outage=4, fault=1.5, calm=0.7, rounds=1, batch_delay_ms=200)
LONG = Timings(outage=60, fault=15, calm=6, rounds=2, batch_delay_ms=None)


@dataclass(frozen=True)
class Result:
    ledger: Ledger
    breaches: list[str]


def run(fault, *, agent, timings, seed):
    """Run one fault and count. If it raises before the count, the exception carries the logs."""
    with (
        tempfile.TemporaryDirectory(prefix="chaos-", ignore_cleanup_errors=True) as folder,
        contextlib.ExitStack() as stack,
    ):
        rig = Rig(
            Path(folder), stack, agent=agent, timings=timings, seed=f"{seed}/{fault.__name__}"
        )
        try:
            fault(rig)
            return rig.settle()
        except Exception as error:
            for log in sorted(rig.folder.glob("*.log")):
                error.add_note(f"--- {log.name}\n{log.read_text(errors='replace')[-2000:]}")
            raise


class Rig:
    """Starts the servers and workers that a fault asks for, and stops them with `stack`."""

    def __init__(self, folder, stack, *, agent, timings, seed):
        self.folder, self.timings = folder, timings
        self.own = stack.enter_context
        self.chance = random.Random(seed)
        self.is_tensortap = agent == "tensortap"
        self.crashes = 0  # how many the collector should report
        self._stack, self._agent, self._seed = stack, agent, seed
        self._collectors, self._workers = [], []
        self.destination = self._started(Destination(self._address()))

    def collector(self, *, redis=None, **settings):
        name = f"collector-{len(self._collectors)}"
        store = ["--redis", redis] if redis else ["--data-dir", self.folder / name]
        arguments = ["collector", *store, "--export", f"grpc://{self.destination.grpc}"]
        env = {f"TENSORTAP_{key.upper()}": str(value) for key, value in settings.items()}
        env["TENSORTAP_BACKLOG_DIR"] = str(self.folder / name / "backlog")
        self._collectors.append(self._server(name, arguments, env))
        return self._collectors[-1]

    def relay(self, upstream):
        arguments = ["--upstream", f"grpc://{upstream.grpc}", "--spool-dir", self.folder / "relay"]
        return self._server("relay", ["relay", *arguments], {})

    def proxy(self, upstream):
        chance = random.Random(f"{self._seed}/proxy")
        return self._started(LossyProxy(self._address(), upstream.grpc, chance))

    def worker(self, receiver, *, padding=0):
        """`padding` is how many incompressible bytes each span and log record carries."""
        name = f"worker-{len(self._workers)}"
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{receiver.grpc}",
            "OTEL_RESOURCE_ATTRIBUTES": f"service.instance.id={name}",
            "TENSORTAP_SPOOL_DIR": str(self.folder / "spool"),
        }
        if delay := self.timings.batch_delay_ms:
            env |= {f"OTEL_{each}_SCHEDULE_DELAY": str(delay) for each in ("BSP", "BLRP")}
        log = self.folder / f"{name}.log"
        worker = Worker(self._agent, name, seed=self._seed, padding=padding, log=log, env=env)
        self._stack.callback(worker.close)
        self._workers.append(worker)
        worker.count()
        return worker

    def calm(self):
        """Wait for a seeded time, so that faults meet different points of the agents' schedules."""
        pause(self.timings.calm * self.chance.uniform(0.5, 1.5))

    def read(self):
        return read_ledger(self._collectors[0], self.destination, self._workers)

    def settle(self):
        self.calm()
        for worker in self._workers:
            if worker.running:
                worker.finish()
        self._wait_for_stragglers()
        # Whatever a worker would send again as it exits must be in the count too.
        for worker in self._workers:
            worker.exit()
        ledger = self._wait_for_stragglers()
        return Result(ledger, self._breaches(ledger))

    def _breaches(self, ledger):
        return ledger.breaches(crashes=self.crashes if self.is_tensortap else 0)

    def _wait_for_stragglers(self):
        """Wait until the counts stand still: briefly if they are right, and for long if not."""
        last, since = None, time.monotonic()

        def still():
            nonlocal last, since
            if (ledger := self.read()) != last:
                last, since = ledger, time.monotonic()
            patience = 30 if self.is_tensortap or ledger.backlog else 8
            if time.monotonic() - since > (patience if self._breaches(ledger) else 0.5):
                return ledger
            return pause(0.5)

        return wait_until(still, "the counts to stand still", timeout=180)

    def _address(self):
        return self.own(reserved_address())

    def _started(self, server):
        self._stack.callback(server.stop)
        server.start()
        return server

    def _server(self, name, arguments, env):
        log = self.folder / f"{name}.log"
        server = Server(arguments, grpc=self._address(), http=self._address(), log=log, env=env)
        self._stack.callback(server.close)
        server.start()
        return server
