"""The model registry."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensortap as tap
from tensortap_proto import attributes as names
from tests.support.memory import is_freed
from tests.support.otlp_sink import attributes
from tests.tensors.models import batch, hooks_on, net, summaries


@pytest.fixture(autouse=True)
def _empty_registry():
    if tap.models.loaded():  # Other tests left them watched. With torch, a collection is slow.
        gc.collect()
    yield
    for model in tap.models.loaded():
        tap.models.unload(model.name, model.version)


def listed():
    return [(model.name, model.version) for model in tap.models.loaded()]


def named_in(record):
    return attributes(record).get(names.MODEL_NAME), attributes(record).get(names.MODEL_VERSION)


def inventory(sink):
    assert tap.flush()
    return [event.name for event in sink.named(names.INVENTORY_SPAN)[-1].events]


def test_a_model_is_loaded_found_listed_and_unloaded(agent):
    model = tap.models.load("m", lambda: "weights", version=7)
    assert model is tap.models.get("m") is tap.models.get("m", "7")
    assert (model.instance, listed(), inventory(agent)) == ("weights", [("m", "7")], ["m"])
    tap.models.unload("m")
    assert listed() == inventory(agent) == []
    assert named_in(agent.span("model.load")) == named_in(agent.span("model.unload")) == ("m", "7")


def test_duplicate_unknown_and_ambiguous_models_get_clear_errors():
    for version in "12":
        tap.models.load("m", object, version=version)
    with pytest.raises(tap.models.DuplicateModelError, match="'m' version '1' is already loaded"):
        tap.models.load("m", pytest.fail, version="1")
    for call in (tap.models.get, tap.models.unload):
        with pytest.raises(tap.models.UnknownModelError, match="no model 'n'; loaded: 'm' version"):
            call("n")
        with pytest.raises(tap.models.UnknownModelError, match="no model 'm' version '3'"):
            call("m", "3")
        with pytest.raises(tap.models.UnknownModelError, match="say which version"):
            call("m")
    assert listed() == [("m", "1"), ("m", "2")]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (7, {}, "a path or a function"),
        (lambda: None, {}, "returned None"),
        (object, {"providers": ["CPUExecutionProvider"]}, "for a file"),
        (asyncio.sleep, {}, "plain function"),
        (lambda: asyncio.sleep(0), {}, "plain function"),
        (torch.nn.ReLU(), {}, "pass lambda: module"),
    ],
)
def test_a_bad_source_is_refused(source, options, message):
    with pytest.raises(TypeError, match=message):
        tap.models.load("m", source, **options)
    assert listed() == []


def test_a_failed_load_leaves_only_its_failed_span(agent):
    with pytest.raises(ZeroDivisionError):
        tap.models.load("m", lambda: 1 / 0, version="1")
    assert listed() == []
    assert tap.flush()
    (span,) = agent.spans
    assert (span.name, named_in(span)) == ("model.load", ("m", "1"))
    assert "ZeroDivisionError" in span.status.message
    tap.models.load("m", object, version="1")


def test_a_slow_load_blocks_no_other_model_and_its_rival_fails():
    started, finish = threading.Event(), threading.Event()

    def slow():
        started.set()
        return finish.wait(30)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(tap.models.load, "slow", slow)
        assert started.wait(30)
        tap.models.load("quick", object)
        assert listed() == [("quick", None)]
        tap.models.unload("quick")
        with pytest.raises(tap.models.DuplicateModelError, match="being loaded"):
            tap.models.load("slow", pytest.fail)
        finish.set()
    assert first.result() is tap.models.get("slow")


def test_of_racing_loads_and_unloads_one_succeeds():
    together = threading.Barrier(8)

    def race(call, *arguments):
        together.wait()
        call("m", *arguments)

    with ThreadPoolExecutor(8) as pool:
        for call in [(tap.models.load, object), (tap.models.unload,)] * 10:
            errors = [one.exception() for one in [pool.submit(race, *call) for _ in range(8)]]
            assert errors.count(None) == 1


def test_all_that_is_recorded_in_a_models_scope_names_it(agent):
    outer, inner = tap.models.load("a", object, version="1"), tap.models.load("b", object)
    with outer:
        with inner, tap.event("op", "nested"):
            pass
        with tap.event("op", "inside"):
            tap.logger().warning("careful")
            tap.capture_exception(ValueError("bad"))
            tap.observe("x", np.ones(3))
    tap.begin("op", "after").end()
    assert tap.flush()
    records = [agent.span("inside"), agent.span("tensor.stats"), *agent.logs]
    assert list(map(named_in, records)) == [("a", "1")] * 4
    assert named_in(agent.span("nested")) == ("b", None)
    assert named_in(agent.span("after")) == (None, None)


def test_tasks_can_be_in_one_models_scope_at_once(agent):
    shared = tap.models.load("shared", object)

    async def serve(name):
        with tap.models.load(name, object):
            with shared:
                await asyncio.sleep(0)
            tap.begin("op", name).end()

    async def both():
        await asyncio.gather(serve("a"), serve("b"))

    asyncio.run(both())
    assert tap.flush()
    assert [named_in(agent.span(name))[0] for name in "ab"] == ["a", "b"]


def test_a_watch_registers_its_model_weakly_until_it_closes(agent):
    module = net()
    with tap.watch(module, name="m", version="2"):
        assert tap.models.get("m").instance is module
        assert tap.models.get("m").providers == ("cpu",)
    assert listed() == []
    watch = tap.watch(module)
    assert inventory(agent) == ["Net"]
    del module
    gc.collect()
    assert listed() == inventory(agent) == []
    watch.close()


@pytest.mark.parametrize("pick", [lambda model: model, lambda model: model.instance])
def test_watching_a_loaded_model_takes_its_name_and_leaves_it_loaded(agent, pick):
    model = tap.models.load("m", net, version="3")
    with tap.watch(pick(model)):
        model.instance(batch())
        assert tap.models.loaded() == [model]
    assert tap.models.loaded() == [model]
    assert named_in(summaries(agent)[0].span) == ("m", "3")


@pytest.mark.usefixtures("_no_collections")
def test_unloading_closes_a_models_watches_and_frees_it(agent):
    module = tap.models.load("m", net).instance
    tap.watch(module)
    tap.models.unload("m")
    assert (hooks_on(module), listed()) == (0, [])
    alive = weakref.ref(module)
    del module
    assert is_freed(alive, collect=False)


@pytest.mark.parametrize("same", [False, True])
def test_two_watches_can_share_a_name(agent, same):
    one = net()
    other = one if same else net()
    first, second = tap.watch(one), tap.watch(other)
    one(batch())
    first.close()
    assert listed() == [("Net", None)]
    other(batch())
    second.close()
    assert listed() == []
    assert sum(found.attributes[names.STEPS] for found in summaries(agent)) == 2 + same
    assert tap.counters() == {}


def test_a_watchs_steps_are_its_models_scope(agent):
    module = net()
    module.head.register_forward_hook(lambda *_: tap.begin("op", "head").end())
    with tap.watch(module, name="m", version="1") as watch:
        module(batch())
        with watch.step():
            tap.begin("op", "sample").end()
        tap.begin("op", "after").end()
    assert tap.flush()
    found = [named_in(agent.span(name)) for name in ("head", "sample", "after")]
    assert found == [("m", "1"), ("m", "1"), (None, None)]


def test_an_interrupted_call_does_not_keep_its_scope(agent):
    def interrupt(*_):
        handle.remove()
        raise KeyboardInterrupt

    outer, inner = torch.nn.Identity(), net()
    handle = inner.head.register_forward_hook(interrupt)
    with tap.watch(outer, name="outer") as watch, tap.watch(inner, name="inner"):
        with pytest.raises(KeyboardInterrupt), watch.step():
            inner(batch())
        tap.begin("op", "after").end()
        inner(batch())
        tap.begin("op", "after").end()
    assert tap.flush()
    assert list(map(named_in, agent.named("after"))) == [(None, None)] * 2


def test_an_idle_worker_repeats_what_it_loaded_before_init(sink, monkeypatch):
    monkeypatch.setattr(names, "INVENTORY_SECONDS", 0)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    tap.models.load("m", object)
    tap.init(endpoint=sink.endpoint)
    sink.wait_for(lambda: len(sink.spans) >= 2)
    assert [[event.name for event in span.events] for span in sink.spans[:2]] == [["m"], ["m"]]
    tap.shutdown()
