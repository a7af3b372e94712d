"""The reader of profiles. The files in tests/data are made up; those of an A100 are real."""

import gzip
import json
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensortap.profiler.chrome_trace import ProfileError, parse_profile, read_content, read_profile
from tensortap_proto import attributes as names

ROOT = Path(__file__).parents[2]
KINETO, ONNX = ROOT / "tests/data/kineto.json", ROOT / "tests/data/onnxruntime.json"
REAL = ROOT.parent / "shared/data/traces"
BASE = 1_700_000_000 * 10**9
DETAILS = names.PROFILE_DETAILS
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="needs the A100 traces")


def parents(profile):
    spans = profile.spans
    return {span.name: None if span.parent is None else spans[span.parent].name for span in spans}


def by_name(profile):
    return {span.name: span for span in profile.spans}


def test_events_nest_by_thread_and_gpu_work_goes_under_its_operator():
    assert parents(read_profile(KINETO)) == {
        "ProfilerStep#3": None,
        "décode": "ProfilerStep#3",
        "aten::linear": "décode",
        "aten::addmm": "aten::linear",
        "cudaMemsetAsync": "aten::addmm",
        "Memset (Device)": "aten::addmm",
        "cudaLaunchKernel": "aten::addmm",
        "cuLaunchKernel": "cudaLaunchKernel",
        "gemm": "aten::addmm",  # although it runs during aten::copy_
        "aten::copy_": "décode",
        "cudaMemcpyAsync": "aten::copy_",
        "Memcpy DtoH": "aten::copy_",
        "aten::relu": "décode",
        "clamp": "aten::relu",  # although its launch is missing
        "aten::pin_memory": None,
    }


def test_spans_have_wall_times_categories_and_details():
    profile = read_profile(KINETO)
    spans = by_name(profile)
    assert (profile.runtime, profile.rank, profile.dropped) == ("pytorch", 3, 0)
    assert (spans["gemm"].start_ns - BASE, spans["gemm"].end_ns - BASE) == (1_205_000, 1_805_500)
    assert spans["aten::addmm"].start_ns - BASE == 1_020_250
    layers = ("ProfilerStep#3", "décode", "aten::addmm", "gemm")
    categories = [spans[name].attributes[names.CATEGORY] for name in layers]
    assert categories == ["session", "node", "op", "backend"]
    assert spans["aten::addmm"].attributes[DETAILS["input_shapes"]] == "[[8,16],[16,32]]"
    assert spans["gemm"].attributes[names.GPU_MODEL] == "Made-up GPU"
    assert spans["gemm"].attributes[DETAILS["grid"]] == "[4,1,1]"
    assert spans["Memcpy DtoH"].attributes[DETAILS["bytes"]] == 1024


def test_an_onnx_runtime_profile_counts_from_the_given_start():
    profile = read_profile(ONNX, start_ns=BASE)
    assert (profile.runtime, profile.dated) == ("onnxruntime", False)
    assert parents(profile) == {
        "session_initialization": None,
        "model_run": None,
        "SequentialExecutor::Execute": "model_run",
        "dense": "SequentialExecutor::Execute",
        "sgemm": "dense",
        "view": "SequentialExecutor::Execute",  # It takes no time, at the end of `dense`.
        "act": "SequentialExecutor::Execute",  # Rounding makes it end after the run.
    }
    dense = by_name(profile)["dense"]
    assert dense.start_ns == BASE + 402_000
    assert dense.attributes[DETAILS["operator"]] == "MatMul"
    assert dense.attributes[DETAILS["node_index"]] == 0


def test_over_the_bound_the_longest_spans_stay_with_all_above_them():
    profile = read_profile(KINETO, max_spans=5)
    assert list(parents(profile)) == [
        "ProfilerStep#3",
        "décode",
        "aten::linear",
        "aten::addmm",
        "gemm",
    ]
    assert profile.dropped == 10


def test_a_time_limit_keeps_the_kernels_that_were_launched_before_it():
    profile = parse_profile(KINETO.read_bytes(), until_ns=BASE + 1_100_000)
    assert "gemm" in parents(profile)
    assert not {"aten::copy_", "Memcpy DtoH", "clamp"} & parents(profile).keys()
    assert profile.dropped == 5


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"),
        lambda content: content.decode().encode("utf-16"),
    ],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, save):
    (tmp_path / "saved").write_bytes(save(KINETO.read_bytes()))
    assert read_profile(tmp_path / "saved") == read_profile(KINETO)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"step,ms\n1,2\n", "not JSON"),
        (b"\x89PNG\r\n", "not UTF-8"),
        (b'{"weights": []}', "no list of trace events"),
        (b'[{"a": 1} {"b": 2}]', "not valid JSON.*line 1, column 11"),
        (b"[" * 100_000, "nesting"),
        (b'[{"ph": "X", "cat": "cpu_op", "name": "add", "ts": NaN, "dur": 1}]', "ts of.*'add'"),
        (gzip.compress(b"[]" * 50, mtime=0)[:-9], "cut short"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ProfileError, match=cause):
        read_profile(tmp_path / "bad")


def test_a_file_cut_anywhere_is_called_cut_short():
    content = KINETO.read_bytes().rstrip()
    for size in range(1, len(content)):
        with pytest.raises(ProfileError, match="cut short"):
            parse_profile(content[:size])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_is_on_the_unpacked_file(tmp_path, pack):
    (tmp_path / "big").write_bytes(pack(b" " * (3 << 20)))
    with (
        (tmp_path / "big").open("rb") as file,
        pytest.raises(ProfileError, match=r"too big.*2 MiB"),
    ):
        read_content(file, max_bytes=2 << 20)


small = st.integers(0, 6)
events = st.fixed_dictionaries(
    {
        "ph": st.just("X"),
        "cat": st.sampled_from(["cpu_op", "cuda_runtime", "kernel", "Node", "user_annotation"]),
        "ts": small,
        "dur": small,
        "tid": st.sampled_from([1, "main", [], None]),
        "args": st.dictionaries(st.sampled_from(["correlation", "External id", "device"]), small),
    }
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(events, max_size=15), st.integers(1, 15))
def test_any_events_give_a_tree_in_which_each_is_kept_or_counted(trace, most):
    profile = parse_profile(json.dumps(trace).encode(), max_spans=most)
    assert len(profile.spans) == min(len(trace), most) == len(trace) - profile.dropped
    assert all(s.parent is None or s.parent < at for at, s in enumerate(profile.spans))


@needs_real
def test_every_kernel_of_a_real_trace_is_under_an_operator():
    profile = read_profile(REAL / "kineto-alexnet-a100.json")
    on_gpu = [span for span in profile.spans if names.GPU_MODEL in span.attributes]
    kinds = Counter(span.attributes[names.PROFILE_KIND] for span in on_gpu)
    assert kinds == {"kernel": 79, "memcpy": 16, "memset": 3}
    for span in on_gpu:
        above = profile.spans[span.parent]
        assert above.attributes[names.CATEGORY] == "op"
        assert ("max_pool" in span.name) == ("max_pool" in above.name)
    assert profile.start_ns == 1_695_835_542_514_261_000


@needs_real
def test_a_real_trace_with_a_base_time_gets_its_date():
    profile = read_profile(REAL / "kineto-triton-a100.json")
    (kernel,) = [span for span in profile.spans if names.GPU_MODEL in span.attributes]
    assert profile.spans[kernel.parent].name == kernel.name == "triton_poi_fused_add_cos_sin_0"
    assert kernel.end_ns - kernel.start_ns == 1760
    started = datetime.fromtimestamp(kernel.start_ns // 10**9, UTC)
    assert started == datetime(2024, 10, 28, 23, 6, 31, tzinfo=UTC)
