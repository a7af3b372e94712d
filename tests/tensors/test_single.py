import math
import tracemalloc

import numpy as np
import pytest
import torch

import tensortap as tap
from tensortap_proto import attributes as names
from tests.tensors.models import anomalies, summaries, titles

INF, NAN = math.inf, math.nan


def test_stats_work_before_init_and_cover_the_finite_elements():
    s = tap.stats(torch.tensor([3.0, -4.0, 0.0, NAN, INF, -INF, -INF]))
    assert (s.min, s.max, s.absmax, s.l2norm) == (-4, 3, 4, 5)
    assert s.mean == s.avg == s["avg"] == pytest.approx(-1 / 3)
    assert (s.count, s.nan, s.posinf, s.neginf, s.zeros) == (7, 1, 1, 2, 1)


@pytest.mark.parametrize("tensor", [torch.empty(0, 3), torch.full((2,), NAN), np.empty(0)])
def test_stats_without_a_finite_element_are_none(tensor):
    s = tap.stats(tensor)
    assert (s.min, s.max, s.mean, s.l2norm, s.absmax) == (None,) * 5


@pytest.mark.parametrize(
    "dtype",
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 "  # noqa: SIM905
    "int64 int32 int16 int8 uint8 bool".split(),
)
def test_stats_agree_with_torch_on_every_dtype_and_layout(dtype):
    torch.manual_seed(0)
    whole = (torch.rand(6, 5, 33) * 100).floor().to(getattr(torch, dtype))
    views = [whole, whole[2, 3, 4], whole[1:, ::2, 1:], whole.mT, whole[:, :1].expand(6, 9, 33)]
    for view in views:
        s, exact = tap.stats(view), view.double().numpy()
        assert (s.min, s.max, s.count) == (exact.min(), exact.max(), exact.size)
        assert s.zeros == (exact == 0).sum()
        assert (s.mean, s.l2norm) == pytest.approx((exact.mean(), np.linalg.norm(exact)), rel=1e-5)


def test_stats_read_numpy_views_scalars_and_parameters():
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    assert tap.stats(array[::-1, 1::2]).mean == array[:, 1::2].mean()
    assert tap.stats(np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1)).max == 23
    assert tap.stats(np.float16(1.5)).max == 1.5
    assert tap.stats(np.array([2**63 - 1])).max == 2**63 - 1
    assert tap.stats(torch.nn.Parameter(torch.ones(3)) * 2).mean == 2
    assert tap.stats(torch.nn.Parameter(torch.ones(3))).mean == 1


def test_stats_make_no_copy_of_a_strided_array():
    array = np.ones((2048, 4096), np.float32)[:, ::2]
    tap.stats(array[:2])
    tracemalloc.start()
    assert tap.stats(array).count == array.size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 8


def unreadable():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    return [
        torch.ones(3, dtype=torch.complex64),
        torch.ones(3, device="meta"),
        torch.eye(3).to_sparse(),
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        fake,
        np.array(["a"]),
        np.ones(3, ">f4"),
        [1.0],
    ]


def test_stats_name_what_they_cannot_read():
    for value in unreadable():
        with pytest.raises(TypeError, match=r"cannot read a \S+ tensor on|not list"):
            tap.stats(value)
    with pytest.raises(KeyError, match="'median'; choose from min"):
        tap.stats(np.ones(1))["median"]


def test_observe_does_nothing_before_init():
    tap.observe("x", object())
    assert tap.counters() == {}


def test_observe_records_the_tensor_as_it_was_under_the_open_event(agent):
    tensor = torch.tensor([[-2.0, 1.0]], dtype=torch.bfloat16)
    with tap.event("session", "request"):
        tap.observe("logits", tensor)
    tensor.relu_()
    (summary,) = summaries(agent)
    assert summary.span.parent_span_id == agent.span("request").span_id
    logits = summary.tensors["logits"]
    assert (logits["min"], logits["dtype"], logits["shape"]) == (-2, "bfloat16", [1, 2])


def test_an_observed_nan_is_an_anomaly_of_its_request(agent):
    with tap.event("session", "request", request_id="r7"):
        tap.observe("logits", np.array([[1.0], [NAN]]))
    (anomaly,) = anomalies(agent)
    assert anomaly.span.status.message == "NaN in logits"
    assert anomaly.attributes[names.ANOMALY_REQUEST_IDS] == ["r7"]
    assert anomaly.attributes[names.ANOMALY_ROWS] == [1]


def test_observed_masks_and_top_k_scores_are_healthy(agent):
    scores = torch.randn(2, 500)
    tap.observe("top-k", scores.masked_fill(scores < 2, -INF))
    tap.observe("banned words", scores.masked_fill(scores > 2, -INF))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        tap.observe("mask", torch.full((4, 4), torch.finfo(dtype).min, dtype=dtype).triu(1))
    tap.observe("nothing left", torch.full((3,), -INF))
    assert titles(agent) == ["Inf in nothing left"]


def test_observed_values_close_to_overflow_are_anomalies(agent):
    tap.observe("fine", torch.tensor([30000.0]).half())
    tap.observe("a", torch.tensor([-60000.0]).half())
    tap.observe("b", torch.tensor([-448.0]).to(torch.float8_e4m3fn))
    assert titles(agent) == [
        "Close to float16 overflow in a",
        "Close to float8_e4m3fn overflow in b",
    ]


def test_statistics_are_chosen_by_name_and_an_unknown_one_warns_once_a_dtype(agent, caplog):
    for dtype in (np.float32, np.float32, np.int8):
        tap.observe("x", np.ones(2, dtype), statistics=["avg", "max", "median"])
    assert [set(summary.tensors["x"]) for summary in summaries(agent)] == [
        {"name", "dtype", "shape", "device", "mean", "max"}
    ] * 3
    assert caplog.text.count("unknown statistic 'median'") == 2
    assert tap.counters()["tensors.unknown_statistics"] == 3


def test_an_unreadable_tensor_is_counted_and_warns_once(agent, caplog):
    values = unreadable()
    for value in values * 2:
        tap.observe("x", value)
    assert tap.counters()["tensors.skipped"] == 2 * len(values)
    assert caplog.text.count("torch.complex64 tensor on cpu") == 1
    assert summaries(agent) == []
