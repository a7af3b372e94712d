"""The adapters under the real lean bindings, in subprocesses: without a GPU, TensorRT can crash.

Its plugin registry needs no GPU, so it supplies real errors. A call through an interface, such as
`trt.IProfiler.report_layer_time(profiler, ...)`, reaches the adapter from C++ as TensorRT's own do.
"""

import importlib.util
import json
import subprocess
import sys

import pytest

from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_lean_bindings"), reason="needs TensorRT's lean bindings"
)

START = """
import json, os, sys
import tensortap as tap
import tensorrt_lean_bindings as trt
from tensortap.integrations import tensorrt as taptrt

tap.init(endpoint=sys.argv[1])
Severity, Code, registry = trt.ILogger.Severity, trt.ErrorCodeTRT, trt.get_plugin_registry()
result = None

class Lines(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.lines = []
    def log(self, severity, message):
        self.lines.append(message)
"""
END = """
assert tap.flush(20)
print(json.dumps([result, tap.counters().get("internal_errors", 0)]), flush=True)
os._exit(0)  # A runtime that failed to start crashes when it is freed.
"""
# The lean bindings have no parser. This has the methods of the full package's.
PARSER = """
from enum import Enum
from types import SimpleNamespace
ErrorCode = Enum("ErrorCode", "UNSUPPORTED_NODE INVALID_GRAPH")

def error(**fields):
    return SimpleNamespace(**{name: lambda value=value: value for name, value in fields.items()})

class Parser:
    def __init__(self):
        self.logger, self.errors = taptrt.Logger(), [None]
    num_errors = property(lambda self: len(self.errors))
    def get_error(self, index):
        return self.errors[index]
    def clear_errors(self):
        self.errors = []
    def parse_from_file(self, path):
        self.logger.log(Severity.ERROR, "Input is not a regular file: " + path)
        return False
    def parse(self, model):
        if model == b"good":
            return True
        self.logger.log(Severity.ERROR, "While parsing node number 0 [Foo -> y]:")
        self.logger.log(Severity.ERROR, "--- End node ---")
        self.errors = [
            error(code=ErrorCode.UNSUPPORTED_NODE, desc="no importer", file="/src/importer.cpp",
                  line=7, func="parseNode", node=0, node_name="foo_1", node_operator="Foo",
                  local_function_stack=["outer", "inner"]),
            error(code=ErrorCode.INVALID_GRAPH, desc="a cycle", file="", line=-1, func="",
                  node=-1, node_name="", node_operator="", local_function_stack=[]),
        ]
        return False
"""


@pytest.fixture
def run(sink):
    def run(code, *, start=START, swallowed=0):
        command = [sys.executable, "-c", start + code + END, sink.endpoint]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        result, internal_errors = json.loads(done.stdout.splitlines()[-1])
        assert internal_errors == swallowed, done.stderr
        return result

    return run


def counted(sink, containing=""):
    found = [attributes(log) for log in sink.logs if log.severity_number >= 17]
    found = [one for one in found if not one.get(names.ERROR_ECHO)]
    return [one for one in found if containing in one[names.STATUS_DESCRIPTION]]


def test_a_runtime_that_cannot_start_is_an_error_with_its_code_and_place(run, sink):
    lines = run("""
os.environ["CUDA_VISIBLE_DEVICES"] = ""
earlier = Lines()
logger = taptrt.Logger(forward_to=earlier)
runtime = trt.Runtime(logger)
result = earlier.lines
""")
    (error,) = counted(sink, "createInferRuntime")
    assert error[names.STATUS_DESCRIPTION] in lines
    assert error[names.STATUS_CODE] == "FAILED_INITIALIZATION"
    assert (error[names.CATEGORY], error[names.CODE_FILE]) == ("tensorrt", "runtime.cpp")


def test_lines_keep_their_severity_and_follow_the_categorys_threshold(run, sink):
    run("""
tap.logs.configure("tensorrt", level="info")
logger = taptrt.Logger()
for severity in Severity.__members__.values():
    trt.ILogger.log(logger, severity, f"100%s {severity.name}")
""")
    assert {log.body.string_value: log.severity_number for log in sink.logs} == {
        "INTERNAL_ERROR: 100%s INTERNAL_ERROR": 17,
        "UNSPECIFIED_ERROR: 100%s ERROR": 17,
        "100%s WARNING": 13,
        "100%s INFO": 9,
    }


def test_a_real_error_is_recorded_forwarded_and_counted_once(run, sink):
    result = run("""
class Earlier(trt.IErrorRecorder):
    seen = []
    def report_error(self, code, description):
        self.seen.append(description)
        return True

registry.error_recorder = earlier = Earlier()
with tap.event("session", "load", request_id="r1"), tap.ErrorRecorder() as opened:
    with taptrt.recording(registry) as outer, taptrt.recording(registry) as inner:
        registry.get_creator("NoSuchPlugin", "1", "")
kept = [[one.description for one in each.statuses] for each in (inner, outer, opened)]
result = {
    "same everywhere": kept == [earlier.seen] * 3,
    "restored": registry.error_recorder is earlier,
    "code": trt.IErrorRecorder.get_error_code(inner, 0).name,
    "fatal": trt.IErrorRecorder.report_error(inner, Code.INVALID_STATE, "the earlier one decides"),
}
""")
    assert result == {
        "same everywhere": True,
        "restored": True,
        "code": "INVALID_CONFIG",
        "fatal": True,
    }
    (error,) = counted(sink, "NoSuchPlugin")
    assert (error[names.STATUS_CODE], error[names.REQUEST_ID]) == ("INVALID_CONFIG", "r1")


def test_the_recorder_answers_cpp_truthfully_when_full_or_given_a_bad_index(run, sink):
    result = run("""
recorder, cpp = taptrt.ErrorRecorder(capacity=2), trt.IErrorRecorder
result = []
for number in range(3):
    fatal = cpp.report_error(recorder, Code.FAILED_ALLOCATION, f"error {number}")
    result.append([fatal, cpp.num_errors(recorder), cpp.has_overflowed(recorder)])
for index in (1, 2, -1):
    result.append([cpp.get_error_code(recorder, index).name, recorder.get_error_desc(index)])
cpp.clear(recorder)
result.append([cpp.num_errors(recorder), cpp.has_overflowed(recorder)])
""")
    assert result == [
        [False, 1, False],
        [False, 2, False],
        [False, 2, True],
        ["FAILED_ALLOCATION", "error 1"],
        ["UNSPECIFIED_ERROR", ""],
        ["UNSPECIFIED_ERROR", ""],
        [0, False],
    ]
    assert len(counted(sink)) == 3


def test_an_error_that_comes_both_ways_counts_once_and_a_recurring_one_each_time(run, sink):
    result = run("""
printed = Lines()
logger = taptrt.Logger(forward_to=printed)
registry.error_recorder = taptrt.ErrorRecorder(logger=logger)
for _ in range(2):
    registry.get_creator("RecorderFirst", "1", "")

recorder = taptrt.ErrorRecorder()
with tap.ErrorRecorder() as opened:
    logger.log(Severity.ERROR, "enqueueV3: Error Code 3: logger first, and at length")
    recorder.report_error(Code.INVALID_ARGUMENT, "Error Code 3: logger first")
for _ in range(2):
    logger.log(Severity.ERROR, "only logged")
result = [sum("RecorderFirst" in line for line in printed.lines), recorder.num_errors(), opened.count()]
""")  # noqa: E501
    assert result == [2, 1, 1]
    counts = [len(counted(sink, text)) for text in ("RecorderFirst", "logger first", "only logged")]
    assert counts == [2, 1, 2]


def test_a_failing_earlier_logger_or_recorder_does_not_reach_tensorrt(run, sink):
    run(
        """
registry.error_recorder = taptrt.ErrorRecorder(forward_to=object(), logger=object())
trt.IErrorRecorder.report_error(registry.error_recorder, Code.INVALID_STATE, "first")
trt.ILogger.log(taptrt.Logger(forward_to=object()), Severity.ERROR, "second")
""",
        swallowed=3,
    )
    assert len(counted(sink)) == 2


def test_layers_are_spans_laid_end_to_end_under_their_run(run, sink):
    forwarded = run("""
import time
class Earlier(trt.IProfiler):
    seen = []
    def report_layer_time(self, name, ms):
        self.seen.append(name)

profiler = taptrt.Profiler(forward_to=Earlier())
with profiler.run(request_id="r1"):
    time.sleep(0.01)
    for name, ms in [("conv", 1.5), ("broken", float("nan")), ("relu", 0.25)]:
        trt.IProfiler.report_layer_time(profiler, name, ms)
with tap.event("session", "plain"):
    trt.IProfiler.report_layer_time(profiler, "alone", 2.0)
result = Earlier.seen
""")
    assert forwarded == ["conv", "broken", "relu", "alone"]
    execution, conv, relu, alone = map(sink.span, ["tensorrt.execute", "conv", "relu", "alone"])
    assert conv.parent_span_id == relu.parent_span_id == execution.span_id
    assert alone.parent_span_id == sink.span("plain").span_id
    assert conv.end_time_unix_nano == relu.start_time_unix_nano
    assert execution.start_time_unix_nano < conv.start_time_unix_nano
    durations = [one.end_time_unix_nano - one.start_time_unix_nano for one in (conv, relu, alone)]
    assert durations == [1_500_000, 250_000, 2_000_000]
    assert attributes(conv)[names.CATEGORY] == "node"
    assert not sink.named("broken")


def test_each_error_of_the_parser_is_one_status_whatever_it_logs(run, sink):
    result = run(
        PARSER
        + """
parser = Parser()
found = taptrt.parse(parser, b"bad")
assert found == taptrt.parser_errors(parser) == [
    tap.Status(tap.errors.ParserCode.UNSUPPORTED_NODE, "no importer", file="/src/importer.cpp",
               line=7, function="parseNode", node_index=0, node_name="foo_1", operator="Foo",
               function_stack=["outer", "inner"]),
    tap.Status(tap.errors.ParserCode.INVALID_GRAPH, "a cycle"),
]
result = [taptrt.parse(parser, b"good"), list(map(str, taptrt.parse(parser, "absent.onnx")))]
"""
    )
    assert result == [[], ["MODEL_DESERIALIZE_FAILED: Input is not a regular file: absent.onnx"]]
    codes = [one[names.STATUS_CODE] for one in counted(sink)]
    assert codes == ["UNSUPPORTED_NODE", "INVALID_GRAPH", "MODEL_DESERIALIZE_FAILED"]
    assert len(sink.logs) == 6


def test_the_adapters_derive_from_the_package_that_the_program_imported(run):
    start = """
import json, os, sys, types
import tensortap as tap
import tensorrt_lean_bindings
full = sys.modules["tensorrt"] = types.ModuleType("tensorrt")
full.ILogger = full.IErrorRecorder = full.IProfiler = type("Interface", (), {})
from tensortap.integrations import tensorrt as taptrt
"""
    assert run("result = issubclass(taptrt.Logger, full.ILogger)", start=start)
