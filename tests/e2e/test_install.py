"""The built wheel, in an environment that has only what the agent requires."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.collector import clean_environment, running_collector

ROOT = Path(__file__).parents[2]

WORKER = """
import importlib.util, sys
import numpy as np
import tensortap as tap

for extra in ("numba", "redis", "rich", "torch", "triton", "typer"):
    assert importlib.util.find_spec(extra) is None, extra
assert tap.__file__.startswith(sys.prefix)

tap.init(service="bare", endpoint=sys.argv[1])
with tap.event("session", "request", request_id="r1"):
    tap.logger("scheduler").warning("queue at %d", 90)
    tap.observe("logits", np.array([1, np.nan], dtype=np.float32))
tap.capture_exception(ValueError("no adapter"))
stats = tap.stats(np.array([3, -4, np.inf], dtype=np.float32))
assert (stats.min, stats.l2norm, stats.posinf) == (-4, 5, 1)
assert tap.flush(timeout=30)
tap.shutdown()
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from either one shows."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, ROOT], check=True
    )
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    """The bin folder of a venv with the wheel. Its requirements are links, to need no network."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    installed = PathDistribution(next(site.glob("tensortap-*.dist-info")))
    for package in requirements_of(installed).values():
        for file in package.files:
            link = site / file
            if ".." not in file.parts and not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.locate())
    return folder / "bin"


def requirements_of(package):
    found = {}
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            required = distribution(requirement.name)
            found |= {required.name: required} | requirements_of(required)
    return found


def run(*command, cwd):
    env = clean_environment(TENSORTAP_SPOOL_DIR=str(cwd / "spool"), PYTHONPATH="")
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def test_no_extra_replaces_what_torch_pins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    ours = {Requirement(line).name for lines in lists for line in lines}
    theirs = map(Requirement, distribution("torch").requires)
    assert ours.isdisjoint({"triton", *(one.name for one in theirs if "==" in str(one.specifier))})


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel):
    sources = {
        path.relative_to(ROOT / folder).as_posix()
        for folder in ("agent", "collector", "proto")
        for path in (ROOT / folder).glob("tensortap*/**/[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == sources
    assert "tensortap/py.typed" in packed
    assert any(name.endswith(".lua") for name in packed)


def test_the_agent_works_without_extras(bare, tmp_path):
    with running_collector() as collector:
        result = run(bare / "python", "-c", WORKER, collector.grpc, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        titles = [issue["title"] for issue in collector.api("issues")["issues"]]
        assert collector.api("logs", text="queue at 90")["logs"]
    assert any("logits" in title for title in titles)
    assert any("no adapter" in title for title in titles)


@pytest.mark.parametrize(("command", "extra"), [("issues", "collector"), ("demo", "demo")])
def test_without_its_extra_a_command_says_what_to_install(bare, wheel, tmp_path, command, extra):
    result = run(bare / "tensortap", command, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.endswith(f"pip install 'tensortap[{extra}] @ {wheel.as_uri()}'")
