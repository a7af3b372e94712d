"""Starts collectors and relays, each in a process of its own.

Imports are nine tenths of their start, and the tests start over a hundred. So under pytest they are
forked from a process that has done those imports and nothing else.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading

_PRELOADED = ["__main__", "cli.app", "server", "relay.server"]
_FORKS = multiprocessing.get_context("forkserver")
# Starting one process polls all the others, and an exit status can be read only once.
_polling = threading.Lock()
_forking = False


def allow_forks():
    """Benchmarks do not call this, since shared pages would spoil their figures for memory."""
    global _forking
    _FORKS.set_forkserver_preload([f"tensortap_collector.{name}" for name in _PRELOADED])
    _forking = True


def launch(arguments, *, log, env, fresh=False):
    """Start `tensortap ARGUMENTS` with its output added to the file `log`, and return its process.

    With `fresh` it is a new interpreter, for tests of how the program starts and exits.
    """
    arguments = [str(argument) for argument in arguments]
    with log.open("ab") as output:
        if _forking and not fresh:
            return Fork(arguments, log, env)
        command = [sys.executable, "-m", "tensortap_collector", *arguments]
        return subprocess.Popen(command, stdout=output, stderr=output, env=env)


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, log, env):
        self._arguments = arguments
        self._process = _FORKS.Process(target=_run, args=(arguments, log, env))
        with _polling:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _polling:
            return self._process.exitcode

    def wait(self, timeout=None):
        if not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # Its status is on the way.
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, log, env):
    from tensortap_collector.__main__ import main

    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["tensortap", *arguments]
    main()
