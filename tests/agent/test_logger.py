import io
import os
import pty
import re
import sys
import tty

import pytest

import tensortap as tap
from tensortap._base import context
from tensortap._base.records import Severity
from tensortap.logs.emit import Location, log_native
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

LEVELS = ["verbose", "info", "warning", "error", "fatal"]


def delivered(sink):
    assert tap.flush(20)
    return sorted(sink.logs, key=lambda log: log.time_unix_nano)


def messages(sink):
    return [log.body.string_value for log in delivered(sink)]


def threshold(category):
    return next((level for level in LEVELS if tap.logger(category).is_enabled(level)), None)


@pytest.mark.parametrize("category", [None, "scheduler"])
@pytest.mark.parametrize("lowest", [None, *LEVELS])
def test_records_arrive_from_the_threshold_up_which_is_warning_by_default(agent, category, lowest):
    log = tap.logger(category)
    tap.logs.configure(level=lowest)
    for level in LEVELS:
        getattr(log, level)("%s!", level)
    expected = LEVELS[LEVELS.index(lowest or "warning") :]
    assert messages(agent) == [f"{level}!" for level in expected]
    assert [log.severity_text.lower() for log in delivered(agent)] == expected
    assert {attributes(log).get(names.CATEGORY) for log in agent.logs} == {category}


def test_the_narrowest_rule_wins_in_any_order(agent):
    tap.logs.configure("kv.cache", level="error")
    tap.logs.configure("kv.*", level="verbose")
    tap.logs.configure("kv.pool.*", level="info")
    tap.logs.configure("a[0]", level="fatal")
    expected = {
        "kv.cache": "error",
        "kv": "verbose",
        "kv.x.y": "verbose",
        "kv.pool.gpu": "info",
        "kvx": "warning",
        "a[0]": "fatal",
        "a0": "warning",
        None: "warning",
    }
    assert {category: threshold(category) for category in expected} == expected


def test_a_partial_update_inherits_the_configured_default_and_keeps_earlier_options(capsys):
    tap.logs.configure(sinks="console", timestamp=False)
    tap.logs.configure("kv", level="info")
    tap.logs.configure("kv", location=True)
    tap.logger("kv").info("evicted")
    tap.logger("other").info("hidden")
    assert re.fullmatch(r"INFO    \[kv\] \S*test_logger.py:\d+ evicted\n", capsys.readouterr().err)


def test_a_star_resets_every_category_and_the_default_alone_does_not(sink, monkeypatch):
    monkeypatch.setenv("TENSORTAP_LOG_LEVEL", "net=fatal")
    tap.init(endpoint=sink.endpoint)
    tap.logs.configure("kv.*", level="verbose")
    tap.logs.configure(level="error")
    assert [threshold(name) for name in ("kv.a", "net", "x")] == ["verbose", "fatal", "error"]
    tap.logs.configure("*", level="info")
    assert [threshold(name) for name in ("kv.a", "net", "x")] == ["info"] * 3
    tap.shutdown()


def test_code_beats_the_environment_and_outlives_init(sink, monkeypatch):
    monkeypatch.setenv("TENSORTAP_LOG_LEVEL", " INFO, kv.* = debug, net=error,")
    early = tap.logger("kv.cache")
    tap.logs.configure("net", level="fatal")
    tap.init(endpoint=sink.endpoint)
    early.verbose("made before init")
    assert [threshold(name) for name in ("x", "net")] == ["info", "fatal"]
    assert messages(sink) == ["made before init"]

    tap.logs.configure(level="verbose")
    tap.init(endpoint=sink.endpoint, log_level="error")
    assert [threshold(name) for name in ("x", "kv.a", "net")] == ["error", "verbose", "fatal"]
    tap.shutdown()


def test_the_environment_chooses_the_default_sinks(sink, monkeypatch, capsys):
    monkeypatch.setenv("TENSORTAP_LOG_SINKS", "console, collector")
    tap.init(endpoint=sink.endpoint)
    tap.logger().warning("both")
    assert messages(sink) == ["both"]
    assert capsys.readouterr().err.endswith(" both\n")
    tap.shutdown()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TENSORTAP_LOG_LEVEL", "info,kv=loud"),
        ("TENSORTAP_LOG_SINKS", "none,console"),
        ("TENSORTAP_CAPTURE_LOGGING", "perhaps"),
    ],
)
def test_a_bad_variable_is_named(sink, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        tap.init(endpoint=sink.endpoint)


@pytest.mark.parametrize("options", [{"level": "loud"}, {"sinks": ["file"]}, {"sinks": 3}])
def test_a_bad_option_is_named_and_changes_nothing(agent, options):
    tap.logs.configure("kv", level="info")
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        tap.logs.configure("*", **options)
    assert threshold("kv") == "info"


def test_each_category_goes_only_to_its_sinks(agent, capsys):
    for sinks in ("console", "none", ["collector", "console"], "collector"):
        tap.logs.configure(str(sinks), sinks=sinks)
        tap.logger(str(sinks)).fatal("to %s", sinks)
    assert messages(agent) == ["to ['collector', 'console']", "to collector"]
    printed = re.findall(
        r"(?m)^\d{4}-\d\d-\d\d [\d:.]{12} FATAL .* to (.*)$", capsys.readouterr().err
    )
    assert printed == ["console", "['collector', 'console']"]


def test_an_exception_that_was_only_printed_still_counts_when_it_is_captured(agent, capsys):
    tap.logs.configure("quiet", sinks="console")
    error = ValueError("bad")
    tap.logger("quiet").error("failed", exc_info=error)
    tap.capture_exception(error)
    (log,) = delivered(agent)
    assert names.ERROR_ECHO not in attributes(log)
    assert capsys.readouterr().err.endswith("failed\n    ValueError: bad\n")


def test_a_location_is_always_there_from_warning_up_and_has_no_build_path(agent):
    tap.logs.configure(level="info", location=False)
    tap.logs.configure("located", location=True)
    tap.logger().info("no")
    tap.logger("located").info("yes")
    tap.logger().warning("yes")
    line = sys._getframe().f_lineno - 1
    plain, located, warning = map(attributes, delivered(agent))
    assert names.CODE_FILE not in plain
    assert located[names.CODE_FILE] == warning[names.CODE_FILE]
    assert __file__.endswith("/" + warning[names.CODE_FILE])
    assert warning[names.CODE_LINE] == line


def test_a_native_line_keeps_its_text_and_obeys_its_category(agent):
    where = Location("/build/src/core/executor.cc", 12, "Run")
    log_native(Severity.INFO, "hidden", category="ort")
    log_native(
        Severity.ERROR, "100%d", category="ort", location=where, attributes={"id": 1}, echo=True
    )
    assert messages(agent) == ["100%d"]
    assert attributes(agent.logs[0]) == {
        "id": 1,
        names.ERROR_ECHO: True,
        names.CATEGORY: "ort",
        names.CODE_FILE: "executor.cc",
        names.CODE_LINE: 12,
        names.CODE_FUNCTION: "Run",
    }


def test_a_bound_logger_carries_its_request_and_leaves_its_parent_alone(agent):
    log = tap.logger("api")
    bound = log.bind(request_id="r1", user="a").bind(user="b")
    with tap.event("session", "other", request_id="r0"):
        bound.warning("bound")
    bound.warning("given", request_id="r2")
    log.warning("free")
    found = [attributes(log) for log in delivered(agent)]
    assert [(each.get(names.REQUEST_ID), each.get("user")) for each in found] == [
        ("r1", "b"),
        ("r2", "b"),
        (None, None),
    ]


def test_logs_and_errors_under_a_model_carry_its_name_and_version(agent):
    token = context.model.set(("gpt2", "7"))
    tap.logger().warning("slow")
    tap.capture_exception(ValueError())
    tap.Status("FAIL").report()
    context.model.reset(token)
    tap.logger().warning("outside")
    found = [attributes(log) for log in delivered(agent)]
    models = [(each.get(names.MODEL_NAME), each.get(names.MODEL_VERSION)) for each in found]
    assert models == [("gpt2", "7")] * 3 + [(None, None)]


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(monkeypatch, no_color, coloured):
    monkeypatch.setenv("NO_COLOR", no_color)
    tap.logs.configure(sinks="console")
    screen, device = pty.openpty()
    tty.setraw(device)
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        tap.logger().error("boom")
        shown = os.read(screen, 4096)
    os.close(screen)
    assert shown.endswith(b" boom\n")
    assert (b"\x1b[31mERROR" in shown) == (b"\x1b" in shown) == coloured


def test_the_console_passes_on_no_control_character_and_no_forged_line(capsys):
    tap.logs.configure(sinks="console", timestamp=False)
    nasty = "é\x1b[2J\x9b\r\u202e\ud800\nERROR   forged"
    tap.logger(nasty).error(nasty, exc_info=ValueError(nasty), attributes={nasty: nasty})
    first, *rest = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert first == r"ERROR   [é\x1b[2J\x9b\r\u202e\ud800"
    assert len(rest) == 6
    assert all(line.isprintable() and line.startswith("    ") for line in rest)


def test_a_closed_console_costs_only_its_own_line(agent, monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed)
    tap.logs.configure(sinks="console,collector")
    tap.logger().warning("kept")
    assert messages(agent) == ["kept"]
    assert tap.counters() == {"logs.unprinted": 1}


def test_a_disabled_call_never_looks_at_its_arguments(agent):
    looked = []

    class Costly:
        def __str__(self):
            looked.append(self)
            return ""

    tap.logger().info("%s", Costly(), detail=Costly())
    assert not looked
    assert messages(agent) == []


def test_a_new_threshold_neither_recompiles_nor_breaks_compiled_code(agent):
    torch = pytest.importorskip("torch")
    log, graphs = tap.logger("model"), []
    info = log.info

    def forward(x):
        log.verbose("at %s", x, layer=1)
        info("traced")
        log.warning("traced", exc_info=True)
        log.bind(request_id="r1").error("traced")
        log.fatal("traced")
        return x + log.is_enabled("verbose") + 1

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(forward, fullgraph=True, backend=backend)
    for level in ("warning", *LEVELS, "warning"):
        tap.logs.configure("model", level=level)
        assert compiled(torch.ones(1)).tolist() == [2]
    assert len(graphs) == 1
    log.warning("eager")
    assert [record.body.string_value for record in delivered(agent)] == ["eager"]
