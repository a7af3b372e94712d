"""Opens a session, and says so when it does not run where it was asked to."""

import os
from collections.abc import Sequence
from typing import Any

import onnxruntime

import tensortap
from tensortap.integrations.onnxruntime import native_logs
from tensortap.integrations.onnxruntime.failures import Explained


def open_session(path: str | os.PathLike[str], providers: Any, options: Any) -> Any:
    providers = [providers] if isinstance(providers, str) else providers
    # ONNX Runtime takes a malformed list for a provider that failed, and goes on with the CPU.
    if not (isinstance(providers, Sequence | None) and all(map(_is_provider, providers or ()))):
        raise TypeError(f"providers must be a list of names or (name, dict), not {providers!r}")
    stop_following = native_logs.follow()
    try:
        with Explained():
            # Absolute, so that a twin can be loaded after the program has changed its directory.
            session = onnxruntime.InferenceSession(os.path.abspath(path), options, providers)
    finally:
        stop_following()
    wanted = [one if isinstance(one, str) else one[0] for one in providers or ()]
    warn_of_fallback(wanted, session.get_providers())
    return session


def _is_provider(one: object) -> bool:
    if isinstance(one, tuple):
        return len(one) == 2 and isinstance(one[0], str) and isinstance(one[1], dict)
    return isinstance(one, str)


def warn_of_fallback(wanted: Sequence[str], active: Sequence[str]) -> None:
    if missing := [provider for provider in wanted if provider not in active]:
        tensortap.logger(native_logs.CATEGORY).warning(
            "ONNX Runtime could not use %s and fell back to %s; this build has %s",
            ", ".join(missing),
            ", ".join(active),
            ", ".join(onnxruntime.get_available_providers()),
        )
