"""Delivery beside what a program does to its own process: forks, gevent, closed descriptors."""

import importlib.util
import signal

import pytest

from tests.agent.scripts import finish


def test_forks_that_skip_pythons_hooks_pass_while_requests_are_in_flight(launch, sink):
    code = """
import subprocess
def export():
    while not done.is_set():
        tap.begin("op", "busy").end()
        tap.flush()
tap.init()
done = threading.Event()
threading.Thread(target=export).start()
say({subprocess.run(["true"], user=os.getuid()).returncode for _ in range(100)})
done.set()
say(tap.flush(20), "grpc" in sys.modules)
"""
    assert finish(launch(code)) == (0, ["{0}", "True", "False"])


def test_a_fork_does_not_disturb_a_request_in_flight(launch, sink):
    code = """
tap.init()
tap.begin("op", "once").end()
tap.flush(0)
import select
select.select([sys.stdin], [], [])
if not os.fork():
    os._exit(0)
os.wait()
say("forked")
say(tap.flush(20), len(tap.counters()))
"""
    sink.stall()
    process = launch(code, stdin=-1)
    sink.wait_for(lambda: sink.requests)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline().split() == ["forked"]
    sink.accept()
    assert finish(process) == (0, ["True", "0"])
    assert len(sink.requests) == 1


@pytest.mark.skipif(not importlib.util.find_spec("gevent"), reason="needs gevent")
def test_under_gevent_the_program_runs_while_the_receiver_hangs(launch, sink, tmp_path):
    (tmp_path / "green.py").write_text("""
from gevent import monkey; monkey.patch_all()
import select, sys, tensortap as tap
tap.init()
tap.logger().error("held")
select.select([sys.stdin], [], [])
print("served", flush=True)
print(tap.flush(20), len(tap.counters()))
""")
    sink.stall()
    process = launch("", ["green.py"], stdin=-1)
    sink.wait_for(lambda: sink.requests)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "served\n"
    sink.accept()
    assert finish(process) == (0, ["True", "0"])  # A blocked call would have timed out.


def test_a_daemon_that_closes_every_descriptor_keeps_its_own_files_whole(launch, sink, tmp_path):
    code = """
import resource, select
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
tap.init()
tap.logger().warning("connected")
tap.flush(20)
tap.logger().error("stalled")
select.select([sys.stdin], [], [])
tap.logger().error("in an open journal")
os.closerange(3, 1024)
files = [open(f"data{number}", "wb", buffering=0) for number in range(32)]
tap.logger().error("after")
tap.logger().warning("reconnected")
say("closed")
say(tap.flush(30))
for file in files:
    file.write(b"own")
ctypes.string_at(0)
"""
    sink.stall(lambda request: b"stalled" in request.payload)
    process = launch(code, stdin=-1)
    sink.wait_for(lambda: len(sink.requests) == 2)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline().split() == ["closed"]
    sink.accept()
    assert finish(process) == (-signal.SIGSEGV, ["True"])
    assert [path.read_bytes() for path in tmp_path.glob("data*")] == [b"own"] * 32
    assert len({log.body.string_value for log in sink.logs}) == 5
