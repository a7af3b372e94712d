"""The general rules. Every message is our own, in the form of some program's."""

import traceback

import pytest

from tensortap_collector.analyze import analyze
from tensortap_collector.analyze.grouping import Rule, by_cause, cause_of
from tensortap_proto import attributes as names
from tests.support.batches import START, batch, exception, span

FULL = "the cache has no free blocks"
# Each has its message at the @.
WRAPPED = [
    '[{"error":"@"}]',
    '{"result":{"why":"@"}}',
    "{'status': {'error': '@'}}",
    "Could not generate text. Reason: @",
    "An error occurred (ModelError) when calling the InvokeEndpoint operation: @",
    "handleRequest: @",
    "update_slots: @",
    "[1700000000] update_slots : @",
    "acme::pool::take: @",
    "Pipeline error: @",
    "Update operation declined: @",
    "400 Bad Request: @",
    "RuntimeError: Exception from src/a.cpp:1:\nException from src/b.cpp:2:\n@",
    "<StoreException: (code=1, message=@)>",
    "search failed, shard = 3, err = @",
    "E/runtime  ( 1234): @",
    '{"status":{"error":"@"},"time":0.1}',
    (
        "2026-01-02T03:04:05.123456Z ERROR batch{size=4}:prefill{id=1 n=2}:prefill: a"
        "_client: src/lib.rs:33: Server error: @"
    ),
    "2026-01-02T03:04:05.123456Z ERROR my_router::server: @",
    "2026-01-02T03:04:05.123456Z ERROR launcher: @",
    "[2026-01-02 03:04:05 TP0] @",
    "[2026-01-02 03:04:05 DP1 TP0 EP2] Scheduler hit an exception: @",
    "2026-01-02 03:04:05,123\tERROR worker.py:405 -- Unhandled error: @",
    (
        "ERROR 2026-01-02 03:04:05,123 default_Model abcxyz 3f2b-11 /generate replica"
        ".py:405 - Request failed: @"
    ),
    "2026-01-02 03:04:05.123 ERROR 77 --- [nio-8080-exec-1] c.a.b.Handler   : @",
    "03:04:05.123 [main] ERROR com.acme.Server - @",
    "2026-01-02 03:04:05.123 | ERROR    | app.main:run:12 - @",
    "2026/01/02 03:04:05 server.go:12: @",
    '2026-01-02T03:04:05.123Z\terror\trouter\tsrv/a.go:1\trequest failed\t{"error": "@"}',
    'time=2026-01-02T03:04:05Z level=ERROR source=a.go:1 msg="request failed" error="@"',
    'level=error ts=1 msg="@" user=ada',
    '{"level":"error","msg":"handler failed","error":"@"}',
    '{"error":"@","error_type":"generation"}',
    "0.01.234.567 E @",
    "Jan 02 03:04:05 box llm[12]: @",
    "[pod/llm-abc/server] 2026-01-02T03:04:05Z @",
    " 3: [rank1]: @",
    "(raylet) [2026-01-02 03:04:05,123 E 1 2] (raylet) node_manager.cc:30: @",
    'Error: Warmup(Generation("@"))',
    (
        "thread 'main' panicked at src/main.rs:1:2:\ncalled `Result::unwrap()` on an `"
        'Err` value: Backend("@")\nnote: run with x'
    ),
    "thread 'tokio-worker' panicked at '@', src/a.rs:1:2",
    "Error: request failed\n\nCaused by:\n    0: inference failed\n    1: @",
    'Error: Custom { kind: Other, error: "@" }',
    "panic: @\n\ngoroutine 1 [running]:",
    "failed to handle request: rpc error: code = Unknown desc = @",
    'status: Unknown, message: "@", details: [], metadata: MetadataMap',
    "Error: 2 UNKNOWN: @",
    "io.grpc.StatusRuntimeException: UNKNOWN: @",
    (
        "<_InactiveRpcError of RPC that terminated with:\n\tstatus = StatusCode.UNKNOWN"
        '\n\tdetails = "Exception calling application: @"\n\tdebug_error_string = "x"\n>'
    ),
    (
        'Exception in thread "main" java.util.concurrent.ExecutionException: java.lan'
        "g.IllegalStateException: @\n\tat a.B.c(B.java:1)"
    ),
    (
        "java.lang.reflect.InvocationTargetException\n\tat a.B.c(B.java:1)\nCaused by: j"
        "ava.io.IOException: @\n\tat a.B.d(B.java:1)"
    ),
    "Request processing failed; nested exception is java.io.IOException: @",
    "Uncaught (in promise) TypeError: @",
    "TypeError: fetch failed\n    at f (a.js:1:2) {\n  [cause]: Error: @\n      at g (b.js:1:2)",
    (
        "AggregateError: All promises were rejected\n    at f (a.js:1:2) {\n  [errors]:"
        " [\n    Error: @\n      at g (b.js:1:2)"
    ),
    "System.AggregateException: One or more errors occurred. (@)",
    "libc++abi: terminating due to uncaught exception of type std::runtime_error: @",
    (
        "ray.exceptions.RayTaskError(ValueError): ray::Worker.run() (pid=1, ip=10.0.0"
        '.2, actor_id=abc, repr=<a.B object at 0x1>)\n  File "a.py", line 3, in f\n    '
        "x()\nValueError: @"
    ),
    "Error code: 500 - {'error': {'message': '@', 'type': 'x'}}",
    "Error: Could not create the backend\n\nCaused by:\n    @",
    ":0:queue.cpp            :30: 6791392435440 us: [pid:1 tid:0x1] @",
    "Upstream call failed with status code 404. Details: @",
    "[12.345] gpu 0000:0c:00.0: [drm:ring_test [gpu]] *ERROR* @",
    "Library(HIP): Warning [Find] /src/db.cpp:109: @",
    "error: creating server: Internal - @",
    "W serving/source.cc:267] @",
    "RuntimeError: [LIB][ERROR] @",
    "Template Exception: @",
    "500 Internal Server Error: @",
    "Request failed during generation: Server error: @",
    "Exception raised in task: @",
    "ExceptionGroup('unhandled errors in a TaskGroup', [ValueError('@')])",
    "failed to serve the request: error reading the batch: @",
    '"@"',
    "!!! Exception during processing !!! @",
    "srv send_error: task id = 7, error: @",
    'data: {"error": "@"}',
    '{\n "error": {\n  "code": 500,\n  "message": "@"\n }\n}',
    "Error 422: {'detail': '@'}",
    "@ (status code: 500)",
    " 25%|██   | 5/20 [00:04<00:12, 1.2it/s]@",
    "2026-01-02T03:04:05.123456Z ERROR shard-manager: a_launcher: @",
    "#033[31mERROR#033[0m @",
]


def issue(message, error_type="", stack=""):
    return by_cause("llm", cause_of(error_type, message, stack)).issue_id


def raised(error, cause=None):
    try:
        raise error from cause
    except Exception:  # noqa: BLE001
        return error


def printed(error):
    return "".join(traceback.format_exception(error))


def issue_of(error, rules=()):
    event = exception(
        str(error), type(error).__name__, {names.EXCEPTION_STACKTRACE: printed(error)}
    )
    (found,) = analyze(batch(span(events=[event])), START, rules).issues
    return found


@pytest.mark.parametrize("wrapped", WRAPPED)
def test_an_error_is_grouped_and_titled_without_its_headers_and_wrappers(wrapped):
    for message in (FULL, "CUDA error: an illegal memory access was encountered"):
        text = wrapped.replace("@", message)
        assert issue(text) == issue(message)
        assert cause_of("", text).message.startswith(message)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda error: ExceptionGroup("unhandled errors in a TaskGroup", [raised(error)]),
        lambda error: ExceptionGroup("never raised", [error, KeyError("later")]),
        lambda error: ExceptionGroup("a", [ExceptionGroup("b", [raised(error)]), OSError("later")]),
        lambda error: raised(RuntimeError("Task 3 failed. See the log above."), raised(error)),
        lambda error: raised(RuntimeError("Failed to load the adapter"), raised(error)),
        lambda error: raised(RuntimeError(), raised(ExceptionGroup("a", [raised(error)]))),
    ],
)
def test_a_python_wrapper_is_the_issue_of_what_it_wraps(wrap):
    wrapper = wrap(ValueError(FULL))
    found = issue_of(wrapper)
    assert (found.id, found.head.title) == (issue(FULL), f"ValueError: {FULL}")
    lines = printed(wrapper).splitlines()
    assert issue("\n".join(f"[2026-01-02 03:04:05 TP0] {line}" for line in lines)) == found.id


@pytest.mark.parametrize("length", [1_500, 1_900, 3_900])
def test_a_group_whose_stack_is_cut_short_is_still_its_first_member(length):
    members = [raised(ValueError(FULL)), *(raised(OSError("x " * length)) for _ in range(20))]
    assert issue_of(raised(ExceptionGroup("a", members))).id == issue(FULL)


@pytest.mark.parametrize("outer", [TimeoutError(), ValueError("the adapter does not fit")])
def test_an_error_that_says_something_is_not_its_cause(outer):
    assert issue_of(raised(outer, raised(ValueError(FULL)))).id != issue(FULL)


def test_a_reason_that_any_call_can_meet_leaves_the_attempt_in_charge():
    refused = raised(OSError(111, "Connection refused"))
    outers = (RuntimeError(f"Failed to reach the {peer}") for peer in ("cache", "scheduler"))
    assert len({issue_of(raised(outer, refused)).id for outer in outers}) == 2


@pytest.mark.parametrize("error_type", ["ExceptionGroup", "ValueError"])
def test_a_rule_matches_the_type_of_a_wrapper_or_of_what_it_wraps(error_type):
    found = issue_of(
        ExceptionGroup("a", [ValueError(FULL)]), [Rule(fingerprint="f", type=error_type)]
    )
    assert found.head.grouped_by == "rule: f"


def test_a_cause_in_a_java_stack_is_placed_by_its_own_frame():
    stack = (
        "java.lang.reflect.InvocationTargetException\n\tat com.a.Main.run(Main.java:1)\n"
        "Caused by: java.lang.NullPointerException\n\tat com.a.Cache.get(Cache.java:2)"
    )
    cause = cause_of("java.lang.reflect.InvocationTargetException", "", stack)
    assert cause.type == "java.lang.NullPointerException"
    assert cause.place == "com.a.Cache.get in Cache.java"


def test_a_grpc_status_is_one_issue_with_one_title_in_every_language():
    forms = [
        "<AioRpcError of RPC that terminated with:\n\tstatus = StatusCode.NOT_FOUND\n"
        '\tdetails = "@"\n>',
        "could not generate: rpc error: code = NotFound desc = @",
        'status: NotFound, message: "@", details: [], metadata: MetadataMap { }',
        "io.grpc.StatusRuntimeException: NOT_FOUND: @",
        "Error: 5 NOT_FOUND: @",
        'Grpc.Core.RpcException: Status(StatusCode="NotFound", Detail="@")',
    ]
    causes = [cause_of("", form.replace("@", FULL)) for form in forms]
    assert {cause.message for cause in causes} == {f"gRPC NOT_FOUND: {FULL}"}
    assert {by_cause("llm", cause).issue_id for cause in causes} == {
        by_cause("llm", causes[0].listed).issue_id
    }


@pytest.mark.parametrize(
    ("form", "values"),
    [
        ("page fault by the GPU on address @", ["(nil)", "0x7f00", "nullptr", "deadbeef"]),
        ("The model `@` does not exist", ["mine", "team/my-model", "llama-3"]),
        ("adapter @ is not loaded on this replica", ["support", "sql-tuned", "acme/chat", "v2"]),
        ("deployment '@' has no healthy replica", ["chat", "my chat bot"]),
        ("the quota is used up for tenant @", ["acme", "globex"]),
        ("no key was issued to @ in this region", ["ada@a.example", "bo@b.example"]),
    ],
)
def test_a_name_that_someone_chose_does_not_split_an_issue(form, values):
    assert len({issue(form.replace("@", value)) for value in values}) == 1


@pytest.mark.parametrize(
    ("form", "values"),
    [
        ("the kernel launch ended with '@'", ["ERROR_OUT_OF_MEMORY", "ERROR_INVALID_VALUE"]),
        ("the runner was stopped, signal=@", ["SIGKILL", "SIGSEGV"]),
        ("the runner has stopped: exit status @", ["1", "2", "0xc0000005", "0xc000001d"]),
        ("the runner has stopped, exit_code=@", ["137", "139"]),
        ("the stream was closed early, reason='@'", ["timeout", "quota"]),
        ("the upload was given up [@]", ["the disk is full", "the token has expired"]),
        ("the environment variable '@' is not set", ["HF_TOKEN", "REDIS_URL"]),
        ("@.so.1: cannot open shared object file", ["libcuda", "libnccl"]),
        ("Failed: Assertion error /a/b.cpp:7 '@'", ["x.is_contiguous()", "y.has_value()"]),
        ("[X][ERROR] Assertion fail: /src/@:20", ["barrier.h", "attention.cu"]),
        (
            "thread 'a' panicked at src/@.rs:1:2:\ncalled `Option::unwrap()` on a `None` value",
            ["queue", "batch"],
        ),
        ("model @ not found", ["weights", "config"]),
        ("failed to @: no such file or directory", ["read the weights", "write the cache"]),
        ("Cannot @ the shared region. Raise its size. Error: Disk is full", ["create", "grow"]),
        ("Request failed with status @: the upstream did not serve it", ["404", "503"]),
        ('Error: @("timeout")', ["Connect", "Decode"]),
        ('level=error msg="request failed" error="@"', [FULL, "the peer is gone for good"]),
        (
            "The actor died unexpectedly.\n\tpid: 7\nThe actor is dead because @.",
            ["its worker process has died", "its node has died", "it was killed by `ray.kill`"],
        ),
    ],
)
def test_the_words_that_tell_two_causes_apart_are_kept(form, values):
    assert len({issue(form.replace("@", value)) for value in values}) == len(values)
