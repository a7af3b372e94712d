"""The files that a process keeps in its spool directory, so that another can tell how it died.

They belong to the spool's stored format. `crash_report` reads them.
"""

import contextlib
import faulthandler
import os
import weakref
from pathlib import Path

from tensortap import _environment as env
from tensortap._forks import reset_in_child
from tensortap_proto.fleet_pb2 import Heartbeat, Model

WORKER = "crash.worker"  # a Heartbeat: the latest, or else only the resource
STACK = "crash.stack"  # what faulthandler printed; empty until then
STATUS = "crash.status"  # in decimal: the exit status, or minus the signal
REPORT = "crash.report"  # the export request that was first made of the others
FILES = (WORKER, STACK, STATUS, REPORT)


class _Output:
    """Only faulthandler holds this, so it is freed when the application enables its own."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        try:  # noqa: SIM105 - at exit, the module's globals may be gone
            close(self._descriptor)
        except OSError:  # A daemon closes every descriptor.
            pass


_output: "weakref.ref[_Output] | None" = None
_current: "CrashFiles | None" = None


class CrashFiles:
    """Until `close`, this process's death is a crash. Nothing here raises OSError.

    `resource` is an encoded Resource. A `forked` child, such as a data loader's, is often killed
    on purpose, so only its faults count until it has been given a heartbeat to `note`.
    """

    def __init__(self, directory: Path, resource: bytes, *, forked: bool) -> None:
        global _current
        self._directory: Path | None = directory
        _current = self
        self._keep(Heartbeat(resource=resource, goodbye=forked))
        if env.flag("TENSORTAP_FAULTHANDLER", default=True):
            with contextlib.suppress(OSError):
                _print_faults_to(directory / STACK)

    def note(self, heartbeat: Heartbeat) -> None:
        """Keep a heartbeat that is about to be sent, for the goodbye that must follow it."""
        kept = Heartbeat()
        kept.CopyFrom(heartbeat)
        del kept.models[:]
        kept.models.extend(
            Model(name=model.name, version=model.version, steps=model.steps)
            for model in heartbeat.models
        )
        self._keep(kept)

    def close(self) -> None:
        """The process is ending on purpose, or its agent is.

        faulthandler stays enabled, on a file that is gone: to disable it would also remove the
        handlers that a library has installed since.
        """
        directory, self._directory = self._directory, None
        if directory is not None:
            for name in FILES:
                with contextlib.suppress(OSError):
                    (directory / name).unlink()

    def _keep(self, heartbeat: Heartbeat) -> None:
        if (directory := self._directory) is not None:
            write(directory / WORKER, heartbeat.SerializeToString())
            if self._directory is None:  # Another thread closed it meanwhile.
                with contextlib.suppress(OSError):
                    (directory / WORKER).unlink()


def expect_end(expected: bool) -> None:
    """Say whether this process is about to end on purpose, without stopping its agent."""
    if _current is not None and (directory := _current._directory) is not None:
        write(directory / STATUS, b"0" if expected else b"")


def write(path: Path, content: bytes) -> None:
    """Replace a file whole, if the disk allows."""
    partial = path.with_name(f"{path.name}.new")
    try:
        with open(_create(partial), "wb") as file:
            file.write(content)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)


def _print_faults_to(path: Path) -> None:
    global _output
    # faulthandler has a single output, and an application that chose one keeps it.
    if faulthandler.is_enabled() and not (_output and _output()):
        return
    output = _Output(_create(path))
    faulthandler.enable(output, all_threads=True)
    _output = weakref.ref(output)


def _part_from_parent() -> None:
    """A child's fault is not its parent's."""
    global _current
    if _current is not None:
        _current._directory, _current = None, None
    if _output and _output():
        with contextlib.suppress(OSError):
            _print_faults_to(Path(os.devnull))


reset_in_child(_part_from_parent)
