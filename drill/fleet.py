"""Starts, replaces and stops the drill's replicas."""

import contextlib
import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from drill import checkpoints
from drill.kinds import Service
from drill.schedule import RANKS
from tests.engines import server, vllm_server
from tests.engines.models import GPT, download

# The only setting that is not the default. A CPU takes so long for a canary that at the default
# share, 0.0025, its rounds would be five minutes apart.
CHANGED_SETTINGS = {"TENSORTAP_CANARY_SHARE": "0.03"}
_VLLM = {"TENSORTAP_VLLM": "layers", "VLLM_COMPUTE_NANS_IN_LOGITS": "1"}
_CHAT_TEMPLATE = "--chat-template={% for one in messages %}{{ one.content }}\n{% endfor %}"
_START_SECONDS = 420


class WriterServer(server.Server):  # type: ignore[misc]
    NAME = "writer"
    ENVIRONMENT = {}  # type: ignore[var-annotated]  # noqa: RUF012

    def command(self, model: tuple[Path, str]) -> list[object]:
        return [sys.executable, "-P", Path(__file__).with_name("writer.py"), *model, str(self.port)]

    def roles(self) -> list[str]:
        return []

    def naming(self, request_id: str) -> tuple[dict[str, str], dict[str, str]]:
        return {"X-Request-Id": request_id}, {}

    def plant(self, *fault: object) -> None:
        self.client.post("/plant", json=list(map(str, fault))).raise_for_status()


@dataclass(eq=False)
class Replica:
    name: str
    service: Service
    server: Any
    takes_traffic: bool = False

    @property
    def is_vllm(self) -> bool:
        return self.service is not Service.WRITER


class Fleet:
    """A context manager, which kills what still runs at its end."""

    def __init__(self, directory: Path, endpoint: str) -> None:
        self.replicas: dict[Service, list[Replica]] = {service: [] for service in Service}
        self.version = "1"  # of the writers
        self._directory, self._endpoint = directory, endpoint
        self._started: list[Replica] = []
        self._numbers = itertools.count(1)
        self._scratch = Path(tempfile.mkdtemp(prefix="drill-"))
        download(GPT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self._scratch)
            for replica in self._started:
                stack.callback(replica.server.close)

    def __iter__(self) -> Iterator[Replica]:
        return iter([one for service in Service for one in self.replicas[service]])

    def start(self, counts: dict[Service, int]) -> None:
        for service, count in counts.items():
            self.replicas[service] = [self._launch(service) for _ in range(count)]
        for replica in self:
            replica.server.ready(_START_SECONDS)
        for replica in self:
            replica.takes_traffic = True

    def replace(self, place: int, *change: object, version: str | None = None) -> Replica:
        """Stop a writer, if it still runs, and start another in its place."""
        writers = self.replicas[Service.WRITER]
        self.stop(writers[place])
        writers[place] = new = self._launch(Service.WRITER, *change, version=version)
        new.server.ready(_START_SECONDS)
        new.takes_traffic = True
        return new

    def scale_down(self) -> None:
        self.stop(self.replicas[Service.WRITER].pop())

    def roll_out(self) -> None:
        self.version = "2"
        for place in range(len(self.replicas[Service.WRITER])):
            self.replace(place)

    def stop(self, *replicas: Replica) -> None:
        for replica in replicas:
            replica.takes_traffic = False
            replica.server.process.terminate()
        for replica in replicas:
            replica.server.ended()

    def _launch(self, service: Service, *change: object, version: str | None = None) -> Replica:
        name = f"{service}-{next(self._numbers)}"
        directory = self._directory / name
        env = CHANGED_SETTINGS | {
            "OTEL_SERVICE_NAME": service.value,
            "OTEL_EXPORTER_OTLP_ENDPOINT": self._endpoint,
            "HF_HUB_OFFLINE": "1",
        }
        if service is Service.WRITER:
            # As on one host, where the others report the crash of one.
            env["TENSORTAP_SPOOL_DIR"] = str(self._scratch / "spool")
            model = checkpoints.prepare(self._scratch / name)
            if self.version != "1":
                checkpoints.change(model, "fine_tune")
            if change:
                checkpoints.change(model, *change)
            started = WriterServer(directory, (model, version or self.version), env=env)
        else:
            started = vllm_server.Server(
                directory, GPT, _CHAT_TEMPLATE, env=env | _VLLM, ranks=RANKS[service], fork=True
            )
        self._started.append(Replica(name, service, started))
        return self._started[-1]
