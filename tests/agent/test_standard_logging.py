import contextlib
import io
import json
import logging
import logging.handlers
import queue
import random
import subprocess
import sys
import weakref

import pytest

import tensortap as tap
from tensortap import testing
from tensortap._base import guard
from tensortap.integrations.process import logging as bridge
from tensortap.integrations.process.logging import integration
from tensortap_proto import attributes as names
from tests.support.memory import is_freed
from tests.support.otlp_sink import attributes

APPLICATION = """
import logging, logging.config, sys
import tensortap as tap

if len(sys.argv) > 1:
    tap.init(endpoint=sys.argv[1])
logging.getLogger("early").warning("by the last resort")
logging.basicConfig(format="basic %(message)s")
logging.getLogger("app").warning("by basicConfig")
logging.config.dictConfig({
    "version": 1,
    "handlers": {"own": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}},
    "loggers": {"engine": {"handlers": ["own"], "propagate": False, "level": "INFO"}},
})
logging.getLogger("engine.core").info("below the threshold")
logging.getLogger("engine.core").error("by dictConfig")
logging.basicConfig(format="forced %(message)s", force=True)
logging.critical("by force")
"""


@pytest.fixture(autouse=True)
def _no_choice_made(monkeypatch):
    monkeypatch.setattr(integration, "chosen", None)
    monkeypatch.setattr(integration, "extras", frozenset())


@pytest.fixture
def log(request):
    """A standard logger of this test's own."""
    found = logging.getLogger(request.node.name)
    found.setLevel(logging.DEBUG)
    found.propagate = False
    found.addHandler(logging.handlers.BufferingHandler(100))
    return found


def delivered(sink):
    assert tap.flush(20)
    return sorted(sink.logs, key=lambda log: log.time_unix_nano)


def messages(sink):
    return [log.body.string_value for log in delivered(sink)]


def test_any_setup_of_logging_is_captured_and_prints_what_it_would_have(sink):
    command = [sys.executable, "-c", APPLICATION]
    alone = subprocess.run(command, capture_output=True, check=True, timeout=60)
    tapped = subprocess.run([*command, sink.endpoint], capture_output=True, check=True, timeout=60)
    assert alone.stderr == b"by the last resort\nbasic by basicConfig\nforced by force\n"
    assert (tapped.stdout, tapped.stderr) == (alone.stdout, alone.stderr)
    found = [
        (attributes(log)[names.CATEGORY], log.severity_text, log.body.string_value)
        for log in delivered(sink)
    ]
    assert found == [
        ("early", "WARNING", "by the last resort"),
        ("app", "WARNING", "by basicConfig"),
        ("engine.core", "ERROR", "by dictConfig"),
        ("root", "FATAL", "by force"),
    ]


def test_a_record_has_its_extras_trace_and_location(agent, log):
    log.handlers[0].setFormatter(logging.Formatter("%(pool)s %(message)s"))
    with tap.event("session", "generate"):
        log.warning("queue at %(n)d", {"n": 90}, extra={"pool": "a", "request_id": "r1"})
        line = sys._getframe().f_lineno - 1
    (record,) = delivered(agent)
    found = attributes(record)
    assert record.body.string_value == "queue at 90"
    assert record.span_id == agent.span("generate").span_id
    assert (found["pool"], found[names.REQUEST_ID], found[names.CODE_LINE]) == ("a", "r1", line)


def test_the_loggers_name_is_a_category_with_its_own_threshold_and_sinks(agent, log, capsys):
    tap.logs.configure(log.name, level="verbose", sinks="collector,console")
    tap.logs.configure(f"{log.name}.noisy", sinks="none")
    log.debug("wanted")
    log.getChild("noisy").error("unwanted")
    assert messages(agent) == ["wanted"]
    assert capsys.readouterr().err == ""


def test_a_logged_exception_counts_once(agent, log):
    try:
        raise ValueError("bad")
    except ValueError as error:
        log.error("failed")
        log.exception("failed")
        log.error("failed: %s", error)
        tap.capture_exception()
    found = [attributes(record) for record in delivered(agent)]
    assert [each.get(names.ERROR_ECHO) for each in found] == [None, True, True, True]
    assert found[0][names.EXCEPTION_STACKTRACE].endswith("ValueError: bad\n")


def test_what_a_filter_drops_or_redacts_stays_so(agent, log):
    def redact(record):
        record.args = ("***",)
        return True

    log.addFilter(lambda record: "health" not in record.msg)
    log.handlers[0].addFilter(redact)
    log.warning("health check")
    log.warning("token %s", "secret")
    assert messages(agent) == ["token ***"]


PROMPT = "my diagnosis is private"


class Masking(logging.Formatter):
    def format(self, record):
        return super().format(record).replace(PROMPT, "***")


class AsJson(logging.Formatter):
    def format(self, record):
        return json.dumps({"msg": record.getMessage(), "load": record.load, "prompt": "<hidden>"})


def mask_in_place(record):
    record.msg, record.args = record.getMessage().replace(PROMPT, "***"), ()
    return "noise" not in record.msg


def leaks(sink):
    assert tap.flush(20)
    return any(b"diagnosis" in request.payload for request in sink.requests)


def test_an_extra_field_is_sent_only_if_it_is_logged_or_asked_for(agent, log):
    extra = {"prompt": PROMPT, "load": {"rows": 3, "gpu": None}, "pool": "a", "request_id": "r1"}
    log.warning("plain", extra=extra)
    log.handlers[0].setFormatter(AsJson())
    log.warning('naïve\n"json"', extra=extra)
    assert not leaks(agent)
    tap.logs.capture_logging(True, extras=["pool"])
    log.warning("named", extra=extra)
    tap.logs.capture_logging(True, everything=True)
    log.warning("all", extra=extra)
    found = [attributes(record) for record in delivered(agent)]
    assert messages(agent) == ["plain", 'naïve\n"json"', "named", "all"]
    assert [each.keys() & extra for each in found] == [
        set(),
        {"load"},
        {"load", "pool"},
        {"load", "pool", "prompt"},
    ]
    assert {each[names.REQUEST_ID] for each in found} == {"r1"}


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("by", ["formatter", "filter"])
def test_what_a_handler_masks_stays_masked_in_messages_and_exceptions(agent, log, by, queued):
    handler = logging.StreamHandler(printed := io.StringIO())
    handler.setFormatter(Masking()) if by == "formatter" else handler.addFilter(mask_in_place)
    listener = logging.handlers.QueueListener(waiting := queue.Queue(), handler)
    log.handlers = [logging.handlers.QueueHandler(waiting) if queued else handler]
    listener.start()
    with tap.event("session", "generate", request_id="r1"):
        log.warning("slow on %s, 3 rows", PROMPT)
        for report in (log.error, log.exception) if by == "formatter" else (log.error,):
            try:
                raise ValueError(f"cannot parse {PROMPT}")
            except ValueError as error:
                report("failed: %s", error)
    listener.stop()
    assert "diagnosis" not in printed.getvalue()
    assert not leaks(agent)
    mark = "***" if by == "filter" and not queued else "[REDACTED]"
    assert messages(agent)[:2] == [f"slow on {mark}, 3 rows", f"failed: cannot parse {mark}"]
    found = attributes(delivered(agent)[1])
    assert found[names.REQUEST_ID] == "r1"
    assert f'File "{__file__}"' in found[names.EXCEPTION_STACKTRACE]
    assert found[names.EXCEPTION_STACKTRACE].endswith("ValueError: cannot parse [REDACTED]\n")


class MaskingRecord(logging.LogRecord):
    def getMessage(self):
        return super().getMessage().replace(PROMPT, "***")


def test_a_mask_in_a_record_class_a_patch_or_a_buffers_target_holds(agent, log, monkeypatch):
    handler = logging.StreamHandler(printed := io.StringIO())
    log.handlers = [handler]
    with monkeypatch.context() as patch:
        patch.setattr(logging, "_logRecordFactory", MaskingRecord)
        log.warning("record %s", PROMPT)
        log.error("error %s", PROMPT)
    handler.setFormatter(logging.Formatter())
    handler.formatter.format = Masking().format
    log.warning("patch %s", PROMPT)
    handler.setFormatter(Masking())
    log.handlers = [logging.handlers.MemoryHandler(1, target=handler)]
    log.warning("buffer %s", PROMPT)
    assert printed.getvalue() == "record ***\nerror ***\npatch ***\nbuffer ***\n"
    assert messages(agent) == printed.getvalue().replace("***", "[REDACTED]").splitlines()


def test_a_logger_that_the_program_drops_is_freed_with_its_handlers(agent):
    own = logging.Logger("one job")
    own.addHandler(logging.StreamHandler(io.StringIO()))
    own.warning("sent")
    handler = weakref.ref(own.handlers[0])
    del own
    assert is_freed(handler)
    assert messages(agent) == ["sent"]


@pytest.mark.parametrize("queued", [False, True])
def test_what_no_handler_takes_is_not_sent_and_a_filter_runs_once(agent, log, queued):
    seen, handler = [], log.handlers[0]
    handler.setLevel(logging.ERROR)
    handler.addFilter(lambda record: seen.append(record.msg) or seen.count(record.msg) == 1)
    waiting = queue.Queue()
    listener = logging.handlers.QueueListener(waiting, handler, respect_handler_level=True)
    log.handlers = [logging.handlers.QueueHandler(waiting) if queued else handler]
    listener.start()
    log.warning("too low")
    for _ in range(3):
        log.error("repeated")
    listener.stop()
    assert (messages(agent), len(seen)) == (["repeated"], 3)


def test_capturing_can_be_turned_off_in_code_or_by_a_variable(sink, log, monkeypatch):
    untouched = logging.Logger.callHandlers
    monkeypatch.setenv("TENSORTAP_CAPTURE_LOGGING", "false")
    tap.init(endpoint=sink.endpoint)
    log.error("off by the variable")
    tap.logs.capture_logging(True)
    log.error("on")
    tap.logs.capture_logging(False)
    log.error("off")
    assert logging.Logger.callHandlers is untouched
    assert messages(sink) == ["on"]
    tap.logs.capture_logging(True)
    tap.shutdown()
    assert logging.Logger.callHandlers is untouched


def test_the_logging_sink_gives_each_side_each_record_once(agent, log):
    tap.logs.configure(sinks=["collector", "logging"], level="info")
    error = ValueError("bad")
    tap.logger(log.name).info("at 100%", pool="a", name="not the logger's")
    line = sys._getframe().f_lineno - 1
    tap.logger(log.name).error("ours", exc_info=error)
    log.warning("theirs")
    first, second, _ = records = log.handlers[0].buffer
    assert [record.getMessage() for record in records] == ["at 100%", "ours", "theirs"]
    assert messages(agent) == ["at 100%", "ours", "theirs"]
    assert (first.levelname, first.name, first.pool) == ("INFO", log.name, "a")
    assert (first.pathname, first.lineno) == (__file__, line)
    assert second.exc_info[1] is error


def test_a_handler_that_logs_to_tensortap_makes_no_loop(agent, log):
    class Back(logging.Handler):
        def emit(self, record):
            tap.logger(log.name).warning("again")

    log.addHandler(Back())
    tap.logs.configure(sinks="logging")
    tap.logger(log.name).warning("once")
    assert [record.getMessage() for record in log.handlers[0].buffer] == ["once"]
    assert messages(agent) == []


def test_a_record_that_is_passed_on_or_replayed_arrives_once(agent, log):
    other = logging.getLogger("replaying")
    other.propagate = False
    other.addHandler(logging.handlers.BufferingHandler(100))
    relay = logging.Handler()
    relay.emit = other.handle
    listener = logging.handlers.QueueListener(waiting := queue.Queue(), other)
    log.addHandler(relay)
    log.addHandler(logging.handlers.QueueHandler(waiting))
    listener.start()
    log.warning("once")
    listener.stop()
    assert messages(agent) == ["once"]


def test_a_handler_that_walks_the_stack_still_finds_the_caller(agent, log):
    callers = []

    class Walker(logging.Handler):
        def emit(self, record):
            frame = sys._getframe(1)
            while frame.f_code.co_filename == logging.__file__:
                frame = frame.f_back
            callers.append(frame)

    log.addHandler(Walker())
    log.warning("here")
    assert callers == [sys._getframe()]


@pytest.mark.filterwarnings("ignore:Dynamo does not know")  # how to trace `logging`
def test_logging_from_a_compiled_function_arrives_and_only_describes_its_tensor(agent, log):
    torch = pytest.importorskip("torch")

    def forward(x):
        log.warning("got %s", x)
        return x + 1

    assert torch.compile(forward, backend="eager")(torch.ones(1)).tolist() == [2]
    assert messages(agent) == ["got Tensor(shape=[1], dtype=float32, device=cpu)"]


def test_the_agents_own_warnings_are_not_sent_twice(agent):
    guard.warn_once("forwarded", "forwarded")
    guard.warn_once("local", "local", forward=False)
    assert messages(agent) == ["forwarded"]


def _log_variously(log, chance):
    layouts = ["%(message)s", "%(message)s %(user)s", "%(name)s", "%(message).5s"]
    values = [1, 2.5, "text", "x" * 600, None, [1, 2]]
    for number in range(400):
        log.handlers = [logging.NullHandler()]
        for _ in range(chance.randrange(3)):
            handler = logging.StreamHandler(io.StringIO())
            handler.setLevel(chance.choice([logging.DEBUG, logging.DEBUG, logging.ERROR]))
            layout = chance.choices(layouts, [6, 1, 1, 1])[0]
            handler.setFormatter(logging.Formatter(layout, defaults={"user": ""}))
            if chance.random() < 0.1:
                handler.addFilter(lambda record: record.args[0] % 2)
            log.addHandler(handler)
        keys = chance.sample(["pool", "user", "request_id", "_own"], chance.randrange(3))
        extra = {key: chance.choice(values) for key in keys}
        level = chance.choice([logging.INFO, logging.WARNING])
        inside = chance.random() < 0.2
        with tap.event("op", "step", request_id="r1") if inside else contextlib.nullcontext():
            log.log(level, "job %d has %s", number, chance.choice(values), extra=extra)


@pytest.mark.parametrize("level", ["info", "warning"])
def test_the_short_way_sends_what_the_whole_way_does(log, monkeypatch, level):
    tap.logs.capture_logging(True, extras="pool")
    found, taken, short_way = [], [], bridge._send_if_usual

    def counted(*arguments):
        taken.append(short_way(*arguments))
        return taken[-1]

    for way in (counted, lambda *arguments: False):
        monkeypatch.setattr(bridge, "_send_if_usual", way)
        with testing.record(log_level=level) as seen:
            _log_variously(log, random.Random(1))
        found.append([(one.message, one.severity, one.attributes) for one in seen.logs])
    assert min(taken.count(True), taken.count(False)) > 50
    assert found[0] == found[1]
