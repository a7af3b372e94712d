"""Runs what a deployment describes as local processes, since the tests have no container engine."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.collector import Collector, clean_environment

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

_LISTENERS = {
    f"{host}:{port}": "127.0.0.1:0" for host in ("0.0.0.0", "127.0.0.1") for port in (4317, 4318)
}
_ADDRESS = re.compile(r"(?<=://)[\w.:-]+|[\w.-]+:\d+\b")
_NEVER_DIALLED = re.compile(r"^\s*(#|(public|jaeger)_url).*", re.MULTILINE)


def tool(name, *arguments, check=True, **options):
    """Run a program to its end. Skip the test if it is not installed."""
    program = shutil.which(name, path=PATH) or pytest.skip(f"{name} is not installed")
    result = subprocess.run(
        [program, *arguments], capture_output=True, text=True, timeout=120, **options
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


class Stage(contextlib.ExitStack):
    """One container's or host's view: its folders are in a temporary one, its peers on loopback.

    `peers` maps each address that it may dial to a test's server. Any other fails the test.
    """

    def __init__(self, peers):
        super().__init__()
        self._moves = _LISTENERS | peers
        # Not pytest's tmp_path, which can be too long for a socket's name.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stage-")))

    def mount(self, path, files=None, *, source=None):
        """Make `path` a folder with the texts of `files`, or another stage's folder `source`."""
        folder = source or self.folder / path.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        self._moves[path] = str(folder)
        for name, text in (files or {}).items():
            (folder / name).write_text(self.move(text))
        return folder

    def move(self, text):
        known = "|".join(map(re.escape, sorted(self._moves, key=len, reverse=True)))
        moved = re.sub(rf"(?:{known})(?![\w-])", lambda match: self._moves[match[0]], text)
        for address in _ADDRESS.findall(_NEVER_DIALLED.sub("", moved)):
            assert address in self._moves.values(), f"{address} is not one of the test's servers"
        return moved

    def start(self, command, env=None):
        """Start a process, which is stopped with the stage. Return it and its log's path."""
        variables = {name: self.move(value) for name, value in (env or {}).items()}
        # The tests' own spool variable would beat the deployment's file.
        base = clean_environment(
            PATH=PATH,
            TENSORTAP_SPOOL_DIR="",
            TMPDIR=str(self.folder),
            XDG_STATE_HOME=str(self.folder),
        )
        log_path = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [self.move(word) for word in command],
                env=base | variables,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.callback(_stop, process, log_path)
        return process, log_path

    def serve(self, command, env=None, **client):
        """Start a collector or a relay. Its usual loopback addresses then lead to it."""
        server = Collector(*self.start(command, env), **client)
        self.callback(server.client.close)
        self._moves |= {"127.0.0.1:4317": server.grpc, "127.0.0.1:4318": server.http}
        return server

    def probe(self, command):
        """Whether an exec probe passes."""
        return tool(*map(self.move, command), check=False).returncode == 0


def _stop(process, log_path):
    process.terminate()
    try:
        process.wait(60)
    finally:
        process.kill()
        print(log_path.read_text())  # pytest shows it when the test fails
