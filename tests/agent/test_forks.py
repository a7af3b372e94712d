"""A fork hangs neither process, and each delivers what is its own.

All forks here are in scripts: the test's own gRPC receivers may not survive one.
"""

import socket
import subprocess
import sys
import urllib.request
from collections import Counter

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tensortap_proto import attributes as names
from tests.agent.scripts import TERMINATED, finish


def delivered(sink):
    """A request that a fork interrupts is sent again, and a collector drops the same bytes."""
    payloads = {request.payload for request in sink.requests if request.signal == "traces"}
    batches = map(ExportTraceServiceRequest.FromString, payloads)
    scopes = (
        scope for batch in batches for group in batch.resource_spans for scope in group.scope_spans
    )
    return [span for scope in scopes for span in scope.spans]


def assert_each_once(sink, expected):
    spans = delivered(sink)
    assert sorted(span.name for span in spans if span.name != "busy") == sorted(expected)
    assert len({span.span_id for span in spans}) == len(spans)
    assert len({span.trace_id for span in spans}) == len(spans)


def test_forked_children_deliver_at_exit_under_their_own_ids(sink, monkeypatch):
    script = """
import multiprocessing, sys, tensortap as tap
tap.init(endpoint=sys.argv[1], instance_id="main")
tap.begin("op", "sent").end()
tap.flush(20)
tap.begin("op", "buffered").end()
for _ in range(3):
    tap.logger().error("in flight")
    work = lambda: tap.begin("op", "child").end()
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
"""
    monkeypatch.setenv("RANK", "3")
    subprocess.run([sys.executable, "-c", script, sink.endpoint], check=True, timeout=60)
    spans = delivered(sink)
    assert sorted(span.name for span in spans) == ["buffered", *["child"] * 3, "sent"]
    assert len({span.span_id for span in spans}) == 5
    assert len({resource[names.SERVICE_INSTANCE_ID] for resource in sink.resources}) == 4
    assert {resource[names.RANK] for resource in sink.resources} == {3}


def test_a_child_repeats_no_id_of_its_parent(launch):
    code = """
def say_new_ids():
    with tap.event("op", "step"):
        say(*tap.traceparent().split("-")[1:3])
tap.init()
say_new_ids()
child = os.fork()
say_new_ids()
if child:
    os.waitpid(child, 0)
"""
    status, ids = finish(launch(code))
    assert (status, len(set(ids))) == (0, 6)


def test_children_that_seed_random_repeat_nothing_while_exports_are_in_flight(launch, sink):
    code = """
def child(name, ready):
    if name == "spawn":
        tap.init()
    random.seed(0)
    tap.begin("op", name).end()
    ready.set()
    if name == "terminated":
        time.sleep(30)
def export():
    while not done.wait(0.002):
        tap.begin("op", "busy").end()
        tap.flush()
if __name__ == "__main__":
    tap.init()
    random.seed(0)
    tap.begin("op", "inherited")
    done = threading.Event()
    threading.Thread(target=export).start()
    for name in ["fork"] * 4 + ["spawn", "terminated"]:
        context = multiprocessing.get_context("spawn" if name == "spawn" else "fork")
        process = context.Process(target=child, args=(name, ready := context.Event()))
        process.start()
        ready.wait()
        if name == "terminated":
            process.terminate()
        process.join()
        say(process.exitcode)
    for _ in range(3):  # These are signalled before they are ready.
        process = context.Process(target=time.sleep, args=(30,))
        process.start()
        process.terminate()
        process.join()
        say(process.exitcode)
    done.set()
"""
    assert finish(launch(code)) == (0, ["0"] * 5 + ["-15"] * 4)
    assert_each_once(sink, ["fork"] * 4 + ["spawn", "terminated", "inherited"])


def test_gunicorn_with_preload_delivers_each_request_once(launch, sink, tmp_path):
    pytest.importorskip("gunicorn")
    hook = "import os\ndef post_worker_init(worker): os.write(1, b'ready\\n')"
    (tmp_path / "gunicorn.conf.py").write_text(hook)
    code = """
tap.init()
tap.begin("op", "preload").end()
def app(environ, start_response):
    random.seed(0)
    with tap.event("session", "request"):
        start_response("200 OK", [])
    return [b"%d" % os.getpid()]
"""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--preload -w 2 --max-requests 4 -b fd://{listener.fileno()} --log-level error"
        command = ["-m", "gunicorn", *options.split(), "--no-control-socket", "worker:app"]
        process = launch(code, command, pass_fds=[listener.fileno()])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        served = Counter()
        for _ in range(10):
            with opener.open(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=20) as reply:
                served[int(reply.read())] += 1
        # A worker of gunicorn's misses a SIGTERM that comes before it has set its handlers.
        for _ in range(2 + list(served.values()).count(4)):
            assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert finish(process)[0] == 0
    assert_each_once(sink, ["preload"] + ["request"] * 10)
    assert len({resource["service.instance.id"] for resource in sink.resources}) >= 4
    assert not sink.logs


def test_a_child_delivers_though_a_thread_was_judging_tensors_first_used_after_init(launch, sink):
    code = """
tap.init()
os.register_at_fork(after_in_child=lambda: time.sleep(0.1))  # Other libraries' hooks take time.
from tensortap._core import agent as _agent
from tensortap.tensors.observe import _observations
_agent.add_source(_observations)
judging, forked = threading.Event(), threading.Event()
def judge():
    with _observations.lock:
        judging.set()
        forked.wait()
threading.Thread(target=judge).start()
judging.wait()
if not os.fork():
    tap.logger().warning("child")
    say(tap.flush(15))
    os._exit(0)
forked.set()
os.wait()
"""
    assert finish(launch(code)) == (0, ["True"])
    assert [log.body.string_value for log in sink.logs] == ["child"]


def test_a_child_that_native_code_forked_leaves_its_parents_spool_alone(launch, sink):
    code = """
import glob
sys.setswitchinterval(60)  # A child would wait for ever to hand the GIL to a thread that it lacks.
tap.init(heartbeats=False)
time.sleep(0.2)
for end in (os._exit, lambda status: signal.raise_signal(signal.SIGTERM)):
    if not (pid := ctypes.PyDLL(None).fork()):
        end(5)
    say(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
say(len(glob.glob("spool/*/crash.worker")))
"""
    assert finish(launch(code)) == (0, ["5", str(TERMINATED), "1"])
