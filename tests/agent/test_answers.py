"""The numbers about one answer, and how they get into heartbeats."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensortap as tap
from tensortap import testing
from tensortap._base.guard import counters
from tensortap._base.host_copy import HostCopy
from tensortap._core.answers import Answer, ends_of, measure, spreads_of
from tensortap._core.outputs import outputs
from tensortap.engines.entropy import EntropySampler
from tensortap.engines.serving import ServedRequests
from tensortap_collector.analyze.outputs import Counts, OutputHealth
from tensortap_proto.request_records import Shape, Usage
from tests.support.answers import AND_AND, garbage, loop, prose

MODEL = ("llm", "1")
CHANCE = random.Random(0)
TABLE = [token for row in range(40) for token in (91, 1000 + row, 930, 15 + row % 10, 930, 198)]


@pytest.fixture
def watch():
    model = torch.nn.Linear(1, 1)
    model.generation_config = SimpleNamespace(pad_token_id=None, eos_token_id=[2, 3])
    with testing.record(), tap.watch(model, name="llm", version="1") as watch:
        yield watch


def health():
    assert tap.flush(30)
    return OutputHealth.of(outputs.describe().values())


@pytest.mark.parametrize(
    ("answer", "shape"),
    [
        (Answer(prose(CHANCE, 400)), Shape.VARIED),
        (Answer(TABLE), Shape.VARIED),
        (Answer(prose(CHANCE, 50) + [7, 8] * 40 + prose(CHANCE, 50)), Shape.VARIED),
        (Answer(garbage(CHANCE, 300, vocabulary=20)), Shape.VARIED),
        (Answer([]), Shape.SHORT),
        (Answer(garbage(CHANCE, 30)), Shape.SHORT),
        (Answer(loop(CHANCE)), Shape.LOOPED),
        (Answer([198] * 300), Shape.LOOPED),
        (Answer([13] * 300, text="\n" * 300), Shape.LOOPED),
        (Answer([13] * 300, text="." * 300), Shape.COLLAPSED),
        (Answer(AND_AND), Shape.COLLAPSED),
        (Answer([-100, 2**40] * 50), Shape.COLLAPSED),
        (Answer(CHANCE.choices([5, 6, 7], k=100)), Shape.COLLAPSED),
        (Answer(garbage(CHANCE, 64)), Shape.GARBLED),
        (Answer(garbage(CHANCE, 300, vocabulary=1000)), Shape.GARBLED),
    ],
)
def test_an_answer_has_its_shape(answer, shape):
    assert measure(answer)[:2] == (shape, False)


@pytest.mark.parametrize("period", [1, 2, 9, 60, 128])
def test_a_loop_has_its_length_and_period(period):
    length = max(3 * period, 50)
    run = (list(range(1000, 1000 + period)) * length)[:length]
    assert measure(Answer([5, 6, *run]))[2:4] == (length, period)


def test_answers_measure_the_same_together_as_alone():
    chance = random.Random(1)

    def tokens():
        length = chance.choice([0, 1, 31, 32, 48, 65, 200, 448, 1000])
        vocabulary = chance.choice([1, 5, 30, 199, 250, 32000, 2**32])
        return ends_of(chance.choice([prose(chance, length), garbage(chance, length, vocabulary)]))

    found = set()
    for size in [1, 2, 32] * 12:
        given = [Answer(tokens(), chance.choice([None, "a b", tokens()])) for _ in range(size)]
        together = list(map(measure, given, [""] * size, spreads_of(given)))
        assert together == list(map(measure, given))
        found.update(one.shape for one in together)
    assert found == set(Shape) - {Shape.UNKNOWN}


@pytest.mark.parametrize(
    ("asked", "reason", "is_excused"),
    [
        ({"prompt": prose(CHANCE, 300), "temperature": 1.0}, "length", False),
        ({"prompt": "Why is the sky blue?"}, "", False),
        ({"forced": True}, "", True),
        ({"temperature": 2.0}, "", True),
        ({"prompt": garbage(CHANCE, 200)}, "", True),
        ({"prompt": "hi " * 100}, "", True),
        ({}, "stop", True),
    ],
)
def test_what_a_client_asked_for_excuses_a_loop(asked, reason, is_excused):
    assert measure(Answer(AND_AND, **asked), reason).is_excused is is_excused


@pytest.mark.parametrize(
    ("length", "reason", "is_excused"),
    [(60, "stop", True), (60, "length", False), (400, "stop", False)],
)
def test_a_list_of_keywords_ends_and_garbage_does_not(length, reason, is_excused):
    assert measure(Answer(range(1000, 1000 + length)), reason)[:2] == (Shape.GARBLED, is_excused)


def test_a_models_end_token_excuses_a_row_of_zeros_but_pad_tokens_alone_are_a_collapse():
    model = torch.nn.Linear(1, 1)
    model.generation_config = SimpleNamespace(pad_token_id=0, eos_token_id=2)
    with testing.record(), tap.watch(model, name="padded") as watch:
        watch.output("zeros", [*AND_AND, 2])
        watch.output("nothing to say", [2] + [0] * 99)
        watch.output("pads", [0] * 100)
        assert health().counts == Counts(judged=2, collapsed=1)


def test_a_watch_takes_lists_arrays_and_tensors_as_they_were_at_the_call(watch):
    assert outputs.checks()[MODEL].reason == "watch.output() has been given no answer"
    kinds = [list(AND_AND), np.array(AND_AND), torch.tensor([AND_AND * 1000], dtype=torch.int32)]
    for number, tokens in enumerate(kinds):
        watch.output(number, tokens, finish_reason="length", entropy=torch.tensor(0.5 * number))
    kinds[0][:] = kinds[1][:] = range(300)
    watch.output("padded", [70, 71] + [2] * 300, drafted=8, accepted=6)
    found = health()
    assert not outputs.checks()[MODEL].reason
    assert found.counts == Counts(judged=4, collapsed=3)
    assert (found.cut_off_share, found.entropy, found.acceptance) == (0.75, 0.5, 0.75)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ("and, and", {}, "token_ids must be a list, array or tensor of ints, not str"),
        (None, {}, "not NoneType"),
        ([0.5], {}, "token_ids must hold ints, not float"),
        (torch.ones(3), {}, "token_ids must be ints"),
        (np.ones((2, 3), int), {}, "must be one sequence, and has the shape (2, 3)"),
        (torch.ones(3, dtype=int, device="meta"), {}, "on meta cannot be read with no wait"),
        ([1], {"prompt": ["a"]}, "prompt must hold ints, not str"),
        ([1], {"entropy": math.nan}, "entropy must be from 0"),
        ([1], {"drafted": 1, "accepted": 2}, "accepted cannot be more than drafted"),
    ],
)
def test_bad_input_is_named_in_a_warning(watch, caplog, tokens, options, message):
    watch.output("r", tokens, **options)
    health()
    assert message in caplog.text
    assert counters()["outputs.bad_arguments"] == 1


def test_an_answer_on_a_device_is_measured_once_it_has_arrived(watch, monkeypatch):
    watch.output("warm", [1])
    health()
    with monkeypatch.context() as patch:
        patch.setattr(HostCopy, "values", lambda _: None)
        watch.output("r", torch.tensor(AND_AND))
        outputs.tick()
        assert outputs.describe()[MODEL].answers == 1
    assert health().collapsed == 1


def test_a_front_end_without_a_watch_counts_a_retried_prompt_once():
    with testing.record():
        served = ServedRequests("engine")
        for number in range(30):
            served.begin(f"r{number}", model=MODEL)
            answer = Answer(AND_AND, prompt=[1, 2, number % 3])
            served.end(f"r{number}", Usage(finish_reason="length"), answer)
        assert (health().answers, health().counts) == (30, Counts(judged=3, collapsed=3))
        assert outputs.describe()[MODEL].examples == ["r27", "r28", "r29"]


def test_the_sampler_takes_turns_over_a_large_batch_and_skips_what_is_no_request():
    logits = torch.zeros(70, 16, dtype=torch.bfloat16)
    logits[:, 4:], logits[1] = -math.inf, math.nan
    ids, before = [None, *map(str, range(1, 66))], logits.clone()
    with testing.record():
        sampler = EntropySampler(MODEL)
        for _ in range(72):
            if sampler.is_due():
                sampler.sample(logits, ids)
        assert health().entropy == pytest.approx(math.log(4), abs=1e-3)
    assert outputs.describe()[MODEL].entropy_samples == 64
    torch.testing.assert_close(logits, before, equal_nan=True)
