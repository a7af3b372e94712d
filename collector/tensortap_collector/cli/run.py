"""`tensortap run`. It runs in a worker's environment, so it needs nothing from the extras.

The program stays in this process's group, so that the terminal and job control work. A signal to
the group, such as Ctrl-C, then reaches it by itself, and only one sent to this process alone must
be passed on. Nothing in a signal tells the two apart, so a witness in the same group is asked
whether it got the signal too.
"""

import argparse
import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGABRT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTERM,
    signal.SIGWINCH,
}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}

# It inherits the blocked signals, so they stay pending. The pause is for a supervisor that signals
# processes one by one. Its input ends only if this process got SIGKILL, which it then passes on.
_WITNESS = """\
import os, signal, sys, time
while asked := os.read(0, 1):
    time.sleep(0.02)
    got = asked[0] in signal.sigpending() and signal.sigwait(asked)
    try: os.write(1, b"y" if got else b"n")
    except OSError: break
try: os.kill(int(sys.argv[1]), signal.SIGKILL)
except OSError: pass
"""


class Program:
    """A child process that gets the signals sent to this one.

    Making one starts it, or raises OSError. No other thread may be running.
    """

    def __init__(self, command: Sequence[str]) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)  # An ignored one would never be pending.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        # Unlike subprocess, this restores the mask. Open descriptors are inherited.
        self.pid = os.posix_spawnp(
            command[0],
            list(command),
            os.environ,
            setsigmask=blocked_before,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these for itself.
        )
        self._witness: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):  # Without it, every signal is passed on.
            self._witness = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS, str(self.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )

    def wait(self) -> int:
        """Pass signals on until the program ends. Returns its exit status, or minus its signal."""
        while (status := self._reap()) is None:
            number = signal.sigwait(_AWAITED)
            if number != signal.SIGCHLD and not self._has_got(number):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(self.pid, number)
        if self._witness:
            self._witness.kill()
            self._witness.communicate()
        return status

    def _reap(self) -> int | None:
        # Any child: as a container's first process, this one inherits every orphan.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self.pid:
                return os.waitstatus_to_exitcode(ended[1])
        return None

    def _has_got(self, number: int) -> bool:
        witness = self._witness
        if witness and witness.stdin and witness.stdout:
            with contextlib.suppress(OSError):
                witness.stdin.write(bytes([number]))
                if witness.stdout.read(1) == b"y" and os.getpgid(self.pid) == os.getpgrp():
                    if number in signal.sigpending():  # The witness saw two as one.
                        signal.sigwait([number])
                    return True
        return False


def exit_like(status: int) -> NoReturn:
    """End as the program did: a shell or a supervisor treats death by a signal differently."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the program's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
        status = 128 - status  # A container's first process cannot signal itself.
    sys.exit(status)


SUMMARY = "Run a Python program with telemetry, without editing it."
_EXAMPLES = """\
Examples:
  tensortap run -- python server.py
  tensortap run --service llm --endpoint collector:4317 --watch -- uvicorn app:app
"""
_USAGE, _NOT_EXECUTABLE, _NOT_FOUND = 2, 126, 127
_FIRST_TRY, _SECOND_TRY = 5.0, 2.0  # seconds to deliver what the program left


def run(arguments: Sequence[str]) -> NoReturn:
    # The other commands start without the agent.
    from tensortap.integrations.launch.environment import deliver_what_is_left, prepare

    parser = make_parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not (command and command[0]):
        parser.error("give a command, as in: tensortap run -- python server.py")
    try:
        prepare(
            service=options.service,
            program=_program_name(command),
            endpoint=options.endpoint,
            watch=options.watch,
        )
    except ValueError as error:
        _fail(str(error), _USAGE)
    try:
        program = Program(command)
    except OSError as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        _fail(f"cannot run {command[0]!r}: {error.strerror}", status)
    status = program.wait()
    has_tried = status >= 0 or -status in (signal.SIGTERM, signal.SIGINT)
    deliver_what_is_left(program.pid, status, timeout=_SECOND_TRY if has_tried else _FIRST_TRY)
    exit_like(status)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensortap run",
        usage="%(prog)s [OPTIONS] -- COMMAND [ARGUMENT]...",
        description=SUMMARY,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--service", metavar="NAME", help="Else OTEL_SERVICE_NAME, else the program's name."
    )
    parser.add_argument(
        "--endpoint",
        metavar="HOST:PORT",
        help="The collector's gRPC port, or unix:PATH."
        " Else OTEL_EXPORTER_OTLP_ENDPOINT, else 127.0.0.1:4317.",
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="Watch each torch model that is put in eval mode, and each ONNX Runtime session.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _program_name(command: Sequence[str]) -> str:
    """The script or module that a Python is given, or else the command."""
    name = Path(command[0]).name
    words = iter(command[1:] if name.startswith("python") else ())
    for word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif word == "-" or word.startswith("-c"):
            break
        elif word.startswith("-m"):
            return word[2:] or next(words, name)
        elif not word.startswith("-"):
            return Path(word).stem or name
    return name.removesuffix(".py")


def _fail(message: str, status: int) -> NoReturn:
    print(f"tensortap: {message}", file=sys.stderr)
    sys.exit(status)
