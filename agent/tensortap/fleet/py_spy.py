"""The Python stacks of another process, which py-spy reads from its memory without stopping it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from traceback import FrameSummary, StackSummary
from typing import NamedTuple

_TIMEOUT = 5.0
_MAX_FRAMES = 64


class Thread(NamedTuple):
    name: str
    frames: StackSummary


def threads_of(pid: int) -> list[Thread]:
    """The GIL's holder leads, and the agent's own are left out.

    There are none without py-spy, or where the kernel forbids the read: Yama's `ptrace_scope` above
    0 asks for CAP_SYS_PTRACE.
    """
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=folders)):
        return []
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        dump = subprocess.run(command, capture_output=True, timeout=_TIMEOUT, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    threads = [
        Thread(
            thread["thread_name"] or str(thread["thread_id"]),
            StackSummary.from_list(
                FrameSummary(frame["filename"], frame["line"], frame["name"].rpartition(".")[2])
                for frame in reversed(thread["frames"][:_MAX_FRAMES])
            ),
        )
        for thread in sorted(json.loads(dump.stdout), key=lambda thread: not thread["owns_gil"])
    ]
    return [thread for thread in threads if not thread.name.startswith("tensortap")]
