"""A child process that gets each signal once, as if it had been started directly.

The program stays in this process's group, so that the terminal and job control work. A signal to
the group, such as Ctrl-C, then reaches it by itself, and only one sent to this process alone must
be passed on. Nothing in a signal tells the two apart, so a witness in the same group is asked
whether it got the signal too.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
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
    """Starts a command, or raises OSError. No other thread may be running."""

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
