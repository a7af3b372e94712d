"""How a collector's or a relay's process is set up and run."""

import contextlib
import logging
import resource
from collections.abc import Coroutine

import uvloop
from prometheus_client import disable_created_metrics

from tensortap_collector.receive.listen import until_signalled


def run_until_signalled(work: Coroutine[None, None, None]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    _allow_most_open_files()
    _keep_freed_memory()
    uvloop.run(until_signalled(work))


def _allow_most_open_files() -> None:
    """A worker holds up to 4 connections, so the usual soft limit of 1,024 is soon reached."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block ever freed, and otherwise faults in each batch's anew."""
    bytes(8 << 20)
