"""`tensortap demo`, as a user runs it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_collector.cli.demo import command
from tensortap_collector.cli.output import Terminal
from tests.console.demo_tour import follow_the_nan
from tests.support.collector import wait_for

COMMAND = [sys.executable, "-m", "tensortap_collector", "demo"]
LAYER = "transformer.h.3.mlp.c_fc"
FLIPPED = "transformer.h.1.mlp.c_fc.weight"


class Demo:
    def __init__(self, arguments, folder):
        self.folder, self._mark = folder, uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # The demo must not depend on the user's own telemetry settings.
            env=os.environ
            | {"TMPDIR": folder, "DEMO_TEST": self._mark, "OTEL_SDK_DISABLED": "true"},
            start_new_session=True,
        )
        self._seen = set()

    def read_until(self, wanted):
        output = ""
        while wanted not in output:
            line = self.process.stdout.readline()
            assert line, output + self.process.stderr.read()
            output += line
        return output

    def descendants(self):
        self._seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        return self._seen

    def survivors(self):
        """Its processes that still run: those seen earlier, and any with its environment."""
        alive = []
        for process in psutil.process_iter(["environ", "status"]):
            ours = (process.info["environ"] or {}).get("DEMO_TEST") == self._mark
            if (ours or process in self._seen) and process.info["status"] != psutil.STATUS_ZOMBIE:
                alive.append(process)
        return alive

    def finish(self):
        """Wait for the end, check that nothing is left, and return the status and the output."""
        output, errors = self.process.communicate(timeout=240)
        assert self.survivors() == []
        assert not [name for name in os.listdir(self.folder) if name.startswith("tensortap-demo")]
        return self.process.returncode, output, errors


@contextlib.contextmanager
def running_demo(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        demo = Demo(arguments, folder)
        with demo.process:
            try:
                yield demo
            finally:
                demo.process.terminate()


def assert_names_every_fault(output):
    """Returns the request that met the NaN. Its number depends on how soon the first two came."""
    ids = dict(re.findall(r"(worker-\d) +(req-\d+)", output))  # the last that were shown
    for issue in (
        r"Steps of .* are slow\n +worker +worker-1\n.*\n +mostly in .*wait_as_if_throttled",
        r"Canary .* peers, first in transformer.h.4\n +worker +worker-3",
        rf"Weight {FLIPPED} .* replicas\n +worker +worker-1",
        rf"NaN in {LAYER}\n +worker +worker-2\n +request +{ids['worker-2']}",
        rf"IndexError.*\n +worker +worker-3\n +request +{ids['worker-3']}",
    ):
        assert re.search(f"✗ {issue}\n", output), output
    assert "It found 5 of the 5 faults." in output
    # The NaN's checksum may have been read by now.
    for other in re.findall("It also reports, (.*)", output):
        assert other.startswith(f"of worker-2: Weight {LAYER}.weight "), output
    assert re.search(rf"{ids['worker-2']} +!!!", output)
    answers = re.findall(r"worker-1 +req-\d+ +(.*)", output)
    assert answers == answers[:1] * 3  # Nothing else would have shown the bit.
    return ids["worker-2"]


@pytest.mark.slow
def test_with_distilgpt2_it_names_every_fault_and_ends():
    with running_demo() as demo:
        status, output, errors = demo.finish()
    assert (status, errors) == (0, "")
    assert_names_every_fault(output)


def test_with_a_random_model_it_names_every_fault_and_keeps_serving_until_ctrl_c():
    with running_demo("--model", "random", "--keep") as demo:
        output = demo.read_until("tensortap status")
        request = assert_names_every_fault(output)
        url = re.search(r"TENSORTAP_URL=(\S+)", output)[1]
        suggestions = re.findall(r"^ +tensortap (.*)", output, re.MULTILINE)
        for suggestion in suggestions:
            result = CliRunner().invoke(app, suggestion, env={"TENSORTAP_URL": url})
            assert result.exit_code == 0, result.output
            assert len(result.stdout.splitlines()) > 2
        assert len(demo.descendants()) >= 5  # the collector, its Redis and three workers
        follow_the_nan(url, layer=LAYER, request=request, worker="worker-2")
        os.killpg(demo.process.pid, signal.SIGINT)
        status, _, errors = demo.finish()
    assert (status, errors) == (0, "")


def test_a_fault_counts_as_missed_while_its_issue_names_another_worker(monkeypatch, capsys):
    issue = {
        "id": "1",
        "kind": "slow",
        "title": "Steps of gpt2 are slow",
        "breakdowns": {"worker": {"values": [{"value": "worker-2"}]}},
    }
    api = SimpleNamespace(get=lambda *path: issue if path[1:] else {"issues": [issue]})
    monkeypatch.setattr(command, "_PATIENCE_SECONDS", 0)
    assert command._find(Terminal(), command._Traffic([]), api, command._QUIET_FAULTS) == {}
    command._show_the_rest(Terminal(), api, [])
    output = " ".join(capsys.readouterr().out.split())
    assert "Not found: no slow issue named worker-1" in output
    assert "Not found: no canary issue named worker-3" in output
    assert "of worker-2: Steps of gpt2 are slow The demo did not slow worker-2." in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupt_while_it_starts_leaves_nothing(number):
    with running_demo("--model", "random") as demo:
        wait_for(lambda: len(psutil.Process(demo.process.pid).children()) == 4)
        demo.descendants()
        os.killpg(demo.process.pid, number)
        status, _, errors = demo.finish()
    assert (status, errors.strip()) == (130, "")


def test_when_it_is_killed_its_collector_and_redis_stop():
    with running_demo("--model", "random") as demo:
        wait_for(lambda: any("redis" in process.name() for process in demo.descendants()))
        demo.process.kill()
        wait_for(lambda: not demo.survivors(), timeout=120)


def test_a_killed_worker_is_reported_as_killed():
    with running_demo("--model", "random") as demo:
        parent = psutil.Process(demo.process.pid)
        wait_for(lambda: len(parent.children()) == 4)

        def first_worker():  # Its environment is its own only once it has called exec.
            return [
                child
                for child in parent.children()
                if child.environ().get("OTEL_RESOURCE_ATTRIBUTES", "").endswith("=worker-1")
            ]

        wait_for(first_worker)[0].kill()
        status, _, errors = demo.finish()
    assert status == 1
    assert "worker-1 stopped: the process was killed by signal 9" in errors


@pytest.mark.slow
def test_a_model_that_cannot_be_loaded_gets_one_line(tmp_path):
    with running_demo("--model", str(tmp_path)) as demo:
        status, _, errors = demo.finish()
    (line,) = errors.splitlines()
    assert status == 1
    assert line.startswith(f"tensortap: cannot load {tmp_path}: ")
    assert "--model random" in line
