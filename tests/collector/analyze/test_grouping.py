import hashlib
import itertools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.grouping import our_groups, read_rows, score
from tensortap_collector.analyze.grouping import (
    by_cause,
    by_fingerprint,
    by_tensor,
    cause_of,
    earlier_id,
)

LABELLED = Path(__file__).parents[4] / "shared/data/errors/errors.jsonl"
NODE = "Non-zero status code returned while running {} node. Name:'{}' Status Message: {}"
NCCL = "NCCL error in: a/b.cpp:1, {}, NCCL version 2.1\nncclSystemError: A call.\nLast error:\n{}"
RPC = '<{} of RPC that terminated with:\n\tstatus = StatusCode.UNAVAILABLE\n\tdetails = "{}"\n>'
ILLEGAL = "an illegal memory access was encountered"


def issue(message, error_type="RuntimeError", stack="", service="llm"):
    return by_cause(service, cause_of(error_type, message, stack)).issue_id


def stack(*frames, raised="KeyError: 'k'"):
    lines = (
        f'  File "{file}", line {line}, in {name}\n    call()\n' for file, line, name in frames
    )
    return f"Traceback (most recent call last):\n{''.join(lines)}{raised}\n"


@pytest.mark.skipif(not LABELLED.exists(), reason="the labelled messages are absent")
@pytest.mark.parametrize("name", [LABELLED.name, "split-wrongly.jsonl"])
def test_labelled_messages_are_grouped_as_labelled(name):
    rows = read_rows(LABELLED.with_name(name))
    result = score(rows, our_groups(rows))
    assert result.precision >= 0.99, result.mistakes
    assert result.f1 >= 0.95, result.mistakes


@pytest.mark.parametrize(
    ("one", "another"),
    [
        ("Tried to allocate 20.00 MiB on GPU 0", "Tried to allocate 0 bytes on GPU 7"),
        ("cannot open '/data/a/model.bin'", "cannot open '/mnt/weights.safetensors'"),
        (r"cannot open C:\models\a.bin", "cannot open b.onnx"),
        ("bad pointer 0x7f3a9c00", "bad pointer 0xdeadbeef"),
        ("connect to 10.0.0.1:8000 failed", "connect to cache.internal:443 failed"),
        ("GET https://a.example/x?y=1 failed", "GET http://b.example/z failed"),
        ("request 3f2b8c1e-aaaa-4bbb-8ccc-0123456789ab died", "request 9f8e7d6c5b4a died"),
        ("shape [2, 3] is invalid", "shape [-1, 12, 64] is invalid"),
        ("loss is 1e-05\r\nstop", "\ufeffloss is -3.25\nstop"),
        ("wanted Float on cuda:1, got c10::Half", "wanted torch.int64 on cpu, got BFloat16"),
        ('keys are missing: "a.weight"', 'keys are missing: "b", "c.bias", "d"'),
        ("no kernel fits this shape", "no kernel fits this shape. Try a smaller batch."),
        ("the input must be a tensor, but got list", "the input must be a tensor, but got str"),
        ("CUDA error: no device (f at /a/b.cpp:5)", "CUDA error: no device when calling g(1)"),
        ("The engine failed.", "The engine failed. See the log above."),
        (
            NODE.format("Mul", "/a/Mul", "/src/x.h:5 void ort::F(int) a == b was false. No fit."),
            "[ONNXRuntimeError] : 1 : FAIL : "
            + NODE.format("Mul", "scale", r"D:\w\x.h:77 ort::F a == b was false. No fit."),
        ),
        (
            NODE.format("Conv", "a", "CUDNN failure 3: BAD ; GPU=0 ; hostname=ada ; expr=f(x)"),
            NODE.format("Conv", "b", "CUDNN failure 3: BAD ; GPU=1 ; hostname=bo ; file=c.cc"),
        ),
        (
            NCCL.format("unhandled system error", "Connect to ada<1> failed : Connection refused"),
            NCCL.format("unhandled system error", "Connect to ::1:2:3<9> failed : Broken pipe"),
        ),
        (
            "[E] 4: [a.cpp::f::1] Error Code 4: Internal Error (ids: the profile lacks a size.)",
            "I::g: Error Code 4: Internal Error (mask: the profile lacks a size. In g at a.cpp:2)",
        ),
        (
            "[01/02/2026-03:04:05] [TRT] [E] 6: The plan is for another device.",
            "I::f: Error Code 6: API Usage Error (The plan is for another device.)",
        ),
        (
            "[E] Error[4]: The network has no output.",
            "I::f: Error Code 4: Internal Error (The network has no output.)",
        ),
        (
            NODE.format("If", "a", NODE.format("Mul", "b", "bad allocation")),
            NODE.format("Mul", "c", "bad allocation"),
        ),
        (
            f"[ONNXRuntimeError] : 1 : FAIL : CUDA failure 700: {ILLEGAL} ; GPU=0",
            f"[E:onnxruntime:Default, call.cc:1 Call] CUDA failure 700: {ILLEGAL} ; GPU=1",
        ),
        (
            RPC.format("_InactiveRpcError", "Socket closed"),
            RPC.format("AioRpcError", "Socket closed"),
        ),
        ("cannot assign 2 x 3 = 6 tokens", "cannot assign 7 tokens"),
        ("Error in a step (of 3): The cache has no free blocks", "The cache has no free blocks"),
        ("cannot connect to (head, 29500)", "cannot connect to (10.0.0.1, 80)"),
        ("Lost it: KeyError('ada')", "Lost it: KeyError('bo')"),
        ("NVRM: Xid (PCI:0000:01:00): 31, pid=1, name=a, MMU Fault", "Xid 31 on GPU 3"),
        (
            "at 3:4:\ndef a(x):\n    x += 1\n    ^\nValueError('the range must be a power of 2')",
            "at 9:0:\ndef b(y):\n^\nValueError('the range must be a power of 2')",
        ),
    ],
)
def test_messages_that_differ_only_in_their_values_are_one_issue(one, another):
    assert issue(one) == issue(another)


@pytest.mark.parametrize(
    "wrapped",
    [
        "[rank3]: ValueError: {}",
        "\x1b[1;36m(Worker_TP1 pid=7)\x1b[0;0m ERROR 01-02 03:04:05 [core.py:6] RuntimeError: {}",
        "2026-01-02 03:04:05,678 - app.engine - ERROR - {}",
        "2026-01-02T03:04:05.6Z stderr F ERROR:root:{}",
        "api-1  | [rank0]:[E102 03:04:05.6 Group.cpp:7] [PG 1 Rank 0] {}",
        "E0102 03:04:05.678 9 server.cc:1] {}",
        "2026-01-02 03:04:05.6 [E:onnxruntime:a b, run.cc:7 Run] {}",
        "[01/02/2026-03:04:05] [TRT] [E] {}",
        "terminate called after throwing an instance of 'c10::Error'\n  what():  {}",
        "Worker failed with error '{}', please check the stack trace above",
        "backend='inductor' raised:\nRuntimeError: {}",
        "step 7 was lost: RuntimeError('{}')",
        'ray::Worker.run() (pid=1, ip=10.0.0.2)\n  File "a.py", line 3, in f\nValueError: {}',
        "could not enqueue: [TensorRT-LLM][ERROR] {}",
        '{{"fields": {{"message": "{}"}}, "target": "launcher"}}',
        "1 validation error for Config\n  Value error, {} [type=value_error, input_value=3]",
        "/lib/torch/cuda.py:138: UserWarning: CUDA initialization: {}",
        "in ensemble 'chat', [request id: abc] {}",
        'E0102 03:04:05.678 9 server.cc:1] "{}"',
        'false INTERNAL ASSERT FAILED at "a.cpp":7, please report a bug to PyTorch. {}',
        pytest.param(
            "The following operation failed in the TorchScript interpreter.\n"
            "Traceback of TorchScript (most recent call last):\n"
            + '  File "a.py", line 1, in forward\n    x = f(x)\n' * 60
            + "RuntimeError: {}",
            id="TorchScript",
        ),
        "step 7 was lost: torch.AcceleratorError: {}",
        '{{"level": "error", "message": "{}", "user": "ada"}}',
        "{}\nException raised from f at a.cpp:1 (most recent call first):\nframe #0: g()",
        "it broke\n" + stack(("/app/a.py", 1, "f"), raised="ValueError: {}"),
    ],
)
@pytest.mark.parametrize("message", ["the cache has no free blocks", f"CUDA error: {ILLEGAL}"])
def test_prefixes_and_wrappers_do_not_split_an_issue(wrapped, message):
    assert issue(wrapped.format(message), "") == issue(message)


def test_another_library_code_operator_or_sentence_is_another_issue():
    messages = [
        f"CUDA error: {ILLEGAL}",
        "CUDA error: misaligned address",
        f"Triton Error [CUDA]: {ILLEGAL}",
        f"Error Code 1: Cuda Runtime ({ILLEGAL})",
        f"Error Code 2: Cuda Runtime ({ILLEGAL})",
        *(f"[ONNXRuntimeError] : 1 : {code} : no good" for code in ("FAIL", "EP_FAIL")),
        *(NODE.format(operator, "n", "no good") for operator in ("Add", "Mul")),
        *(f"NVRM: Xid (PCI:0000:01:00): {code}, pid=1, Ch 8" for code in (43, 45)),
        *(NCCL.format("internal error", last) for last in ("", "No socket", "Truncated")),
        *(f"the worker died with exit code {code}" for code in (1, -9)),
        *(f"the upstream answered with status {code}" for code in (404, 503)),
        *(f"the call ended [StatusCode.{code}] early" for code in ("INTERNAL", "UNAVAILABLE")),
        *(f"No module named '{name}'" for name in ("a", "b")),
        *(f"the prompt is too {size}" for size in ("long", "short")),
        *(f"the request was dropped, reason={why}" for why in ("timeout", "quota")),
        *(f"Loading the model failed. {why}" for why in ("Disk full", "Access denied")),
        *(f"Errors in the checkpoint of this model:\n {why}" for why in ("Missing", "Extra")),
        *(f'{{"what": "the {part} is down"}}' for part in ("cache", "queue")),
        "模型加载失败",
        "显存不足",
    ]
    alike = [(a, b) for a, b in itertools.combinations(messages, 2) if issue(a) == issue(b)]
    assert not alike


@pytest.mark.parametrize(
    "opening",
    [
        RPC.format("AioRpcError", "{}"),
        NODE.format("Loop", "a", NODE.format("Mul", "b", "{}")),
        "Error while checking if {}: No such file or directory",
        "Unexpected error from count(). Did you call it too early? Error: {}",
    ],
)
def test_an_opening_that_many_errors_share_does_not_join_them(opening):
    assert issue(opening.format("the queue is full")) != issue(opening.format("the peer is gone"))


def test_a_short_message_is_split_by_service_type_and_wording():
    causes = [
        ("read/write failed", "KeyError", "", "llm"),
        ("read/write failed", "KeyError", "", "asr"),
        ("read/write failed", "OSError", "", "llm"),
        ("read/seek failed", "KeyError", "", "llm"),
    ]
    assert len({issue(*cause) for cause in causes}) == len(causes)


@pytest.mark.parametrize("message", ["'k'", "", "'NoneType' object has no attribute 'shape'"])
def test_a_message_that_says_little_is_grouped_by_the_applications_frame(message):
    def at(*frames):
        return issue(message, "KeyError", stack(*frames, raised=f"KeyError: {message}"))

    torch = ("/venv/lib/python3.12/site-packages/torch/nn/module.py", 5, "call")
    standard = ("/usr/lib/python3.11/json/decoder.py", 5, "decode")
    here = at(("/app/main.py", 1, "main"), ("/app/serve/cache.py", 10, "get"), torch)
    assert here == at(("/v/lib/python3.11/site-packages/serve/cache.py", 99, "get"), standard)
    assert here == at((r"C:\serve\cache.py", 7, "get"))
    assert here != at(("/app/serve/cache.py", 10, "put"), torch)
    assert here != at(("/app/serve/queue.py", 10, "get"), torch)


GO_RECOVERY = "goroutine 1 [running]:\nmain.work.func1()\n\t/a/main.go:70 +0x1d\n"
GO_PANIC = (
    f"{GO_RECOVERY}panic({{{{0x9a, 0xe1}}}})\n\t/usr/local/go/src/runtime/panic.go:860 +0x13a\n"
    "strings.(*Builder).Len(...)\n\t/usr/local/go/src/strings/builder.go:50\n"
    "a.dev/b/cache.(*Cache).{}(0x0?)\n\t/a/cache/cache.go:{} +0x7\nmain.main()\n\t/a/main.go:9"
)


@pytest.mark.parametrize(
    "frames",
    [
        GO_PANIC,
        "E\n    at /a/{}.js:{}:4\n    at Layer.handle [as run] (/a/node_modules/b/c.js:1:2)",
        "E\n    at new {} (/a/cache.js:{}:4)\n    at main (/a/main.js:1:2)",
        "E\n    at Cache.{} [as call] (/a/cache.js:{}:4)\n    at main (/a/main.js:1:2)",
        "E\n\tat java.base/java.util.Map.get(Map.java:1)\n\tat com.a.Cache.{}(Cache.java:{})",
        "E\n    at parse (/a/node_modules/b/c.js:1:2)\n    at {} (/a/cache.js:{}:4)",
    ],
)
def test_frames_of_other_languages_are_read(frames):
    one, moved, other = (
        issue("null", "E", frames.format(*at)) for at in (("get", 1), ("get", 2), ("put", 1))
    )
    assert one == moved != other


def test_the_place_where_go_recorded_an_error_does_not_split_its_issue():
    assert issue("EOF", "E", GO_RECOVERY) == issue("EOF", "E", GO_RECOVERY.replace("work", "ask"))


@pytest.mark.parametrize(
    "message",
    [
        'Cannot invoke "String.length()" because "name" is null',
        "Index 3 out of bounds for length 0",
        "class java.lang.Long cannot be cast to class java.lang.String",
        "runtime error: index out of range [1] with length 0",
        "assignment to entry in nil map",
        "Cannot set properties of undefined (setting 'id')",
    ],
)
def test_what_any_code_of_another_language_can_raise_is_grouped_by_its_place(message):
    get, put = (
        cause_of("E", message, f"E\n\tat com.a.Cache.{name}(Cache.java:1)")
        for name in ("get", "put")
    )
    assert by_cause("llm", get).issue_id != by_cause("llm", put).issue_id
    assert earlier_id("llm", get) == earlier_id("llm", put) != ""


@pytest.mark.parametrize("message", ["CUDA error: unknown", "the cache has no free blocks"])
def test_the_stack_is_ignored_for_a_cuda_error_or_a_telling_message(message):
    stacks = [stack((f"/app/{name}.py", 1, name), raised=f"E: {message}") for name in "ab"]
    assert issue(message, stack=stacks[0]) == issue(message, stack=stacks[1]) == issue(message)


def test_an_error_raised_from_a_librarys_error_is_that_error():
    def chained(link):
        first = stack(("/app/a.py", 1, "f"), raised=f"RuntimeError: CUDA error: {ILLEGAL}")
        return f"{first}\n{link}\n\n" + stack(("/app/b.py", 1, "g"), raised="Dead: engine died")

    caused = chained("The above exception was the direct cause of the following exception:")
    during = chained("During handling of the above exception, another exception occurred:")
    assert issue("engine died", "Dead", caused) == issue(f"CUDA error: {ILLEGAL}")
    assert issue("engine died", "Dead", during) != issue(f"CUDA error: {ILLEGAL}")


def test_each_block_of_each_model_is_its_own_issue():
    places = [("llm", "gpt2", "h.3"), ("llm", "gpt2", "h.4"), ("llm", "t5", "h.3")]
    assert len({by_tensor(*place).issue_id for place in places}) == len(places)


def test_ids_stay_the_same_within_a_version():
    assert [
        issue(f"CUDA error: {ILLEGAL}"),
        issue("'k'", "KeyError", stack(("/app/a.py", 1, "f"))),
        by_tensor("llm", "gpt2", "h.3").issue_id,
        by_fingerprint("llm", ["stuck", "gpt2"]).issue_id,
    ] == ["93f421512749c3ef", "6c7a989420d61dbe", "3813963924497361", "521980c7c6a85ceb"]


# The ids here and in the next two tests were computed by the first release.
RELEASED_IDS = {
    "41e747a8ba9504b3": "the cache has no free blocks",
    "89f81b8f52c5bae4": (
        "alloc_buffer: allocating 12.00 MiB on device 0: cudaMalloc failed: out of memory"
    ),
    "e5bb2f5d496e8093": "model_load: error loading model: tensor 'a' has the wrong shape",
    "f94060cfc86fde5b": "Cannot pad the input: each of its dimensions must be a multiple of 8",
    "5d08e68ba9ee7387": "failed to open /a/b.bin: No such file or directory",
    "ecfc086c15de601b": "Input validation error: `inputs` must have less than 9 tokens",
    "9f655a4f26a7a0e9": "Fault by GPU node-1 (Agent handle: 0x1f) on address 0x10. Reason: x.",
    "d106fa3cf2536aab": "[Errno 111] Connection refused",
    "00290bc61c0039e9": "Loading the model failed. Disk full",
    "4ed58b8cf1bf9bae": "ERROR 01-02 03:04:05 [core.py:6] the prompt is longer than the context",
}


def test_messages_that_the_first_release_grouped_rightly_find_their_issues():
    said = RELEASED_IDS.values()
    found = [earlier_id("llm", cause_of("", message)) or issue(message) for message in said]
    assert found == list(RELEASED_IDS)


@pytest.mark.skipif(not LABELLED.exists(), reason="the labelled messages are absent")
def test_labelled_messages_keep_their_ids():
    ids = "".join(our_groups(read_rows(LABELLED)))
    assert hashlib.sha256(ids.encode()).hexdigest().startswith("d36ad93a9b84723a")


def test_a_process_id_of_any_length_is_a_value():
    assert issue("the worker timed out (pid:3129714)") == issue("the worker timed out (pid:17)")


def test_a_message_that_has_moved_knows_its_earlier_id():
    cause = cause_of("RuntimeError", "Server error: the cache has no free blocks")
    assert earlier_id("llm", cause) == "404c23ee81aa1677"


PIECES = ["Traceback (most recent call last):\n", '  File "a", line 1, in f\n', "KeyError", ": "]
PIECES += ["\n", "[", "'", "Error Code 1: A (", "NCCL error: ab", "a.cc:1 ", "what(): ", ". "]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12).map("".join))
def test_any_text_gets_an_issue_and_a_reason(text):
    group = by_cause("llm", cause_of("", text, text))
    assert len(group.issue_id) == 16
    assert group.grouped_by
