"""The Dockerfile's build stage, run in a folder, and the default command of what it installs."""

import json
import re
import shutil
import subprocess

from tensortap_collector.otlp.batch import Signal
from tests.deploy.stage import ROOT, Stage
from tests.deploy.test_image import DOCKERFILE, last
from tests.support.collector import clean_environment
from tests.support.otlp_client import logs_request, send


def build(source, prefix):
    """Follow the first stage, with `source` for its WORKDIR and `prefix` for /opt/tensortap."""
    stage = re.split(r"(?m)^FROM .*", DOCKERFILE.replace("\\\n", ""))[1]
    env = clean_environment()
    env.pop("PYTHONPATH", None)
    for instruction, rest in re.findall(r"(?m)^([A-Z]+) (.*)", stage):
        if instruction == "ENV":
            env |= dict(pair.split("=") for pair in rest.split())
        elif instruction == "WORKDIR":
            source.mkdir()
        elif instruction == "COPY":
            *names, target = rest.split()
            for name in names:
                copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                copy(ROOT / name, source / target)
        else:
            assert instruction == "RUN"
            script = rest.replace("/opt/tensortap", str(prefix))
            subprocess.run(script, shell=True, check=True, cwd=source, env=env)
    shutil.rmtree(source)  # the last stage copies only the prefix


def test_what_the_build_stage_installs_serves_issues_the_console_and_the_command_line(tmp_path):
    prefix = tmp_path / "opt"
    build(tmp_path / "src", prefix)
    (entry_point,) = json.loads(last("ENTRYPOINT"))
    program = str(prefix / "bin" / entry_point)
    with Stage({}) as stage:
        env = {"XDG_DATA_HOME": str(stage.folder), "PYTHONPATH": ""}
        collector = stage.serve([program, *json.loads(last("CMD"))], env)
        send(collector, logs_request("CUDA out of memory", severity=17), signal=Signal.LOGS)

        page = collector.client.get("/", follow_redirects=True).text
        assert "CUDA out of memory" in page
        assets = re.findall(r'"[./]*(static/[^"]+)"', page)
        assert {collector.client.get(asset).status_code for asset in assets} == {200}
        command = [program, "issues", "--url", collector.url]
        listed = subprocess.check_output(command, env=clean_environment(**env), text=True)
        assert "CUDA out of memory" in listed
