"""The demo's collector. It stops when its input closes, so even a killed demo leaves none."""

import os
import signal
import sys
import threading

from tensortap_collector.__main__ import main


def _stop_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)  # sys.stdin.read would hold a lock that Python needs at exit.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    main()
