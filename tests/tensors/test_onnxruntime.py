"""ONNX Runtime, with MiniLM and with small graphs that fail to order."""

import os
import queue
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

import tensortap as tap
from tensortap._core.agent import current as current_agent
from tensortap_proto import attributes as names
from tests.support.memory import is_freed
from tests.support.onnx_models import minilm, rows, save_graph, save_spoiled_minilm, tokens
from tests.support.otlp_sink import attributes
from tests.tensors.models import summaries, titles

ort = __import__("onnxruntime")  # after onnx_models has turned its telemetry off
RUN, CPU = "onnxruntime.run", "CPUExecutionProvider"


def one_thread():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return options


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(minilm(), one_thread())


@pytest.fixture
def small(tmp_path):
    return ort.InferenceSession(save_graph(tmp_path / "small.onnx"), one_thread())


def counted(sink):
    """The attributes of each failure that a collector would count."""
    assert tap.flush()
    events = [one for span in sink.spans for one in span.events if one.name == "exception"]
    found = map(attributes, events + [log for log in sink.logs if log.severity_number >= 17])
    return [one for one in found if not one.get(names.ERROR_ECHO)]


def children(sink, parent):
    return [span for span in sink.spans if span.parent_span_id == parent.span_id]


def test_the_registry_knows_outputs_and_providers_and_warns_of_a_fallback(agent):
    with pytest.warns(UserWarning, match="CUDA"):
        model = tap.models.load("minilm", minilm(), providers=[("CUDAExecutionProvider", {}), CPU])
    tap.models.unload("minilm")
    assert (model.outputs, model.providers) == (("last_hidden_state",), (CPU,))
    assert tap.flush()
    (warning,) = agent.logs
    assert f"could not use CUDAExecutionProvider and fell back to {CPU}" in str(warning.body)
    assert (warning.severity_text, attributes(warning)[names.MODEL_NAME]) == ("WARNING", "minilm")
    assert attributes(agent.span("model.load"))[names.MODEL_PROVIDERS] == [CPU]


@pytest.mark.parametrize(
    ("make", "code", "operator"),
    [
        (lambda path: None, "NO_SUCHFILE", None),
        (lambda path: path.write_text("not a model"), "INVALID_PROTOBUF", None),
        (lambda path: save_graph(path, [make_node("Foo", "x", "y", "n1")]), "INVALID_GRAPH", "Foo"),
    ],
)
@pytest.mark.parametrize("by_loader", [False, True])
def test_a_failed_load_has_a_status_and_leaves_nothing(
    agent, tmp_path, make, code, operator, by_loader
):
    make(path := tmp_path / "bad.onnx")
    with pytest.raises(Exception, match=code) as raised:
        tap.models.load("bad", (lambda: ort.InferenceSession(path)) if by_loader else path)
    assert raised.type.__module__.startswith("onnxruntime.")
    assert "bad" not in [model.name for model in tap.models.loaded()]
    (failure,) = counted(agent)
    assert (failure[names.STATUS_CODE], failure.get(names.STATUS_OPERATOR)) == (code, operator)


def test_each_run_is_a_span_and_a_step_and_closing_restores_the_session(agent, session):
    before, (expected,) = dict(vars(session)), session.run(None, tokens())
    with tap.watch(session, name="minilm", version="2"), tap.event("session", "request"):
        (first,) = session.run(None, tokens())
        (second,) = session.run(output_names=["last_hidden_state"], input_feed=tokens())
        kept = session.run
    kept(None, tokens())
    assert vars(session) == before
    np.testing.assert_array_equal([first, second], [expected] * 2)
    (window,) = summaries(agent)
    assert window.attributes[names.STEPS] == 2
    assert window.tensors["last_hidden_state"]["max"] == expected.max()
    assert window.tensors["last_hidden_state"]["shape"] == [1, 4, 384]
    runs = children(agent, agent.span("request"))
    assert runs == agent.named(RUN)
    assert [attributes(run)[names.MODEL_VERSION] for run in runs] == ["2", "2"]
    assert (agent.logs, tap.counters()) == ([], {})


def test_a_nan_is_blamed_on_its_request_and_its_first_chosen_value(agent, tmp_path):
    spoiled = ort.InferenceSession(save_spoiled_minilm(tmp_path / "m.onnx", 999), one_thread())
    seen, inputs = [], tokens([101, 7592, 102], [101, 999, 102])
    chosen = ["/encoder/layer.?/output/LayerNorm/Add_1_output_0"]
    for options in ({}, {"intermediates": chosen}):
        watch = tap.watch(spoiled, on_anomaly=seen.append, **options)
        with watch, watch.step(["good", "bad"]):
            assert len(spoiled.run(None, inputs)) == 1
    first = "/encoder/layer.0/output/LayerNorm/Add_1_output_0"
    assert titles(agent) == ["NaN in last_hidden_state", f"NaN in {first}"]
    assert [anomaly.request_ids for anomaly in seen] == [("bad",)] * 2


def test_no_value_of_a_healthy_minilm_raises_an_alarm(agent, session):
    random = np.random.default_rng(0)
    with tap.watch(session, intermediates="*", window=900):
        for number in range(24):
            ids = random.integers(1000, 30000, (1 + number % 3, 3 + number))
            ids[0, 3:] *= number % 2  # padding, every other time
            (watched,) = session.run(None, inputs := tokens(*ids))
    np.testing.assert_allclose(watched, session.run(None, inputs)[0], atol=1e-4)
    assert titles(agent) == []
    assert len(summaries(agent)[0].tensors) > 300
    assert tap.counters() == {}


def test_intermediates_work_with_bytes_and_with_external_data(agent, tmp_path):
    external = save_graph(tmp_path / "e.onnx", save_as_external_data=True, location="e.data")
    for source in (external, save_graph(tmp_path / "b.onnx").read_bytes()):
        made = ort.InferenceSession(source)
        with tap.watch(made, intermediates=["product", "log*"]):
            (z,) = made.run(["z"], rows(1, -1))
            with pytest.raises(Exception, match="Invalid output name"):
                made.run(["product"], rows(1))
        assert z[:, 0].tolist() == [-1, 1]
    assert titles(agent) == ["NaN in logarithm"] * 2


def test_a_shadow_session_does_not_give_its_weights_to_the_next_model_with_those_options(
    agent, tmp_path, capfd
):
    options = one_thread()
    for factor in (1, 5):
        (folder := tmp_path / str(factor)).mkdir()
        path = save_graph(folder / "m.onnx", save_as_external_data=True, location="weights")
        (np.eye(32, dtype=np.float32) * factor).tofile(folder / "weights")
        made = ort.InferenceSession(path, options)
        (plain,) = made.run(["y"], rows(2))
        with tap.watch(made, intermediates="product"):
            (watched,) = made.run(["y"], rows(2))
        assert [plain[0, 0], watched[0, 0]] == pytest.approx([np.log(2 * factor)] * 2)
    assert tap.flush()
    assert (agent.logs, capfd.readouterr().err) == ([], "")


def test_a_file_that_was_replaced_after_the_load_never_becomes_the_shadow(tmp_path):
    model = tap.models.load("m", save_graph(tmp_path / "m.onnx"))
    save_graph(tmp_path / "m.onnx", unused=True)
    with pytest.raises(ValueError, match="has changed"):
        tap.watch(model, intermediates="product")
    tap.models.unload("m")


def test_a_run_goes_to_the_session_when_its_shadows_provider_fails(agent, small, monkeypatch):
    def fail(*arguments):
        raise ort.capi._pybind_state.EPFail("the device was lost")

    with tap.watch(small, intermediates="product"):
        monkeypatch.setattr(ort.InferenceSession, "run", fail)  # The watch has the session's own.
        (z,) = small.run(["z"], rows(2))
    assert z[0, 0] == -2
    assert counted(agent) == []


def test_intermediates_of_a_model_in_ort_format_are_refused(tmp_path):
    options, path = one_thread(), tmp_path / "small.ort"
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    ort.InferenceSession(save_graph(tmp_path / "small.onnx"), options)
    for source in (path, path.read_bytes()):
        with pytest.raises(ValueError, match="not in ORT format"):
            tap.watch(ort.InferenceSession(source), intermediates="product")


@pytest.mark.parametrize("providers", [[None], [(CPU,)], [[CPU, {}]], {CPU: {}}, iter([CPU])])
def test_a_malformed_provider_list_is_refused(tmp_path, providers):
    with pytest.raises(TypeError, match="providers must be a list"):
        tap.models.load("m", save_graph(tmp_path / "m.onnx"), providers=providers)


def test_a_bad_choice_is_refused_and_leaves_the_session_alone(small, tmp_path):
    with pytest.raises(ValueError, match="no value matches 'prodcut'; names look like product"):
        tap.watch(small, intermediates="prodcut")
    with pytest.raises(TypeError, match="a session takes intermediates"):
        tap.watch(small, leaves=True)
    assert "run" not in vars(small)
    with tap.watch(small) as watch:
        with pytest.raises(ValueError, match="from 1 to 100"):
            watch.profile(runs=101)
        save_graph(tmp_path / "small.onnx", unused=True)
        with pytest.raises(ValueError, match="has changed"):
            watch.profile()


def test_every_way_to_run_has_a_span_and_is_checked(agent, tmp_path):
    options, seen, answers = ort.SessionOptions(), [], queue.Queue()
    options.intra_op_num_threads = 2  # run_async needs a pool
    made = ort.InferenceSession(save_graph(tmp_path / "m.onnx"), options)
    bad = rows(1, -1)
    binding = made.io_binding()
    binding.bind_cpu_input("x", bad["x"])
    binding.bind_output("z")
    binding.bind_output("y")
    with tap.watch(made, on_anomaly=seen.append) as watch:
        for run in (
            lambda: made.run_with_iobinding(binding),
            lambda: made.run_with_ort_values(
                ["y"], {"x": ort.OrtValue.ortvalue_from_numpy(bad["x"])}
            ),
            lambda: made.run_async(None, bad, lambda *answer: answers.put(answer), "mine"),
        ):
            with watch.step(["good", "bad"]):
                run()
        assert answers.get(timeout=20)[1:] == ("mine", "")
    assert titles(agent) == ["NaN in y"] * 3
    assert [anomaly.request_ids for anomaly in seen] == [("bad",)] * 3
    assert len(agent.named(RUN)) == 3


def test_two_watches_share_each_runs_span_and_close_in_any_order(agent, small):
    first, second = tap.watch(small), tap.watch(small, name="inner", intermediates="logarithm")
    small.run(None, rows(-1))
    first.close()
    small.run(None, rows(-1))
    second.close()
    assert sorted(titles(agent)) == ["NaN in logarithm", "NaN in logarithm", "NaN in y"]
    assert len(agent.named(RUN)) == 2
    assert "run" not in vars(small)


def test_a_watch_does_not_keep_its_session_alive(agent, tmp_path):
    made = ort.InferenceSession(save_graph(tmp_path / "m.onnx"))
    with tap.watch(made):
        made.run(None, rows(1))
        alive = weakref.ref(made)
        del made
        assert is_freed(alive)


def test_profiled_runs_have_their_own_nodes_under_them(agent, session, tmp_path, monkeypatch):
    def serve(length):
        with tap.event("session", str(length)):
            session.run(None, tokens([101] * length))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with tap.watch(session, name="minilm") as watch:
        serve(2)
        watch.profile(runs=2)
        for length in (3, 4, 5):
            serve(length)
        assert os.listdir(tmp_path) == []
        watch.profile(runs=50)  # which closing cuts short
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(serve, range(6, 12)))
    assert tap.flush()
    profiled = []
    for length in range(2, 12):
        (run,) = children(agent, agent.span(str(length)))
        if nodes := children(agent, run):
            profiled.append(length)
            (lookup,) = (one for one in nodes if one.name == "/embeddings/word_embeddings/Gather")
            assert f"1,{length}]" in str(attributes(lookup)).replace(" ", "")
            assert attributes(lookup)[names.MODEL_NAME] == "minilm"
            assert len(nodes) == len({node.name for node in nodes}) > 100
            assert run.start_time_unix_nano < lookup.start_time_unix_nano < run.end_time_unix_nano
    assert profiled[:2] == [3, 4]
    assert profiled[2] >= 6
    assert not session.get_session_options().enable_profiling
    assert os.listdir(tmp_path) == []


def test_native_logs_keep_severity_category_log_id_and_location(agent, tmp_path, capfd):
    options = one_thread()
    options.logid = "worker-0"
    path = save_graph(tmp_path / "m.onnx", unused=True)
    tap.models.load("m", path, session_options=options)
    tap.models.unload("m")
    assert tap.flush()
    (log,) = agent.logs
    found = attributes(log)
    assert "Removing initializer 'unused'" in log.body.string_value
    assert (log.severity_text, found[names.CATEGORY]) == ("WARNING", "onnxruntime")
    assert (found[names.LOG_ID], found[names.CODE_FILE]) == ("worker-0", "graph.cc")
    assert found[names.CODE_LINE] > 0
    assert capfd.readouterr().err == ""
    ort.InferenceSession(path)
    assert "Removing initializer" in capfd.readouterr().err


def test_without_an_agent_native_logs_still_reach_stderr(tmp_path, capfd):
    tap.models.load("m", save_graph(tmp_path / "m.onnx", unused=True))
    tap.models.unload("m")
    assert "Removing initializer" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "code", "fields"),
    [
        (
            tokens([101, 99999]),
            "INVALID_ARGUMENT",
            {"STATUS_NODE_NAME": "/embeddings/word_embeddings/Gather", "STATUS_OPERATOR": "Gather"},
        ),
        (tokens([101] * 600), "FAIL", {"STATUS_NODE_NAME": "/embeddings/Add_1"}),
        (
            tokens() | {"input_ids": np.array([1])},
            "INVALID_ARGUMENT",
            {"STATUS_INPUT_NAME": "input_ids"},
        ),
        ({}, "INVALID_ARGUMENT", {"STATUS_INPUT_NAME": "input_ids"}),
    ],
)
def test_an_exception_is_unchanged_has_a_status_and_counts_once(
    agent, session, inputs, code, fields
):
    with pytest.raises(Exception, match=r"ONNXRuntimeError|missing") as plain:
        session.run(None, inputs)
    with tap.watch(session), pytest.raises(plain.type) as raised, tap.event("session", "request"):
        session.run(None, inputs)
    tap.capture_exception(raised.value)
    assert (raised.type, raised.value.args) == (plain.type, plain.value.args)
    (failure,) = counted(agent)
    assert failure[names.STATUS_CODE] == code
    assert {field: failure[getattr(names, field)] for field in fields} == fields
    logged = [log for log in agent.logs if attributes(log).get(names.CATEGORY) == "onnxruntime"]
    assert len(logged) == ("STATUS_NODE_NAME" in fields)


def test_failures_of_bound_and_asynchronous_runs_count_once_too(agent):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    made, inputs = ort.InferenceSession(minilm(), options), tokens([101, 99999])
    binding = made.io_binding()
    binding.bind_output("last_hidden_state")
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    with tap.watch(made):
        with pytest.raises(Exception, match="out of data bounds"):
            made.run_with_iobinding(binding)
        made.run_async(None, inputs, lambda *answer: answers.put(answer), None)
        assert "out of data bounds" in answers.get(timeout=20)[2]
    assert [failure[names.STATUS_OPERATOR] for failure in counted(agent)] == ["Gather"] * 2


def test_a_provider_that_fails_in_a_run_is_a_warning(agent, small):
    class FailingProvider:
        def __getattr__(self, name, real=small._sess):
            return getattr(real, name)

        def run(self, *arguments):
            raise ort.capi._pybind_state.EPFail("the device was lost")

    small._sess, small._providers = FailingProvider(), ["CUDAExecutionProvider", CPU]
    with tap.watch(small):
        assert len(small.run(None, rows(1))) == 2
        assert tap.models.get("small").providers == (CPU,)
    assert tap.flush()
    assert ["could not use CUDA" in log.body.string_value for log in agent.logs] == [True]


def test_an_asynchronous_run_in_a_step_counts_once_for_its_requests(agent, monkeypatch):
    options, answers, steps = ort.SessionOptions(), queue.Queue(), []
    options.intra_op_num_threads = 2
    made = ort.InferenceSession(minilm(), options)
    monkeypatch.setattr(current_agent().requests, "add_step", steps.append)
    with tap.watch(made) as watch:
        with watch.step(["a"]):
            made.run_async(None, tokens([101, 102]), lambda *answer: answers.put(answer), None)
        assert not answers.get(timeout=20)[2]
    assert [step.request_ids for step in steps] == [("a",)]


def test_a_bad_input_is_named_and_not_the_output_that_it_spoils(agent, small):
    with tap.watch(small):
        small.run(None, rows(1, np.nan))
    assert titles(agent) == ["NaN in input.x"]
