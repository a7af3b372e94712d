"""Fixtures for every test. Imports only pytest and the agent's own dependencies."""

import gc
import os
import shutil
import tempfile
import threading
from pathlib import Path

import pytest

import tensortap as tap
from tensortap._base import gpus, guard
from tensortap._core import checks, configuration
from tensortap._core.outputs import outputs
from tensortap.logs import config as categories
from tests.support.launch import allow_forks
from tests.support.otlp_sink import Sink


def pytest_configure(config):
    # Here and not in a fixture, so that session-wide fixtures start clean too.
    for name in list(os.environ):
        if name.startswith(("OTEL_", "TENSORTAP_")):
            del os.environ[name]
    spool = os.environ["TENSORTAP_SPOOL_DIR"] = tempfile.mkdtemp(prefix="tensortap-tests-")
    os.environ["TENSORTAP_STUCK_STEP_FLOOR"] = "60000"  # A loaded machine stalls sound steps.
    config.add_cleanup(lambda: shutil.rmtree(spool, ignore_errors=True))
    allow_forks()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.support.scheduler import Scheduler

    return Scheduler(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and Transformers makes millions of objects that no collection need walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def spool_dir():
    """Each test has its own spool, so that none delivers what another left."""
    shared = os.environ["TENSORTAP_SPOOL_DIR"]
    own = os.environ["TENSORTAP_SPOOL_DIR"] = tempfile.mkdtemp(dir=shared)
    yield Path(own)
    os.environ["TENSORTAP_SPOOL_DIR"] = shared


@pytest.fixture(autouse=True)
def _strict_agent(spool_dir):
    """Fail a test in which the guard swallowed an error, or which leaves a thread of ours."""
    guard.reset()
    categories.reset()
    checks.forget()
    configuration.forget()
    outputs.reset()
    gpus.probed.clear()
    yield
    os.environ.pop("TENSORTAP_PARENT_REPLICA", None)  # An engine's plugin sets it for children.
    os.environ.pop("TENSORTAP_RANK_HOLDER", None)  # So does a rank.
    left_running = _our_threads()
    tap.shutdown(timeout=0)
    swallowed = "\n".join(guard.guard.swallowed)
    assert not swallowed, f"the guard swallowed:\n{swallowed}"
    assert not left_running, f"threads left running: {left_running}"


def _our_threads():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("tensortap")]
    for thread in threads:
        thread.join(1)
    return [thread.name for thread in threads if thread.is_alive()]


@pytest.fixture
def sink():
    """An OTLP receiver."""
    with Sink() as receiver:
        yield receiver


@pytest.fixture
def agent(sink):
    """A running agent. The value is the sink that it sends to."""
    tap.init(service="test", endpoint=sink.endpoint)
    yield sink
    sink.accept()
    tap.shutdown()


@pytest.fixture
def _no_collections():
    """Garbage collection stays enabled, as in a worker, but never comes to free a cycle."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    yield
    gc.set_threshold(*thresholds)
