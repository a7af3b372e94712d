import asyncio
import dataclasses
import enum
import pickle
import sys
import threading

import numpy as np
import pytest

import tensortap as tap
from tensortap._core import failure
from tensortap.errors import ParserCode, RuntimeCode
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

STATUS = tap.Status(
    ParserCode.UNSUPPORTED_NODE,
    "no kernel",
    file="/build/parser/importers.cpp",
    line=41,
    function="importGelu",
    node_index=0,
    node_name="/h.0/act",
    operator="Gelu",
    input_name="x",
    function_stack=["Block", "Mlp"],
)


@pytest.fixture
def status():
    return dataclasses.replace(STATUS)


def counted(sink):
    """The attributes of each log record and exception event that the collector would count."""
    assert tap.flush(20)
    events = [event for span in sink.spans for event in span.events if event.name == "exception"]
    found = map(attributes, [*sink.logs, *events])
    return [each for each in found if not each.get(names.ERROR_ECHO)]


def test_the_code_sets_have_tensorrts_numbers_and_stay_apart():
    assert [code.value for code in ParserCode] == list(range(15))
    assert [code.value for code in RuntimeCode] == list(range(11))
    assert (ParserCode(14).name, RuntimeCode(10).name) == ("REFIT_FAILED", "UNSUPPORTED_STATE")
    assert ParserCode(1) != RuntimeCode(1)


def test_a_status_is_a_frozen_readable_value_that_crosses_processes(status):
    assert str(status) == (
        "UNSUPPORTED_NODE: no kernel [node #0 '/h.0/act' (Gelu), input 'x', in Block > Mlp]"
    )
    assert str(tap.Status("NO_SUCHFILE")) == "NO_SUCHFILE"
    assert {pickle.loads(pickle.dumps(tap.StatusError(status))).status} == {STATUS}
    with pytest.raises(dataclasses.FrozenInstanceError):
        status.line = 1
    with pytest.raises(TypeError, match="code must be"):
        tap.Status(8, "which set?")


def test_a_report_has_every_field_whatever_the_level_and_success_is_no_error(agent, status):
    tap.logs.configure(level="fatal", sinks="none")
    tap.Status(RuntimeCode.SUCCESS).report()
    status.report(request_id="r1")
    (found,) = counted(agent)
    assert found[names.REQUEST_ID] == "r1"
    assert {key: value for key, value in found.items() if ".status." in key} == {
        names.STATUS_CODE: "UNSUPPORTED_NODE",
        names.STATUS_DESCRIPTION: "no kernel",
        names.STATUS_FILE: "importers.cpp",
        names.STATUS_LINE: 41,
        names.STATUS_FUNCTION: "importGelu",
        names.STATUS_NODE_INDEX: 0,
        names.STATUS_NODE_NAME: "/h.0/act",
        names.STATUS_OPERATOR: "Gelu",
        names.STATUS_INPUT_NAME: "x",
        names.STATUS_FUNCTION_STACK: ["Block", "Mlp"],
    }


def test_a_status_that_is_reported_and_then_raised_counts_once(agent, status):
    status.report()
    with pytest.raises(tap.StatusError), tap.event("op", "parse"):
        raise tap.StatusError(status)
    assert len(counted(agent)) == 1


def test_a_status_that_is_raised_and_then_reported_counts_once(agent, status):
    try:
        with tap.event("op", "parse"):
            raise tap.StatusError(status)
    except tap.StatusError as error:
        error.status.report()
    assert [each[names.STATUS_OPERATOR] for each in counted(agent)] == ["Gelu"]


def test_each_new_failure_with_the_same_status_counts(agent, status):
    for _ in range(2):
        tap.capture_exception(tap.StatusError(status))
    for _ in range(2):
        status.report()
    assert len(counted(agent)) == 4


def test_a_foreign_exception_stays_itself_and_is_reported_with_its_status(agent, status):
    error = KeyError("theirs")
    failure.attach(error, status)
    with pytest.raises(RuntimeError), tap.event("op", "run"):
        raise RuntimeError("wrapped") from error
    tap.capture_exception(error)
    assert error.args == ("theirs",)
    assert [each[names.STATUS_NODE_NAME] for each in counted(agent)] == ["/h.0/act"]


def test_a_failed_check_raises_with_its_subject_and_location():
    assert tap.errors.check(np.True_, "%d", "never formatted") is True
    with pytest.raises(tap.StatusError) as raised:
        tap.errors.check_input(False, "rank is %d", 3, name="ids")
    line = sys._getframe().f_lineno - 1
    found = raised.value.status
    assert (found.code, found.description) == (RuntimeCode.INVALID_ARGUMENT, "rank is 3")
    assert (found.input_name, found.line) == ("ids", line)
    assert __file__.endswith(f"/{found.file}")
    assert found.function.endswith("test_a_failed_check_raises_with_its_subject_and_location")


def test_a_validation_pass_gathers_failures_without_raising_or_reporting(agent):
    with tap.errors.collect() as found:
        assert tap.errors.check(0, "empty", code=ParserCode.INVALID_GRAPH) is False
        with tap.errors.collect() as inner:
            tap.errors.check_input(False, "inner", name="x")
        tap.errors.check_node(True, "fine", name="a")
        tap.errors.check_node(False, "no axis", name="b", operator="Concat", index=3)
    assert [str(each) for each in found] == [
        "INVALID_GRAPH: empty",
        "INVALID_NODE: no axis [node #3 'b' (Concat)]",
    ]
    assert len(inner) == 1
    assert counted(agent) == []


def test_a_task_that_outlives_a_validation_pass_raises_again():
    async def late():
        tap.errors.check(False, "late")

    async def main():
        with tap.errors.collect():
            task = asyncio.create_task(late())
        await task

    with pytest.raises(tap.StatusError, match="late"):
        asyncio.run(main())


def test_shapes_and_dtypes_of_every_runtime_print_alike():
    torch = pytest.importorskip("torch")
    trt = enum.Enum("DataType", "FLOAT HALF FP8 INT4 BF16")
    spellings = {
        "float32": [torch.float32, np.float32, np.dtype("f4"), 1, "tensor(float)", trt.FLOAT],
        "float16": [torch.half, 10, "tensor(float16)", trt.HALF],
        "bfloat16": [torch.bfloat16, 16, trt.BF16],
        "float8_e4m3fn": [torch.float8_e4m3fn, 17, "tensor(float8e4m3fn)", trt.FP8],
        "float8_e5m2": [torch.float8_e5m2, 19],
        "int4": [torch.int4, 22, "tensor(int4)", trt.INT4],
        "bool": [torch.bool, np.bool_, 9],
        "seq(tensor(int64))": ["seq(tensor(int64))"],
        "ONNX type -1": [-1],
    }
    for name, dtypes in spellings.items():
        assert {tap.errors.format_dtype(dtype) for dtype in dtypes} == {name}
    assert tap.errors.format_shape(["batch", np.int64(3), None, -1, 0]) == "[batch, 3, ?, ?, 0]"
    assert tap.errors.format_shape(torch.empty(()).shape) == "[]"


def test_a_stack_keeps_its_causes_and_groups_and_only_describes_their_tensors(agent):
    torch = pytest.importorskip("torch")
    cause = ValueError("bad logits", torch.full([2], 1234.0))
    cause.__context__ = KeyError("first")
    cause.add_note("while sampling")
    group = ExceptionGroup("workers", [cause, OSError(torch.full([1], 1234.0))])
    try:
        raise RuntimeError("step failed") from group
    except RuntimeError:
        tap.capture_exception()
    stack = counted(agent)[0][names.EXCEPTION_STACKTRACE]
    assert "1234" not in stack
    for part in (
        "KeyError: 'first'",
        "ValueError: ('bad logits', Tensor(shape=[2], dtype=float32, device=cpu))",
        "while sampling",
        "OSError: Tensor(shape=[1]",
        "ExceptionGroup: workers (2 sub-exceptions)",
        "direct cause",
        'raise RuntimeError("step failed")',
    ):
        assert part in stack


def test_a_recorder_answers_by_index_and_a_bad_index_is_safe(status):
    recorder = tap.ErrorRecorder()
    recorder.report(RuntimeCode.INVALID_CONFIG, "no profile")
    recorder.report(RuntimeCode.SUCCESS, "fine")
    recorder.report(status)
    assert recorder.count() == 2
    assert (recorder.code(0), recorder.description(0)) == (RuntimeCode.INVALID_CONFIG, "no profile")
    assert recorder.statuses[1] is status
    for index in (2, -1, 10**30, None, "0", 0.5):
        assert (recorder.code(index), recorder.description(index)) == (None, "")


def test_overflow_is_flagged_only_once_an_error_is_left_out_and_all_are_still_sent(agent):
    recorder = tap.ErrorRecorder(capacity=2)
    flags = []
    for n in range(3):
        recorder.report("FAIL", str(n))
        flags.append(recorder.overflowed)
    assert flags == [False, False, True]
    assert [each.description for each in recorder.statuses] == ["0", "1"]
    recorder.clear()
    assert (recorder.count(), recorder.overflowed) == (0, False)
    assert len(counted(agent)) == 3


def test_a_recorder_takes_whatever_it_is_given():
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    recorder = tap.ErrorRecorder()
    recorder.report(enum.Enum("ErrorCodeTRT", "INVALID_STATE").INVALID_STATE, Unprintable())
    recorder.report("", None)
    assert [recorder.code(0), recorder.code(1)] == ["INVALID_STATE", RuntimeCode.UNSPECIFIED_ERROR]
    assert recorder.description(0) == "<unprintable Unprintable>"


def test_threads_lose_no_error_and_reach_the_earlier_recorder():
    def work():
        for _ in range(500):
            inner.report("FAIL")

    with tap.ErrorRecorder(capacity=4000) as outer, tap.ErrorRecorder(capacity=1999) as inner:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (inner.count(), inner.overflowed) == (1999, True)
    assert (outer.count(), outer.overflowed) == (2000, False)


def test_a_recorder_forwards_to_the_earlier_recorder_and_logger_and_restores_them(agent, capsys):
    tap.logs.configure("build", sinks="collector,console")
    inner = tap.ErrorRecorder(logger=tap.logger("parser").bind(request_id="r1"))

    def parse():
        with inner, inner:
            tap.Status("FAIL", "inside").report()
            raise KeyError

    with tap.ErrorRecorder(logger=tap.logger("build")) as outer:
        with pytest.raises(KeyError):
            parse()
        tap.Status("FAIL", "between").report()
    inner.report("FAIL", "late")
    tap.Status("FAIL", "after").report()

    assert [each.description for each in inner.statuses] == ["inside", "late"]
    assert [each.description for each in outer.statuses] == ["inside", "between"]
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == [
        "inside",
        "between",
    ]
    assert [(each.get(names.CATEGORY), each.get(names.REQUEST_ID)) for each in counted(agent)] == [
        ("parser", "r1"),
        ("build", None),
        ("parser", "r1"),
        (None, None),
    ]


def test_loggers_checks_and_reports_break_no_compiled_graph(agent):
    torch = pytest.importorskip("torch")

    def forward(x):
        tap.logger("model").bind(request_id="r1").error("traced")
        tap.errors.check_input(x.dim() == 1, "expected rank 1", name="x")
        tap.Status("FAIL", "traced").report()
        return x + 1

    assert torch.compile(forward, fullgraph=True, backend="eager")(torch.ones(1)).tolist() == [2]
    assert counted(agent) == []
