"""`tensortap run` puts this folder first on PYTHONPATH, so every Python below it runs this file.

That may be any version of Python 3, with or without tensortap: keep the syntax old.
"""

import os
import sys

_WARNED = "TENSORTAP_RUN_WARNED"


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)  # The import of this file expects one.


def _instrument() -> None:
    try:
        from tensortap._api import init_at_startup
        from tensortap.integrations.launch.environment import start

        start(init_at_startup)
    except Exception as error:  # noqa: BLE001  The program has to run, whatever went wrong.
        if os.environ.get(_WARNED) != sys.executable and sys.stderr:
            os.environ[_WARNED] = sys.executable  # Its children would only say the same.
            parts = ["tensortap: ", sys.executable, " runs without telemetry: ", str(error), "\n"]
            sys.stderr.write("".join(parts))


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()  # First, since it may set up the path or the environment.
    finally:
        _instrument()
