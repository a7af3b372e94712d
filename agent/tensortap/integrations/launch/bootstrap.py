"""Starts the agent in a program that `tensortap run` started."""

import functools
import sys

import tensortap
from tensortap._base import env
from tensortap.integrations.launch.environment import WATCH


@functools.cache  # One `tensortap run` may be inside another.
def start() -> None:
    if any("multiprocessing.resource_tracker" in argument for argument in sys.orig_argv):
        return  # It runs none of the program's code.
    tensortap.init()
    if env.flag(WATCH, default=False) and not env.flag("OTEL_SDK_DISABLED", default=False):
        from tensortap.integrations.launch import discovery

        discovery.install()
