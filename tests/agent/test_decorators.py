import asyncio
import contextlib
import contextvars
import gc
import inspect
import weakref

import pytest

import tensortap as tap
from tensortap import testing
from tensortap_proto import attributes as names


@pytest.fixture
def seen():
    with testing.record() as telemetry:
        yield telemetry


def current():
    header = tap.traceparent()
    return header and header.split("-")[2]


def test_a_decorated_function_keeps_its_kind_and_signature():
    def plain(a, b=1): ...
    async def coroutine(a, b=1): ...
    def generator(a, b=1):
        yield

    async def stream(a, b=1):
        yield

    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    for function in (plain, coroutine, generator, stream):
        wrapped = tap.event("op", "x")(function)
        assert [kind(wrapped) for kind in kinds] == [kind(function) for kind in kinds]
        assert inspect.signature(wrapped) == inspect.signature(function)


def test_a_generator_gets_what_is_sent_and_thrown_and_returns_its_value(seen):
    @tap.event("op", "echo")
    def echo(first):
        try:
            yield (yield first)
        except KeyError:
            yield "caught"
        return "done"

    generator = echo(1)
    assert [next(generator), generator.send(2), generator.throw(KeyError())] == [1, 2, "caught"]
    assert not seen.spans
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    assert seen.span("echo").error is None


def test_a_generators_events_are_current_in_it_and_never_in_its_consumer(seen):
    @tap.event("session", "stream", request_id="r1")
    def stream():
        with tap.event("op", "inner"):
            yield current()
            yield current()
        yield current()

    inside = []
    with tap.event("op", "consumer"):
        own = current()
        for span_id in stream():
            inside.append(span_id)
            assert current() == own
            tap.logger().warning("consuming")
    inner, outer = seen.span("inner"), seen.span("stream")
    assert inside == [inner.span_id, inner.span_id, outer.span_id]
    assert outer.parent_id == own
    assert [log.request_id for log in seen.logs] == [None] * 3
    assert current() is None


def test_a_generator_may_be_resumed_in_a_new_context_each_time(seen):
    @tap.event("session", "stream")
    def stream():
        with tap.event("op", "inner"):
            yield current()
        yield current()

    generator = stream()
    inside = [contextvars.copy_context().run(next, generator, None) for _ in range(3)]
    assert inside == [seen.span("inner").span_id, seen.span("stream").span_id, None]


def test_a_generator_shares_the_users_context_variables(seen):
    variable = contextvars.ContextVar("variable", default="outside")

    @contextlib.contextmanager
    @tap.event("op", "setting")
    def setting():
        token = variable.set("inside")
        yield
        variable.reset(token)

    with setting():
        assert variable.get() == "inside"
    assert variable.get() == "outside"


def test_closing_a_generator_cleans_up_inside_its_event_and_is_no_failure(seen):
    cleaned = []

    @tap.event("op", "stream")
    def stream():
        try:
            yield
        finally:
            cleaned.append(current())

    stream().close()
    generator = stream()
    next(generator)
    generator.close()
    assert cleaned == [seen.span("stream").span_id]
    assert not seen.errors


def test_an_exception_from_either_kind_of_generator_is_recorded_and_propagates(seen):
    @tap.event("op", "sync")
    def stream():
        yield
        raise ValueError("sync")

    @tap.event("op", "async")
    async def stream_async():
        yield
        raise ValueError("async")

    async def consume():
        return [item async for item in stream_async()]

    with pytest.raises(ValueError, match="sync"):
        list(stream())
    with pytest.raises(ValueError, match="async"):
        asyncio.run(consume())
    assert [span.error for span in seen.spans] == ["ValueError: sync", "ValueError: async"]
    assert len(seen.errors) == 2


def test_an_async_generator_gets_what_is_sent_and_thrown_and_is_closed_in_its_event(seen):
    cleaned = []

    @tap.event("op", "echo")
    async def echo(first):
        try:
            yield (yield first)
        except KeyError:
            yield "caught"
        finally:
            await asyncio.sleep(0)
            cleaned.append(current())

    async def consume():
        generator = echo(1)
        got = [await anext(generator), await generator.asend(2), await generator.athrow(KeyError())]
        assert current() is None
        await generator.aclose()
        return got

    assert asyncio.run(consume()) == [1, 2, "caught"]
    assert cleaned == [seen.span("echo").span_id]
    assert not seen.errors


def test_async_generators_keep_their_own_events_from_task_to_task(seen):
    @tap.event("session", "stream")
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield current()

    async def consume():
        generator, inside = stream(), set()
        while item := await asyncio.ensure_future(anext(generator, None)):
            inside.add(item)
            assert current() is None
        return inside

    async def serve():
        return await asyncio.gather(consume(), consume())

    assert sorted(map(list, asyncio.run(serve()))) == sorted([s.span_id] for s in seen.spans)


def test_the_loop_closes_an_abandoned_async_generator_once(seen):
    cleaned, abandoned = [], []

    @tap.event("op", "stream")
    async def stream():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def abandon():
        abandoned.extend(stream() for _ in range(8))
        for generator in abandoned:
            await anext(generator)

    asyncio.run(abandon())
    assert len(cleaned) == len(seen.spans) == 8
    assert not seen.errors


def test_a_suspended_generator_keeps_no_yielded_value_alive(seen):
    class Value:
        pass

    @tap.event("op", "sync")
    def stream():
        yield Value()

    @tap.event("op", "async")
    async def stream_async():
        yield Value()

    async def consume():
        one, other = stream(), stream_async()
        values = [weakref.ref(next(one)), weakref.ref(await anext(other))]
        gc.collect()
        return [value() for value in values]

    assert asyncio.run(consume()) == [None, None]


@pytest.mark.parametrize("form", ["block", "coroutine", "generator"])
def test_cancellation_ends_the_event_shows_on_it_propagates_and_is_no_error(seen, form):
    async def block():
        with tap.event("op", "waiting"):
            await asyncio.Event().wait()

    @tap.event("op", "waiting")
    async def coroutine():
        await asyncio.Event().wait()

    @tap.event("op", "waiting")
    async def stream():
        yield await asyncio.Event().wait()

    async def generator():
        await anext(stream())

    async def cancel():
        forms = {"block": block, "coroutine": coroutine, "generator": generator}
        task = asyncio.create_task(forms[form]())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel())
    span = seen.span("waiting")
    assert span.attributes[names.ERROR_TYPE].endswith("CancelledError")
    assert (span.error, span.events, seen.errors) == (None, (), [])


def test_a_decorated_generator_is_compiled_without_a_graph_break(seen):
    torch = pytest.importorskip("torch")

    @tap.event("op", "parts", device=True)
    def parts(x):
        yield x
        yield x * 2

    compiled = torch.compile(lambda x: sum(parts(x)), fullgraph=True, backend="eager")
    assert compiled(torch.ones(1)).tolist() == [3]
    assert not seen.spans


def test_static_and_class_methods_stay_what_they_are(seen):
    class Engine:
        @tap.event("op", "static")
        @staticmethod
        def double(x):
            return 2 * x

        @tap.event("op", "class")
        @classmethod
        def make(cls):
            yield cls

    assert (Engine().double(2), list(Engine().make())) == (4, [Engine])
    assert [span.name for span in seen.spans] == ["static", "class"]


def test_an_object_with_an_async_call_is_timed_until_it_finishes(seen):
    class Handler:
        async def __call__(self):
            await asyncio.sleep(0)
            raise KeyError("late")

    with pytest.raises(KeyError):
        asyncio.run(tap.event("session", "handle")(Handler())())
    assert seen.span("handle").error == "KeyError: 'late'"
