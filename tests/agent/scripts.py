"""For the scripts that the `launch` fixture starts."""

import signal

IMPORTS = """\
import asyncio, atexit, ctypes, multiprocessing, os, random, signal, sys, threading, time
import tensortap as tap
def say(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
def wait():
    say("ready")
    for _ in range(600):  # Python puts off a handler whose signal comes just as a sleep begins.
        time.sleep(0.05)
"""
TERMINATED = -signal.SIGTERM


def finish(process):
    process.wait(90)
    return process.returncode, process.stdout.read().split()
