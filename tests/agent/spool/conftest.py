import subprocess
import sys
import time

import pytest

from tensortap._delivery.settings import read_settings
from tensortap._delivery.spool.own import deliver_orphans

_PRELUDE = """
import os, signal, sys, time, tensortap as tap
from tensortap._delivery.spool import adoption
adoption._INTERVAL = 0.1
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
        unset = ["max_buffered_events", "batch_size", "flush_interval", "sample_ratio"]
        unset += ["slow_request", "log_events"]
        settings = read_settings(endpoint=sink.endpoint, in_memory=False, **dict.fromkeys(unset))
        return deliver_orphans(settings, time.monotonic() + seconds)

    return deliver
