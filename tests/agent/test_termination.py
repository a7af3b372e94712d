"""However a process ends, what it recorded arrives, and it ends as it would without the agent."""

import os
import pickle
import signal
import subprocess
import sys
import textwrap

import pytest
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

import tensortap as tap
from tensortap._delivery.spool.crash import read_report
from tensortap_proto.fleet_pb2 import Heartbeat, HeartbeatReply
from tests.agent.scripts import IMPORTS, TERMINATED, finish
from tests.support.otlp_sink import attributes

# For a receiver that answers, which a busy machine may keep it from doing in the usual time.
PATIENT = """\
from tensortap.integrations.process import exit, sigterm
sigterm.SIGTERM_TIME = exit.EXIT_TIME = 15
"""
RECORD = """\
tap.begin("op", "ended").end()
tap.begin("op", "forgotten")
tap.logger().warning("said")
"""


def terminate(process):
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    return finish(process)


def assert_all_arrived(sink):
    unfinished = {span.name: attributes(span).get("tensortap.unfinished") for span in sink.spans}
    assert len(sink.spans) == 3
    assert unfinished == {"ended": None, "forgotten": True, "open": unfinished["open"]}
    assert [log.body.string_value for log in sink.logs] == ["said"]


def script(body, *, before="", after="", patient=True):
    inside = textwrap.indent(body, "    ")
    before += PATIENT if patient else ""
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
        ("after", "signal.signal(number, signal.SIG_DFL); os.kill(os.getpid(), 15)", TERMINATED),
    ],
)
def test_the_applications_handler_runs_and_decides_the_status(when, ending, status, launch, sink):
    process = launch(script("wait()", **{when: HANDLER.format(ending)}))
    assert terminate(process) == (status, ["handled", str(when == "before")])
    assert_all_arrived(sink)


AFTER_A_LOOP = """\
async def serve():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
asyncio.run(serve())
while signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
    time.sleep(0.05)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the listener")
@pytest.mark.parametrize("reset", ["signal.signal(signal.SIGTERM, signal.SIG_DFL)", AFTER_A_LOOP])
def test_a_program_that_puts_back_the_default_action_loses_nothing(reset, launch, sink):
    assert terminate(launch(script("wait()", after=reset))) == (TERMINATED, [])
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
    process = launch(PATIENT + code, stderr=subprocess.PIPE)
    process.stderr.read(200)
    assert terminate(process)[0] == TERMINATED
    returned = 200 + process.stderr.read().count(".")
    counted = sum(attributes(log).get("tensortap.error.count", 1) for log in sink.logs)
    assert counted - returned in (0, 1)


def test_an_exec_delivers_what_came_before_it(launch, sink):
    code = "tap.init()\ntap.logger().warning('said')\nos.execvp('echo', ['echo', 'replaced'])"
    assert finish(launch(PATIENT + code)) == (0, ["replaced"])
    assert [log.body.string_value for log in sink.logs] == ["said"]


def test_shutdown_ends_open_events_once_and_gives_back_what_it_wrapped(sink):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A shutdown on another thread leaves ours.
    before = os._exit, os.kill, signal.getsignal(signal.SIGTERM)
    tap.init(endpoint=sink.endpoint)
    assert pickle.loads(pickle.dumps(os._exit)) is os._exit
    with tap.event("op", "outer"), tap.event("op", "inner", device=True):
        assert tap.shutdown(20)
    assert sink.span("inner").parent_span_id == sink.span("outer").span_id
    assert (os._exit, os.kill, signal.getsignal(signal.SIGTERM)) == before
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


def test_a_process_that_ends_while_its_agent_stops_has_not_crashed(launch, sink, tmp_path):
    code = """
from tensortap._core.agent import Agent
tap.init()
tap.logger().warning("said")
tap.flush()
Agent.flush = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
tap.shutdown()
"""
    assert finish(launch(code))[0] == -signal.SIGKILL
    (left,) = (tmp_path / "spool").rglob("crash.worker")
    assert read_report(left.parent).record is None


def test_sigterm_amid_a_shutdown_lets_that_finish(launch, sink):
    sink.fleet_reply = HeartbeatReply()
    code = """
from tensortap._core.agent import Agent
tap.init()
tap.logger().warning("said")
flush = Agent.flush
def signalled(*arguments, **keywords):
    os.kill(os.getpid(), signal.SIGTERM)
    return flush(*arguments, **keywords)
Agent.flush = signalled
tap.shutdown()
say("went on")
"""
    assert finish(launch(code)) == (TERMINATED, [])
    assert {log.body.string_value for log in sink.logs} == {"said"}
    assert sink.heartbeats[-1].goodbye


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


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_under_run_an_idle_child_is_no_worker_and_a_failing_one_is_heard(method, run, sink):
    code = f"""
def work(fails):
    if fails:
        raise KeyError("in the child")
    os.kill(os.getpid(), signal.SIGKILL)
if __name__ == "__main__":
    for fails in (False, True):
        child = multiprocessing.get_context("{method}").Process(target=work, args=[fails])
        child.start()
        child.join()
    say(os.getpid(), child.pid)
"""
    status, pids = finish(run(code))
    assert status == 0
    # The parent resends what the child's exit left unacknowledged, and a collector drops repeats.
    (log,) = {log.SerializeToString(): log for log in sink.logs}.values()
    assert attributes(log)["exception.type"] == "KeyError"
    beats = (Heartbeat.FromString(request.payload) for request in sink.heartbeat_requests)
    senders = {attributes(Resource.FromString(beat.resource))["process.pid"] for beat in beats}
    assert senders - {int(pids[1])} == {int(pids[0])}


def test_what_sigterm_could_not_send_is_spooled_without_its_secrets(launch, sink, tmp_path):
    sink.refuse()
    after = "tap.begin('op', 'ended', password='hunter2'); tap.begin('op', 'ended').end()"
    assert terminate(launch(script("wait()", after=after, patient=False))) == (TERMINATED, [])
    files = [path.read_bytes() for path in (tmp_path / "spool").rglob("*") if path.is_file()]
    assert b"forgotten" in b"".join(files)
    assert b"hunter2" not in b"".join(files)
    sink.accept()
    tap.init(endpoint=sink.endpoint, spool_dir=tmp_path / "spool")
    sink.wait_for(lambda: len(sink.spans) == 5 and sink.logs)
    tap.shutdown()
    assert [log.body.string_value for log in sink.logs] == ["said"]
