"""What can be checked of the image without building it.

No test repeats the runtime stage's steps, which have run only in a chroot of Debian 12. The base
image and the demo stage are unchecked.
"""

import json
import re
import shutil
import zipfile

from tests.deploy.stage import DEPLOY, ROOT, Stage, tool

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def last(instruction):
    return re.findall(rf"^{instruction} (.*)", DOCKERFILE, re.MULTILINE)[-1]


def test_the_build_context_is_what_the_dockerfile_copies_and_enough_for_a_wheel(tmp_path):
    rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE)
    copied = {name for sources in copies for name in sources.split()}
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied

    for name in copied:
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, tmp_path / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, tmp_path)
    tool("hatchling", "build", "--target=wheel", cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert "tensortap_collector/__main__.py" in wheel.namelist()


def test_the_default_command_is_not_root_and_keeps_its_data_in_the_folder_that_it_owns():
    assert int(last("USER").partition(":")[0]) > 0
    home = re.search(r"XDG_DATA_HOME=(\S+)", DOCKERFILE)[1]
    with Stage({}) as stage:
        stage.mount(home)
        owned = stage.mount(last("WORKDIR"))
        command = [*json.loads(last("ENTRYPOINT")), *json.loads(last("CMD"))]
        collector = stage.serve(command, {"XDG_DATA_HOME": home})
        assert collector.client.get("/readyz").status_code == 200
        assert list(owned.iterdir())
