"""A worker that stalls in each way in turn, and prints each watch's step times as it goes."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

import tensortap as tap
from tensortap_proto.fleet_pb2 import Model

SPINNER = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"


def work(seconds=0.004):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def wait_for_device():
    for _ in range(8):
        time.sleep(0.0002)
    work()


@contextlib.contextmanager
def beside(function):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            function()

    thread = threading.Thread(target=repeat, name="tokenizer")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def sound():
    yield work


@contextlib.contextmanager
def more_work():
    yield lambda: work(0.016)


@contextlib.contextmanager
def sleeping():
    yield lambda: (time.sleep(0.04), work())


@contextlib.contextmanager
def polling_beside_native_work():
    """All that a wait for the GIL looks like from the step, but the other thread has let it go."""
    matrix = torch.ones(400, 400)
    with beside(lambda: matrix @ matrix):
        yield lambda: ([time.sleep(0.005) for _ in range(8)], work())


@contextlib.contextmanager
def collecting():
    """Frozen objects are not looked at, so these collections are short."""
    gc.freeze()
    kept = [[] for _ in range(200_000)]
    yield lambda: (gc.collect(), gc.collect(), work(), kept)


@contextlib.contextmanager
def compiling():
    def step():
        torch.compiler.reset()
        torch.compile(lambda x: x.sin().cos().sum() + 1, backend="aot_eager")(torch.ones(2))
        work()

    yield step


@contextlib.contextmanager
def compiling_kernels():
    """Without a GPU, Triton gets no further than the hook that another program has set."""
    import triton

    kernel = triton.JITFunction(work)
    kernel.device_caches = {0: ({}, {}, None, None, None)}
    kernel._call_hook = lambda hook, *_: hook()
    triton.knobs.runtime.jit_cache_hook = lambda: work(0.04) or True
    yield lambda: (kernel._do_compile("key", {}, 0, {}, None, None, False), work())


@contextlib.contextmanager
def gil():
    with beside(lambda: sum(range(1000))):
        yield wait_for_device


@contextlib.contextmanager
def gil_in_long_holds():
    """The step sleeps for longer than the other thread pauses, or it could fit into a pause."""
    with beside(lambda: (sum(range(8 * 10**6)), time.sleep(0.001))):
        yield lambda: (time.sleep(0.002), work())


@contextlib.contextmanager
def starved():
    """It stays on one CPU, so this comes last."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with subprocess.Popen([sys.executable, "-c", SPINNER]) as spinner:
        os.nice(10)
        try:
            yield lambda: (os.sched_yield(), work())
        finally:
            spinner.kill()


@contextlib.contextmanager
def throttled():
    """The test has put this process into a cgroup of its own."""
    quota = Path(os.environ["OWN_CGROUP"], "cpu.cfs_quota_us")
    quota.write_text("1000")
    try:
        yield work
    finally:
        quota.write_text("-1")


def serve(case):
    """As one of several replicas, until it is ended."""
    model, end = torch.nn.Identity(), time.monotonic() + 240
    with tap.watch(model, name="served", checksums=False) as watch, globals()[case]() as step:
        while time.monotonic() < end:
            with watch.step(load=8):
                step()
            time.sleep(0.05)


def step_times(case, step, *, steps):
    model, end = torch.nn.Identity(), time.monotonic() + 2.5
    with tap.watch(model, name=case, checksums=False) as watch:
        while steps > 0 or time.monotonic() < end:
            with watch.step([case], load=8):
                step()
            steps -= 1
            time.sleep(0.01)
        watch._runner.times.describe((described := Model()).step_times)
    return described.step_times


def main(cases):
    found = {}
    for case in cases:
        with globals()[case]() as step:
            if "gil" in case:  # Steps are put down to the GIL only once contention has been seen.
                step_times("lead-in", step, steps=0)
            found[case] = step_times(case, step, steps=20).SerializeToString().hex()
    print(json.dumps(found))


if __name__ == "__main__":
    torch.set_num_threads(1)
    tap.init()
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        main(sys.argv[1:])
