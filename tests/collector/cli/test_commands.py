"""The command line, against a real collector."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import pytest
import typer
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_collector.cli.client import Api
from tensortap_collector.cli.environment import missing_packages
from tensortap_collector.cli.failure import Exit, Failure
from tensortap_collector.cli.logs import Follower
from tensortap_proto import __version__
from tests.collector.cli.telemetry import (
    HOSTILE,
    HOSTILE_TRACE,
    LAYER,
    LOOP_TRACE,
    NOISE,
    NOW,
    TRACE,
    fill,
    record,
    send,
)
from tests.support.collector import clean_environment, running_collector

NARROW_TERMINAL = {"TTY_COMPATIBLE": "1", "COLUMNS": "80", "TERM": "xterm"}


@pytest.fixture(scope="module")
def collector():
    with running_collector() as collector:
        fill(collector)
        yield collector


@pytest.fixture
def cli(collector):
    def run(*arguments, status=0, env=None):
        piped = {"TTY_COMPATIBLE": "0", "TENSORTAP_URL": collector.url}
        result = CliRunner().invoke(app, arguments, env=piped | (env or {}), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def without_styles(output):
    return re.sub(r"\x1b\[[0-9;]*m", "", output)


def issue_id(collector, service, kind):
    issues = collector.api("issues", service=service)["issues"]
    return next(issue["id"] for issue in issues if issue["kind"] == kind)


def test_version_needs_no_collector(cli):
    assert cli("--version").stdout == f"tensortap {__version__}\n"


@pytest.mark.parametrize("name", [command.name for command in app.registered_commands])
def test_every_command_has_examples(cli, name):
    assert re.search(rf"Examples:\n +tensortap {name}", cli(name, "--help").stdout)


def test_the_examples_use_options_that_exist():
    group = typer.main.get_command(app)
    for name, command in group.commands.items():
        for line in re.findall(r"tensortap (.*?)(?: [>|].*)?$", command.epilog or "", re.M):
            named, *arguments = shlex.split(line)
            group.commands[named].make_context(name, arguments)  # It parses, and runs nothing.


def test_every_command_that_asks_the_collector_can_print_json():
    for command in typer.main.get_command(app).commands.values():
        flags = {flag for option in command.params for flag in option.opts}
        assert "--json" in flags or "--url" not in flags, command.name


def test_status_shows_the_totals(cli, collector):
    assert re.search(rf"logs +{collector.api('status')['stored']['logs']:,}", cli("status").stdout)
    assert json.loads(cli("status", "--json").stdout)["stored"] == collector.api("status")["stored"]


def test_json_is_the_answer_of_the_api(cli, collector):
    one = issue_id(collector, "llm", "tensor")
    for command in (["issues"], ["issues", one], ["tensors"]):
        assert json.loads(cli(*command, "--json").stdout) == collector.api("/".join(command))
    assert json.loads(cli("trace", TRACE, "--json").stdout) == collector.api(f"traces/{TRACE}")


def test_in_a_pipe_an_issue_is_one_line(cli, collector):
    _header, *rows = cli("issues", "--service", "llm").stdout.splitlines()
    (row,) = [row for row in rows if row.endswith(f"NaN in {LAYER}")]
    assert len(rows) == 2
    assert row.split()[:5] == [issue_id(collector, "llm", "tensor"), "llm", "open", "1", "1"]


def test_a_tensor_issue_shows_the_layers_the_request_and_the_trace(cli, collector):
    shown = cli("issues", issue_id(collector, "llm", "tensor")).stdout
    for pattern in (r"embed +-1\.5 +2\.5", rf"> {LAYER} .* 3,072 NaN", "requests +r-41", TRACE):
        assert re.search(pattern, shown)
    assert re.search(r"worker +w1 \(1\)", shown)


def test_an_error_issue_shows_its_stack(cli, collector):
    assert (
        '\n  File "serve.py", line 9\n' in cli("issues", issue_id(collector, "llm", "error")).stdout
    )


def test_the_start_of_an_id_names_its_issue(cli, collector):
    whole = issue_id(collector, "llm", "error")
    for start in (whole[:6], whole[:15].upper()):
        assert json.loads(cli("issues", start, "--json").stdout)["id"] == whole
    assert cli("reopen", whole[:6]).stdout.startswith(f"{whole} is open")


def test_logs_end_with_the_newest_and_can_be_filtered(cli):
    def messages(*filters):
        rows = cli("logs", "--service", "llm", *filters).stdout.splitlines()[1:]
        return [row.split()[-1] for row in rows]

    assert messages() == ["first", "second"]
    assert messages("--severity", "warning") == ["second"]
    assert messages("--text", "FIRST", "--since", "1h") == ["first"]


@pytest.fixture
def far_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-9")
        time.tzset()
        yield
    time.tzset()


def test_since_takes_ages_and_the_local_times_that_tables_show(cli, far_east):
    def shown(since):
        return bool(cli("logs", "--service", "llm", "--since", since).stdout)

    before, after = (time.localtime(NOW / 1e9 + offset) for offset in (-2, 2))
    assert all(map(shown, ["1h30m", "2w", "0.5d", time.strftime("%F %T", before)]))
    assert not any(map(shown, ["30s", time.strftime("%F %T", after)]))
    if before.tm_mday == time.localtime().tm_mday:
        assert shown(time.strftime("%T", before))
        assert not shown(time.strftime("%T", after))


@pytest.mark.parametrize("name", ["workers", "models"])
def test_since_keeps_what_was_seen_lately(cli, name):
    assert json.loads(cli(name, "--since", "1h", "--json").stdout)[name]
    assert json.loads(cli(name, "--since", "2100-01-01", "--json").stdout)[name] == []


def fresh(message, *, age=0):
    return record(message) | {"timeUnixNano": time.time_ns() - age * 10**9}


def test_following_shows_each_record_once_even_late_ones_and_twins(collector):
    class Busy(Api):
        def collect(self, *arguments, **options):
            send(collector, "tail", "w", logs=[fresh("old", age=20), fresh("meanwhile")])
            return super().collect(*arguments, **options)

    def messages(records):
        return [one["message"] for one in records]

    send(collector, "tail", "w", logs=[fresh("before", age=30)])
    follower = Follower(Busy(collector.url), {"service": "tail"})
    assert messages(follower.start(limit=2, since=None)) == ["old", "meanwhile"]
    twin = fresh("twin")
    send(collector, "tail", "w", logs=[fresh("late", age=86_400), twin, twin, fresh("new")])
    send(collector, "other", "w", logs=[fresh("filtered")])
    assert messages(follower.poll()) == ["late", "twin", "twin", "new"]
    assert follower.poll() == []


def test_following_outlasts_an_outage_but_not_a_denial(collector, monkeypatch, capsys):
    failures = []

    class Flaky(Api):
        def get(self, *path, **filters):
            if failures:
                raise Failure("it is down", failures.pop())
            return super().get(*path, **filters)

    monkeypatch.setattr("tensortap_collector.cli.logs._POLL_SECONDS", 0)
    follower = Follower(Flaky(collector.url), {"service": "outage"})
    follower.poll()
    failures += [Exit.UNREACHABLE, Exit.UNREACHABLE]
    polls = iter(follower)
    send(collector, "outage", "w", logs=[fresh("meanwhile")])
    assert [one["message"] for one in next(polls)] == ["meanwhile"]
    down, up = capsys.readouterr().err.splitlines()
    assert "it is down" in down
    assert "answers again" in up
    failures.append(Exit.DENIED)
    with pytest.raises(Failure):
        next(polls)


# A background job ignores SIGINT. Not `preexec_fn`, whose fork can hang in gRPC's handlers.
INTERRUPTIBLE = """
import signal
from tensortap_collector.__main__ import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


@pytest.mark.parametrize("output", [[], ["--json"]])
def test_follow_writes_into_a_pipe_at_once_until_interrupted(collector, output):
    service = f"live{len(output)}"
    send(collector, service, "w", logs=[fresh("before")])
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTIBLE, "logs", "-f", "--service", service, *output],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=clean_environment(TENSORTAP_URL=f"{collector.url}\r"),  # from a file saved on Windows
    ) as process:
        try:
            assert "before" in process.stdout.readline()
            send(collector, service, "w", logs=[fresh(HOSTILE)])
            line = process.stdout.readline().removesuffix("\n")
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, "")
    assert line.isprintable()
    assert json.loads(line)["message"] == HOSTILE if output else "\\x1b]0;owned" in line


def test_a_limit_beyond_one_page_follows_the_cursor(cli):
    result = cli("logs", "--service", "noise", "--limit", "1100")
    numbers = [int(row.split()[-1]) for row in result.stdout.splitlines()[1:]]
    assert numbers == list(range(NOISE - 1100, NOISE))
    assert "--limit" in result.stderr


def test_an_empty_list_says_so_on_stderr(cli):
    result = cli("issues", "--service", "nobody")
    assert (result.stdout, result.stderr) == ("", "No issues found.\n")


def test_a_trace_is_a_tree_with_durations_and_failures(cli):
    assert cli("trace", TRACE).stdout.splitlines()[1:] == [
        "         0      1.50 s  request  llm@w1  request=r-41",
        "   1.00 ms    12.00 ms  ├─ tokenize  ✗ KeyError: no adapter",
        "  20.00 ms   900.00 ms  └─ decode",
        f"  30.00 ms     1.00 ms     └─ tensor.stats  ✗ NaN in {LAYER}",
    ]


def test_orphans_and_loops_of_parents_are_shown_once(cli):
    assert sorted(re.findall(r"knot(\d)", cli("trace", LOOP_TRACE).stdout)) == list("1234")


def test_tensors_are_in_execution_order_by_worker_with_a_trend(cli):
    first, second = cli("tensors", "--model", "moe").stdout.split("\n\n")
    title, _header, *rows = first.splitlines()
    assert title.startswith("moe version 7 on w1 (llm)")
    assert second.startswith("moe version 7 on w2 (llm)")
    assert [row.split() for row in rows] == [
        [name, "-", "64", "-", "-", "▁█"] for name in ("embed", LAYER, "a_head")
    ]


def test_tensors_name_the_anomalies_that_their_windows_leave_out(cli, collector):
    line = f"{issue_id(collector, 'llm', 'tensor')}  NaN in {LAYER}, on w1, "
    for filters in ([], ["--worker", "w1"], ["--model", "moe"], ["--name", "no.such.layer"]):
        assert line in cli("tensors", *filters).stderr
    for filters in (["--worker", "w2"], ["--model", "other"], ["--service", "hostile"], ["--json"]):
        assert "anomaly" not in cli("tensors", *filters).stderr


def test_history_shows_each_window_of_the_layers_that_match(cli):
    shown = cli("tensors", "--worker", "w1", "--name", "emb*", "--history").stdout
    assert re.findall(r"(\w+) .* (\d+) +- +(\d+) ", shown) == [
        ("embed", "100", "1"),
        ("embed", "200", "64"),
    ]


def test_ids_and_layer_names_stay_whole_at_80_columns(cli, collector):
    one = issue_id(collector, "llm", "tensor")
    for command, wanted in (
        (["issues"], {one, LAYER}),
        (["issues", one], {one, LAYER, TRACE}),
        (["trace", TRACE], {LAYER}),
        (["tensors"], {LAYER}),
    ):
        assert wanted <= set(without_styles(cli(*command, env=NARROW_TERMINAL).stdout).split())


@pytest.mark.parametrize("env", [{}, NARROW_TERMINAL], ids=["pipe", "terminal"])
def test_what_a_worker_sent_stays_text(cli, collector, env):
    for command in (
        ["issues"],
        ["issues", issue_id(collector, "hostile", "error")],
        ["logs", "--service", "hostile"],
        ["trace", HOSTILE_TRACE],
        ["tensors"],
        ["workers"],
        ["workers", HOSTILE],
        ["models", "--by-worker"],
    ):
        for output in ([], ["--json"]):
            shown = without_styles(cli(*command, *output, env=env).stdout)
            assert shown.replace("\n", "").isprintable()
            assert {"red]hi[/nope]", ":smile:"} <= set(shown.split())


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["issues", "0" * 16], 4, "issue"),
        (["issues", "0" * 8], 4, "issue"),
        (["resolve", "5f0"], 2, "at least 6"),
        (["trace", "d4" * 16], 4, "trace"),
        (["trace", "xyz"], 2, "hex"),
        (["issues", "../status"], 2, "not an id"),
        (["logs", "--since", "yesterday"], 2, "since"),
        (["logs", "--since", "15"], 2, "15m"),
        (["logs", "--since", "0001-01-01"], 2, "15m"),
        (["logs", "--follow", "--severity", "loud"], 2, "severity"),
        (["logs", "--text", "x" * 70_000], 2, "too long"),
        (["status", "--url", "http://two..dots"], 2, "http://HOST:PORT"),
        (["collector", "--config", "/no/such.toml"], 2, "/no/such.toml"),
        (["logs", "--severity", "loud"], 2, "severity"),
        (["status", "--url", "grpc://127.0.0.1:1"], 2, "http://HOST:PORT"),
        (["status", "--url", "http://127.0.0.1:port"], 2, "http://HOST:PORT"),
        (["collector", "--grpc", "nonsense"], 2, "--grpc"),
        pytest.param(
            *(["demo", "--model", "./no/such/folder"], 2, "no folder"),
            marks=pytest.mark.skipif(bool(missing_packages("demo")), reason="needs the demo extra"),
        ),
    ],
)
def test_a_mistake_gets_one_line_and_its_own_status(cli, arguments, status, says):
    result = cli(*arguments, status=status)
    (line,) = result.stderr.splitlines()
    assert says in line
    assert not result.stdout


def test_without_a_collector_it_says_how_to_start_one_and_hides_the_password(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        message = cli("issues", "--url", f"http://me:secret@{address}", status=3).stderr
    assert address in message
    assert "tensortap collector" in message
    assert "secret" not in message


def test_the_wrong_port_or_path_is_explained(cli, collector):
    assert "HTTP port" in cli("status", "--url", collector.grpc, status=3).stderr
    assert "HTTP 404" in cli("status", "--url", f"{collector.url}/elsewhere", status=3).stderr


@pytest.mark.parametrize("output", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(collector, output):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, "-m", "tensortap_collector", "logs", *output],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=clean_environment(TENSORTAP_URL=collector.url),
        )
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gets_one_line(collector):
    with open("/dev/full", "wb") as full:
        result = subprocess.run(
            [sys.executable, "-m", "tensortap_collector", "logs", "--url", collector.url],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert result.returncode == 1
    assert result.stderr == "tensortap: cannot write: No space left on device\n"


def test_query_commands_do_not_import_the_server():
    program = "import sys, tensortap_collector.cli.app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {
        "grpc",
        "redis",
        "uvicorn",
        "pydantic_settings",
        "numpy",
        "google.protobuf",
        "tensortap",
    }
    assert not heavy & set(modules)
