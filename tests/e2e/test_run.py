"""`tensortap run`, with real programs."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap
import venv

import psutil
import pytest

from tensortap_proto import attributes as names
from tests.support.collector import clean_environment, wait_for
from tests.support.otlp_sink import attributes

TENSORTAP = [sys.executable, "-m", "tensortap_collector"]
COUNTS_SIGNALS = """
    import os, signal
    awaited = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, {*awaited, signal.SIGWINCH})
    print(os.getpid(), flush=True)
    while (number := signal.sigwait({*awaited, signal.SIGWINCH})) != signal.SIGWINCH:
        print(number.name, flush=True)
"""


@pytest.fixture
def command(sink, tmp_path):
    def build(source, *words, options=()):
        (tmp_path / "server.py").write_text(textwrap.dedent(source))
        program = words or (sys.executable, "server.py")
        return [*TENSORTAP, "run", "--endpoint", sink.endpoint, *options, "--", *program]

    return build


@pytest.fixture
def run(command, tmp_path):
    def finish(source, *words, options=(), **variables):
        return subprocess.run(
            command(source, *words, options=options),
            cwd=tmp_path,
            env=clean_environment(ORT_DISABLE_TELEMETRY="1", **variables),
            input="typed",
            capture_output=True,
            text=True,
            timeout=200,
        )

    return finish


@contextlib.contextmanager
def counting_signals(command, folder, *prefix, **streams):
    """Yields the `tensortap run` process, and the program's."""
    words = [*prefix, *command(COUNTS_SIGNALS, sys.executable, "-S", "server.py")]
    with subprocess.Popen(
        words, cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True, **streams
    ) as parent:
        try:
            program = psutil.Process(int(parent.stdout.readline()))
            wait_for(lambda: len(psutil.Process(parent.pid).children()) == 2)
            yield parent, program
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def rest_of_output(parent):
    # Signals are passed on in the order of their numbers, so any repeat comes before this one.
    parent.send_signal(signal.SIGWINCH)
    return parent.communicate(timeout=60)[0]


def messages(sink):
    return [record.body.string_value for record in sink.logs]


def services(sink):
    return {resource[names.SERVICE_NAME] for resource in sink.resources}


def test_logging_and_an_uncaught_exception_arrive_from_an_unedited_program(run, sink):
    source = """
        import logging, sys
        logging.basicConfig(format="mine: %(message)s")
        logging.getLogger("queue").warning("nearly full")
        print(sys.argv[1:], sys.stdin.read(), {"torch", "numpy"} & set(sys.modules))
        raise KeyError("lost")
    """
    done = run(source, sys.executable, "-m", "server", "--watch", "--", "a b", options=["--watch"])

    assert (done.returncode, done.stdout) == (1, "['--watch', '--', 'a b'] typed set()\n")
    assert done.stderr.count("mine: nearly full") == done.stderr.count("KeyError: 'lost'") == 1
    assert messages(sink).count("nearly full") == 1
    assert [attributes(log).get(names.EXCEPTION_TYPE) for log in sink.logs].count("KeyError") == 1
    assert services(sink) == {"server"}


def test_a_console_script_and_its_python_children_each_report(run, sink, tmp_path):
    source = """
        import logging, multiprocessing, subprocess, sys
        def work(name):
            logging.warning(name)
        if __name__ == "__main__":
            for method in ("spawn", "fork"):
                child = multiprocessing.get_context(method).Process(target=work, args=[method])
                child.start()
                child.join()
            subprocess.run([sys.executable, "-c", "import logging; logging.warning('exec')"])
            work("parent")
            sys.exit(7)
    """
    script = tmp_path / "serve"
    script.write_text(f"#!{sys.executable}\n{textwrap.dedent(source)}")
    script.chmod(0o755)

    assert run("", "./serve", options=["--service", "llm"]).returncode == 7
    assert sorted(messages(sink)) == ["exec", "fork", "parent", "spawn"]
    assert len({resource[names.SERVICE_INSTANCE_ID] for resource in sink.resources}) == 4
    assert services(sink) == {"llm"}


def test_the_programs_own_init_and_sitecustomize_still_work(run, sink, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    source = """
        import logging, sitecustomize, tensortap
        tensortap.init(service="own")
        logging.warning(sitecustomize.MARK)
    """
    done = run(source, options=["--service", "flag"], PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 0
    assert (messages(sink), services(sink)) == (["theirs"], {"own"})


def test_a_python_without_tensortap_runs_with_one_warning(run, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    source = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(42)'])"
    done = run(source, str(tmp_path / "bare/bin/python"), "server.py")

    assert (done.returncode, done.stdout) == (0, "42\n")
    (warning,) = done.stderr.splitlines()
    assert "runs without telemetry: No module named 'tensortap'" in warning


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"options": ["--endpoint", "127.0.0.1:port"]}, "endpoint"),
        ({"TENSORTAP_LOG_LEVEL": "loud"}, "TENSORTAP_LOG_LEVEL"),
    ],
)
def test_a_bad_setting_fails_before_the_program_starts(run, setting, named):
    done = run("print('started')", **setting)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"tensortap: {named} must be")


@pytest.mark.parametrize(("program", "status"), [("./absent", 127), ("./server.py", 126)])
def test_a_command_that_cannot_run_exits_as_in_a_shell(run, program, status):
    done = run("", program)
    assert done.returncode == status
    assert done.stderr.startswith(f"tensortap: cannot run '{program}'")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGPIPE])
def test_death_by_a_signal_is_passed_through(run, number):
    source = f"""
        import os, signal
        if {number} != signal.SIGKILL:  # Python ignores SIGPIPE, and a background job SIGINT.
            signal.signal({number}, signal.SIG_DFL)
        os.kill(os.getpid(), {number})
    """
    assert run(source, sys.executable, "-S", "server.py").returncode == -number


def test_signals_to_the_parent_or_to_the_group_arrive_once(command, tmp_path):
    with counting_signals(command, tmp_path) as (parent, _):
        for send, number in [
            (os.kill, signal.SIGINT),
            (os.kill, signal.SIGUSR1),
            (os.killpg, signal.SIGTERM),
        ]:
            send(parent.pid, number)
            assert parent.stdout.readline() == f"{number.name}\n"
        assert rest_of_output(parent) == ""
        assert parent.returncode == 0


def test_ctrl_c_on_a_terminal_arrives_once(command, tmp_path):
    take_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    keyboard, terminal = pty.openpty()
    prefix = (sys.executable, "-c", take_terminal)
    with counting_signals(command, tmp_path, *prefix, stdin=terminal) as (parent, _):
        os.write(keyboard, b"\x03")
        assert parent.stdout.readline() == "SIGINT\n"
        assert rest_of_output(parent) == ""
    os.close(keyboard)
    os.close(terminal)


def test_killing_the_parent_leaves_no_program_behind(command, tmp_path):
    with counting_signals(command, tmp_path) as (parent, _):
        parent.kill()
        assert parent.communicate(timeout=60)[0] == ""  # The program has closed the pipe.


def test_run_imports_nothing_from_an_extra(run):
    done = run("", sys.executable, "-S", "server.py", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "tensortap_collector.cli.run" in imported
    assert not imported & {"typer", "rich", "httpx", "redis", "pydantic", "numpy", "torch"}


def test_watch_finds_torch_models_and_sessions_and_yields_to_the_program(run, sink):
    source = """
        import gc, numpy, onnxruntime, torch, weakref
        from onnx import TensorProto, helper, save

        class Found(torch.nn.Sequential):
            def eval(self): return self.train(False)  # as in transformers
        class Own(torch.nn.Sequential): pass

        def broken(kind):
            model = kind(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
            model[1].weight.data[0, 0] = float("nan")
            model[0].eval()
            return model.eval()

        found = broken(Found).to(torch.bfloat16)
        found[1].eval()
        found(torch.ones(1, 2, dtype=torch.bfloat16))

        torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2)).eval())
        torch.jit.trace(torch.nn.Sequential(torch.nn.Linear(2, 2)).eval(), torch.ones(1, 2))

        import tensortap
        own = broken(Own)
        tensortap.watch(own, name="named")
        own.eval()(torch.ones(1, 2))

        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
        graph = helper.make_graph([helper.make_node("Sqrt", ["x"], ["y"])], "root", [x], [y])
        opsets = [helper.make_opsetid("", 17)]
        save(helper.make_model(graph, ir_version=9, opset_imports=opsets), "sqrt.onnx")
        onnxruntime.InferenceSession("sqrt.onnx").run(None, {"x": numpy.float32([-1])})
        print(sorted(model.name for model in tensortap.models.loaded()))
        freed = [weakref.ref(found), weakref.ref(onnxruntime.InferenceSession("sqrt.onnx"))]
        del found
        gc.collect()
        print([reference() for reference in freed])
    """
    done = run(source, options=["--watch"])

    assert (done.returncode, done.stderr.count("tensortap ignored")) == (0, 0), done.stderr
    assert "'Found'" in done.stdout
    assert "'Own'" not in done.stdout
    assert done.stdout.endswith("[None, None]\n")
    anomalies = [each for each in map(attributes, sink.spans) if names.ANOMALY_KIND in each]
    blamed = [(a[names.MODEL_NAME], a[names.ANOMALY_TENSOR]) for a in anomalies]
    assert sorted(blamed) == [("Found", "1"), ("named", "1"), ("sqrt", "y")]
