import subprocess
import sys
import time

import pytest

from tensortap._delivery.settings import read_settings
from tensortap._delivery.spool.recovery import SpoolRecovery

_PRELUDE = """
import os, signal, sys, time, tensortap as tap
from tensortap._delivery.spool import recovery
recovery._INTERVAL = 0.1
tap.init(endpoint=sys.argv[1], instance_id="worker")
log = tap.logger()
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def worker():
    """Starts a script in a process that has an agent, `log` and `die`."""
    started = []

    def start(sink, script):
        command = [sys.executable, "-c", _PRELUDE + script, sink.endpoint]
        started.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def adopt():
    """Delivers what dead processes left to a sink, and returns whether all of it went."""

    def deliver(sink, seconds=20):
        recovery = SpoolRecovery.of(read_settings(endpoint=sink.endpoint))
        return recovery.sweep_until(time.monotonic() + seconds)

    return deliver
