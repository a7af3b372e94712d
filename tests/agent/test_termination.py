"""However a process ends, what it recorded arrives, and it ends as it would without the agent."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request
from collections import Counter

import pytest

import tensortap as tap
from tests.support.otlp_sink import attributes

IMPORTS = """\
import asyncio, atexit, ctypes, multiprocessing, os, random, signal, sys, threading, time
import tensortap as tap
def say(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
def wait():
    say("ready")
    for _ in range(600):  # Python puts off a handler whose signal comes just as a sleep begins.
        time.sleep(0.05)
"""
RECORD = """\
tap.begin("op", "ended").end()
tap.begin("op", "forgotten")
tap.logger().warning("said")
"""
TERMINATED = -signal.SIGTERM


@pytest.fixture
def launch(sink, tmp_path):
    """Starts a script in which `tap.init()` sends to the sink."""
    with contextlib.ExitStack() as stack:

        def launch(code, command=("worker.py",), **options):
            (tmp_path / "worker.py").write_text(IMPORTS + code)
            own = {"OTEL_EXPORTER_OTLP_ENDPOINT": sink.endpoint}
            process = subprocess.Popen(
                [sys.executable, *command],
                env={**os.environ, **own, "TENSORTAP_SPOOL_DIR": str(tmp_path / "spool")},
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                text=True,
                **options,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield launch


def terminate(process):
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    return finish(process)


def finish(process):
    process.wait(25)
    return process.returncode, process.stdout.read().split()


def assert_all_arrived(sink):
    unfinished = {span.name: attributes(span).get("tensortap.unfinished") for span in sink.spans}
    assert len(sink.spans) == 3
    assert unfinished == {"ended": None, "forgotten": True, "open": unfinished["open"]}
    assert [log.body.string_value for log in sink.logs] == ["said"]


def script(body, *, before="", after=""):
    inside = textwrap.indent(body, "    ")
    return f"{before}\ntap.init()\n{after}\n{RECORD}with tap.event('op', 'open'):\n{inside}\n"


def test_sigterm_delivers_everything_and_still_kills(launch, sink):
    process = launch(script("try: wait()\nfinally: say('survived')"))
    assert terminate(process) == (TERMINATED, [])
    assert_all_arrived(sink)
    assert attributes(sink.span("open"))["tensortap.unfinished"] is True


HANDLER = """\
def handle(number, frame):
    say("handled", previous is signal.SIG_DFL)
    {}
previous = signal.signal(signal.SIGTERM, handle)
"""
RAISE_AGAIN = "signal.signal(number, previous); signal.raise_signal(number)"


@pytest.mark.parametrize(
    ("when", "ending", "status"),
    [
        ("before", "sys.exit(3)", 3),
        ("after", "os._exit(4)", 4),
        ("before", RAISE_AGAIN, TERMINATED),
        ("after", RAISE_AGAIN, TERMINATED),
    ],
)
def test_the_applications_handler_runs_and_decides_the_status(when, ending, status, launch, sink):
    process = launch(script("wait()", **{when: HANDLER.format(ending)}))
    assert terminate(process) == (status, ["handled", "True"])
    assert_all_arrived(sink)


def test_a_graceful_stop_under_asyncio_is_recorded_to_its_end(launch, sink):
    code = """
async def serve():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    say("ready")
    await stop.wait()
    await asyncio.sleep(0.4)
    tap.logger().warning("drained")
atexit.register(tap.logger().warning, "last")
tap.init()
asyncio.run(serve())
"""
    assert terminate(launch(code)) == (0, [])
    assert [log.body.string_value for log in sink.logs] == ["drained", "last"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs the sender of a datagram")
def test_sigterm_kills_a_process_whose_main_thread_hangs_in_native_code(launch, sink):
    hang = """\
mutex = ctypes.create_string_buffer(64)
lock = ctypes.CDLL(None).pthread_mutex_lock
lock(mutex)
threading.Timer(0.1, say, ["ready"]).start()
lock(mutex)"""
    assert terminate(launch(script(hang))) == (TERMINATED, [])
    assert_all_arrived(sink)


STUCK_LOGGING = """\
import logging
handler = logging.StreamHandler()
logging.getLogger().addHandler(handler)
handler.acquire()  # As a thread does that writes to a full pipe.
tap.init(endpoint=os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"], spool_bytes=0)
tap.logger().warning("dropped at the end, which the agent warns of")
mutex = ctypes.create_string_buffer(64)
lock = ctypes.CDLL(None).pthread_mutex_lock
lock(mutex)
threading.Timer(0.1, {}).start()
lock(mutex)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the sender of a datagram")
def test_a_watchdog_ends_the_process_even_if_the_shutdown_hangs(launch, sink):
    sink.refuse()
    statuses = {"os._exit, [7]": 7, "os.kill, [os.getpid(), signal.SIGTERM]": TERMINATED}
    started = [launch("", ["-c", IMPORTS + STUCK_LOGGING.format(end)]) for end in statuses]
    assert [finish(process)[0] for process in started] == list(statuses.values())


def test_a_handler_decides_after_an_event_loop_has_put_back_the_wakeup_descriptor(launch):
    code = """
tap.init()
earlier = signal.set_wakeup_fd(-1)  # As uvloop does when it starts,
signal.signal(signal.SIGTERM, lambda *ignored: say("handled"))
signal.set_wakeup_fd(earlier)  # and when it stops.
signal.raise_signal(signal.SIGTERM)
time.sleep(0.6)
"""
    assert finish(launch(code)) == (0, ["handled"])


def test_a_child_that_native_code_forked_leaves_its_parents_spool_alone(launch, sink):
    # Nothing can pause the agent for such a fork, and gRPC does not survive one in a request.
    code = f"""
import glob
os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
sys.setswitchinterval(60)  # A child would wait for ever to hand the GIL to a thread that it lacks.
tap.init(endpoint={sink.http_endpoint!r}, heartbeats=False)
time.sleep(0.2)
for end in (os._exit, lambda status: signal.raise_signal(signal.SIGTERM)):
    if not (pid := ctypes.PyDLL(None).fork()):
        end(5)
    say(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
say(len(glob.glob("spool/*/crash.worker")))
"""
    assert finish(launch(code)) == (0, ["5", str(TERMINATED), "1"])


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_grpc_never_shuts_down_in_the_background_where_a_fork_could_meet_it(launch, sink):
    code = """
def native_threads():
    return len(os.listdir("/proc/self/task")) - threading.active_count()
before = native_threads()
tap.init()
tap.logger().warning("said")
tap.shutdown(20)
time.sleep(0.3)
say(native_threads() > before)
"""
    assert finish(launch(code)) == (0, ["True"])
    assert [log.body.string_value for log in sink.logs] == ["said"]


def test_a_handler_may_log_and_flush_while_the_agent_is_busy_on_its_thread(launch, sink):
    code = """
tap.init()
calls = []
def handle(number, frame):
    calls.append(tap.logger().error("alarm"))
    tap.flush(0.001)
    signal.setitimer(signal.ITIMER_REAL, 0.001 * (len(calls) < 100))
signal.signal(signal.SIGALRM, handle)
signal.setitimer(signal.ITIMER_REAL, 0.001)
while len(calls) < 100:
    with tap.event("op", "busy"):
        tap.logger().error("loop")
tap.shutdown(20)
"""
    assert finish(launch(code)) == (0, [])
    alarms = [attributes(log) for log in sink.logs if log.body.string_value == "alarm"]
    assert sum(alarm.get("tensortap.error.count", 1) for alarm in alarms) == 100


def test_sigterm_in_the_middle_of_logging_loses_no_error(launch, sink):
    code = """
tap.init()
say("ready")
while True:
    tap.logger().error("failed")
    os.write(2, b".")
"""
    process = launch(code, stderr=subprocess.PIPE)
    process.stderr.read(200)
    assert terminate(process)[0] == TERMINATED
    returned = 200 + process.stderr.read().count(".")
    counted = sum(attributes(log).get("tensortap.error.count", 1) for log in sink.logs)
    assert counted - returned in (0, 1)


def test_an_exec_delivers_what_came_before_it(launch, sink):
    code = "tap.init()\ntap.logger().warning('said')\nos.execvp('echo', ['echo', 'replaced'])"
    assert finish(launch(code)) == (0, ["replaced"])
    assert [log.body.string_value for log in sink.logs] == ["said"]


def test_shutdown_ends_open_events_once_and_gives_back_what_it_wrapped(sink):
    before = os._exit, signal._signal.signal
    tap.init(endpoint=sink.endpoint)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert pickle.loads(pickle.dumps(os._exit)) is os._exit
    with tap.event("op", "outer"), tap.event("op", "inner", device=True):
        assert tap.shutdown(20)
    assert sink.span("inner").parent_span_id == sink.span("outer").span_id
    assert (os._exit, signal._signal.signal) == before
    assert signal.set_wakeup_fd(-1) == -1


@pytest.fixture
def run(launch):
    return lambda code, *flags, **options: launch(
        code, ["-m", "tensortap_collector", "run", sys.executable, *flags, "worker.py"], **options
    )


CRASH = """\
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def forward():
    ctypes.string_at(0)
"""


def crashes(sink):
    return [log for log in sink.logs if attributes(log).get("tensortap.issue.kind") == "crash"]


def test_run_delivers_a_segfault_with_its_stack_and_the_error_before_it(run, sink):
    process = run(CRASH + "tap.logger().error('last, password=hunter2')\nforward()")
    assert finish(process)[0] == -signal.SIGSEGV
    (crash,) = crashes(sink)
    assert crash.body.string_value.startswith("Worker crashed: Segmentation fault")
    assert "in forward" in attributes(crash)["exception.stacktrace"]
    assert "last, password=[REDACTED]" in [log.body.string_value for log in sink.logs]


def test_the_applications_own_faulthandler_keeps_its_output(run, sink):
    process = run(CRASH + "forward()", "-X", "faulthandler", stderr=subprocess.PIPE)
    assert finish(process)[0] == -signal.SIGSEGV
    assert "in forward" in process.stderr.read()
    assert [crash.body.string_value for crash in crashes(sink)] == ["Worker was killed by SIGSEGV"]


def test_a_forked_childs_fault_is_its_own_and_an_idle_one_may_be_killed(run, sink):
    code = """
for end in (lambda: os.kill(os.getpid(), signal.SIGKILL), forward):
    if not (pid := os.fork()):
        end()
    os.waitpid(pid, 0)
say(pid)
"""
    status, (pid,) = finish(run(CRASH + code))
    assert status == 0
    assert len({crash.SerializeToString() for crash in crashes(sink)}) == 1
    assert [resource["process.pid"] for resource in sink.resources][:1] == [int(pid)]


def test_what_sigterm_could_not_send_is_spooled_without_its_secrets(launch, sink, tmp_path):
    sink.refuse()
    after = "tap.begin('op', 'ended', password='hunter2'); tap.begin('op', 'ended').end()"
    assert terminate(launch(script("wait()", after=after))) == (TERMINATED, [])
    files = [path.read_bytes() for path in (tmp_path / "spool").rglob("*") if path.is_file()]
    assert b"forgotten" in b"".join(files)
    assert b"hunter2" not in b"".join(files)
    sink.accept()
    tap.init(endpoint=sink.endpoint, spool_dir=tmp_path / "spool")
    sink.wait_for(lambda: len(sink.spans) == 5 and sink.logs)
    tap.shutdown()
    assert [log.body.string_value for log in sink.logs] == ["said"]


def assert_each_once(sink, expected):
    assert sorted(span.name for span in sink.spans if span.name != "busy") == sorted(expected)
    assert len({span.span_id for span in sink.spans}) == len(sink.spans)
    assert len({span.trace_id for span in sink.spans}) == len(sink.spans)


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
    # A request that a fork interrupts is sent again, and a collector drops the same bytes.
    spans = {span.SerializeToString(): span for span in sink.spans}
    sink.spans = list(spans.values())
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
