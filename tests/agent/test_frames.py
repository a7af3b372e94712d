"""Reading other threads' frames leaves the interpreter running, and keeps nothing alive."""

import subprocess
import sys
import weakref

import pytest

from tensortap._base.frames import current_frames
from tests.support.threads import on_another_thread

# Starting a thread takes the lock that `sys._current_frames` holds while it allocates.
COLLECTING = """
import _thread, gc, threading, time
from tensortap._base.frames import current_frames

def spin():
    while True:
        (lambda: time.sleep(0.001))()  # a new frame, which has to be allocated to be read

for _ in range(8):
    threading.Thread(target=spin, daemon=True).start()
main = threading.get_ident()
gc.callbacks.append(lambda *_: threading.get_ident() == main and _thread.start_new_thread(int, ()))
gc.set_threshold(1)
for _ in range(50):
    time.sleep(0.002)
    assert len(current_frames()) >= 8
assert gc.isenabled()
gc.disable()
current_frames()
assert not gc.isenabled()
"""


def test_a_collection_cannot_deadlock_it_and_the_collector_stays_as_it_was():
    done = subprocess.run([sys.executable, "-c", COLLECTING], timeout=60, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.usefixtures("_no_collections")
def test_the_variables_of_a_function_that_was_seen_are_freed_when_it_returns():
    def look():
        frames = current_frames()
        return len(frames)

    def step(tensor):
        assert on_another_thread(look)

    alive = weakref.ref(tensor := {"a local value"})
    step(tensor)
    del tensor
    assert alive() is None
