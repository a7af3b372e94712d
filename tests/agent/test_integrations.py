"""The hooks into the process can be seen and turned off, and leave the program's signals alone."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading

import pytest

import tensortap as tap
from tensortap import testing
from tensortap._base.guard import guard
from tests.agent.scripts import finish

HOOKED = {
    "logging": lambda: vars(logging.Logger)["callHandlers"],
    "excepthook": lambda: sys.excepthook,
    "threading": lambda: threading.excepthook,
    "asyncio": lambda: asyncio.BaseEventLoop.call_exception_handler,
    "sigterm": lambda: (signal.getsignal(signal.SIGTERM), os.kill),
    "os_exit": lambda: os._exit,
    "exec": lambda: (os.execv, os.execve),
    "gc": lambda: tuple(gc.callbacks),
}


def hooked():
    return {name: read() for name, read in HOOKED.items()}


@pytest.mark.parametrize("disabled", HOOKED)
def test_a_disabled_integration_alone_is_left_out(disabled, sink):
    before, functions = hooked(), dict(vars(signal._signal))
    tap.init(endpoint=sink.endpoint, disabled_integrations=[disabled])
    assert [name for name, found in hooked().items() if found == before[name]] == [disabled]
    assert vars(signal._signal) == functions
    tap.shutdown()
    assert hooked() == before


def test_an_unknown_integration_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("TENSORTAP_DISABLED_INTEGRATIONS", "logging, sigkill")
    with pytest.raises(ValueError, match=r"TENSORTAP_DISABLED_INTEGRATIONS.*'sigkill'"):
        testing.record().__enter__()


def test_with_all_disabled_only_shutdown_delivers(launch, sink):
    code = """
import faulthandler, logging
from tensortap.integrations import NAMES
tap.init(disabled_integrations=NAMES)
say(faulthandler.is_enabled(), signal.set_wakeup_fd(-1))
logging.error("not captured")
tap.logger().warning("own")
say(tap.shutdown(20))
"""
    assert finish(launch(code)) == (0, ["False", "-1", "True"])
    assert [log.body.string_value for log in sink.logs] == ["own"]


def test_a_program_that_blocks_sigterm_gets_to_wait_for_it(launch):
    code = """
tap.init()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM)
tap.logger().error("wakes the agent's threads")
tap.flush(20)
say(signal.sigwait([signal.SIGTERM]) == signal.SIGTERM)
"""
    assert finish(launch(code)) == (0, ["True"])


def test_a_pools_children_only_spool_and_their_parent_delivers(launch, sink):
    code = """
import select
from tensortap.integrations.process import excepthooks
excepthooks.EXIT_TIME = 900  # A child that waited for the receiver would hang the pool.
def task(number):
    tap.logger().warning("task %d", number)
tap.init()
pool = multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1)
pool.map(task, range(4), 1)
pool.close()
pool.join()
say("done")
select.select([sys.stdin], [], [])
"""
    sink.refuse()
    process = launch(code, stdin=-1)
    assert process.stdout.readline() == "done\n"
    sink.accept()
    sink.wait_for(lambda: len({log.body.string_value for log in sink.logs}) == 4)
    print(file=process.stdin, flush=True)
    assert finish(process)[0] == 0


class Interrupted:
    """Has a signal arrive while the agent is turning it into text."""

    def __str__(self):
        signal.raise_signal(signal.SIGUSR1)
        return "never"


def in_guard():
    with guard:
        signal.raise_signal(signal.SIGUSR1)


def time_is_up(number, frame):
    raise TimeoutError


def time_is_up_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


@pytest.mark.parametrize("handler", [time_is_up, time_is_up_once])
@pytest.mark.parametrize(
    "work",
    [
        in_guard,
        lambda: tap.event("op", "any", value=Interrupted()),
        lambda: tap.logger().error("%s", Interrupted()),
        lambda: tap.capture_exception(ValueError(Interrupted())),
    ],
)
def test_what_a_signal_handler_raises_inside_the_agent_reaches_the_program(handler, work):
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with testing.record(), pytest.raises(TimeoutError):
            work()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert not tap.counters()
