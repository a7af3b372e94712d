import asyncio
import gc
import subprocess
import sys
import textwrap
import threading

import pytest

import tensortap as tap
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

PRELUDE = "import asyncio, os, sys, threading, tensortap as tap\n"
INIT = "tap.init(endpoint=sys.argv[1])\n"


def run(sink, code, *, before=""):
    program = PRELUDE + before + INIT + textwrap.dedent(code)
    command = [sys.executable, "-c", program, sink.endpoint]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def counted(sink):
    assert tap.flush(20)
    events = [event for span in sink.spans for event in span.events if event.name == "exception"]
    found = map(attributes, [*sink.logs, *events])
    return [each for each in found if not each.get(names.ERROR_ECHO)]


def places(sink):
    return sorted((e[names.EXCEPTION_MESSAGE], e[names.ERROR_UNCAUGHT]) for e in counted(sink))


def fail(error):
    raise error


def in_thread(error):
    thread = threading.Thread(target=fail, args=(error,), name="loader")
    thread.start()
    thread.join()


def test_a_crash_arrives_with_its_causes_and_groups_and_still_prints(sink):
    process = run(
        sink,
        """
        group = ExceptionGroup("workers", [KeyError("a"), OSError("b")])
        raise RuntimeError("step failed") from group
        """,
    )
    assert process.returncode == 1
    assert process.stderr.count("RuntimeError: step failed") == 1
    assert places(sink) == [("step failed", "main")]
    assert sink.logs[0].severity_text == "FATAL"
    assert counted(sink)[0][names.EXCEPTION_STACKTRACE] == process.stderr


def test_a_crash_through_events_and_tasks_counts_once(sink):
    run(
        sink,
        """
        @tap.event("op", "decode")
        async def decode():
            raise ValueError("bad")

        async def main():
            async with asyncio.TaskGroup() as group:
                group.create_task(decode())

        asyncio.run(main())
        """,
    )
    assert [each[names.EXCEPTION_TYPE] for each in counted(sink)] == ["ValueError"]
    assert [log.severity_text for log in sink.logs] == ["FATAL"]


@pytest.mark.parametrize(
    ("hook", "code"),
    [("sys", "1 / 0"), ("threading", "threading.Thread(target=lambda: 1 / 0).start()")],
)
def test_an_earlier_hook_runs_and_may_end_the_process_at_once(sink, hook, code):
    code += "; threading.Event().wait(30)"
    process = run(sink, code, before=f"{hook}.excepthook = lambda *details: os._exit(7)\n")
    assert process.returncode == 7
    assert [each[names.EXCEPTION_TYPE] for each in counted(sink)] == ["ZeroDivisionError"]


def test_a_failed_task_that_is_held_until_the_exit_is_reported(sink):
    run(
        sink,
        """
        async def fail(message):
            raise ValueError(message)

        async def main():
            global forgotten, retrieved
            forgotten = asyncio.create_task(fail("forgotten"))
            retrieved = asyncio.create_task(fail("retrieved"))
            await asyncio.gather(retrieved, return_exceptions=True)

        asyncio.run(main())
        """,
    )
    assert places(sink) == [("forgotten", "asyncio")]


def test_the_crash_of_a_multiprocessing_child_is_reported(sink):
    process = run(
        sink,
        """
        import multiprocessing

        def work(again):
            if again:
                tap.init(endpoint=sys.argv[1])
            raise ValueError(f"init again: {again}")

        for again in (False, True):
            child = multiprocessing.get_context("fork").Process(target=work, args=(again,))
            child.start()
            child.join()
        """,
    )
    assert process.returncode == 0
    assert places(sink) == [("init again: False", "main"), ("init again: True", "main")]
    assert len(sink.logs) == 2


def test_a_threads_exception_is_reported_and_exits_are_not(sink, monkeypatch):
    seen = []
    monkeypatch.setattr(threading, "excepthook", lambda details: seen.append(details.exc_type))
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: seen.append(kind))
    tap.init(endpoint=sink.endpoint)
    in_thread(ValueError("bad"))
    in_thread(SystemExit(3))
    for error in (KeyboardInterrupt(), BaseExceptionGroup("stop", [KeyboardInterrupt()])):
        sys.excepthook(type(error), error, None)
    assert seen == [ValueError, SystemExit, KeyboardInterrupt, BaseExceptionGroup]
    assert places(sink) == [("bad", "thread")]
    assert counted(sink)[0][names.THREAD] == "loader"
    tap.shutdown()


@pytest.mark.parametrize("own_handler", [False, True])
@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_a_loops_lost_exceptions_arrive_once_each(sink, caplog, library, own_handler):
    new_loop = pytest.importorskip(library).new_event_loop
    handled = []

    async def task():
        raise ValueError("task")

    async def main():
        loop = asyncio.get_running_loop()
        if own_handler:
            loop.set_exception_handler(lambda loop, context: handled.append(context))
        loop.call_soon(fail, ValueError("callback"))
        await asyncio.wait([loop.create_task(task())])

    tap.init(endpoint=sink.endpoint)
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    gc.collect()
    assert places(sink) == [("callback", "asyncio"), ("task", "asyncio")]
    assert len(sink.logs) == 2
    assert len(handled if own_handler else caplog.records) == 2
    tap.shutdown()


def test_shutdown_restores_the_hooks(sink):
    def hooks():
        return sys.excepthook, threading.excepthook, asyncio.BaseEventLoop.call_exception_handler

    before = hooks()
    tap.init(endpoint=sink.endpoint)
    tap.init(endpoint=sink.endpoint)
    assert not set(hooks()) & set(before)
    tap.shutdown()
    assert hooks() == before


def test_a_hook_chained_onto_ours_stays_and_a_restart_reports_once(sink, monkeypatch):
    calls = []
    monkeypatch.setattr(threading, "excepthook", lambda details: calls.append("first"))
    tap.init(endpoint=sink.endpoint)
    ours = threading.excepthook

    def chained(details):
        calls.append("chained")
        ours(details)

    threading.excepthook = chained
    tap.shutdown()
    assert threading.excepthook is chained
    in_thread(ValueError("stopped"))
    tap.init(endpoint=sink.endpoint)
    in_thread(ValueError("restarted"))
    assert calls == ["chained", "first"] * 2
    assert places(sink) == [("restarted", "thread")]
    assert len(sink.logs) == 1
    tap.shutdown()
