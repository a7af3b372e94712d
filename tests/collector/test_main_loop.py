import subprocess
import sys

PROGRAM = """
from resource import RLIMIT_NOFILE, getrlimit, setrlimit
from tensortap_collector.receive.listen import run_until_signalled

async def work():
    print(*getrlimit(RLIMIT_NOFILE))

setrlimit(RLIMIT_NOFILE, (256, 512))
run_until_signalled(work())
"""


def test_a_server_may_open_as_many_files_as_the_hard_limit_allows():
    shown = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=120)
    assert shown.split() == ["512", "512"]
