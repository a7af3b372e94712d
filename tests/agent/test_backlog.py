"""The backlog makes each call once and in order, whichever threads work on it."""

import threading

from tensortap._core import backlog as module
from tensortap._core.backlog import Backlog


def test_without_an_agent_nothing_waits():
    done = []
    Backlog().put(done.append, 1)
    assert done == [1]


def test_the_agents_thread_is_woken_once_and_sleeps_when_no_work_comes():
    backlog, woken, done = Backlog(), [], []
    backlog.tick_after(lambda: woken.append(len(done)))
    for number in range(100):
        backlog.put(done.append, number)
    assert not done
    assert backlog.tick()
    backlog.put(done.append, 100)
    assert backlog.tick()
    assert not backlog.tick()
    backlog.put(done.append, 101)
    assert (done, woken) == (list(range(101)), [0, 101])


def test_work_that_asks_to_catch_up_is_not_overtaken():
    backlog, done = Backlog(), []
    backlog.tick_after(lambda: None)
    backlog.put(lambda: (backlog.catch_up(), done.append("first")))
    backlog.put(done.append, "second")
    backlog.catch_up()
    assert done == ["first", "second"]


def test_a_flood_is_bounded_and_keeps_its_order_beside_another_thread(monkeypatch):
    monkeypatch.setattr(module, "_LOCK_PATIENCE", 60)
    backlog, done, stop = Backlog(), [], threading.Event()
    backlog.tick_after(lambda: None)

    def tick():
        while not stop.wait(0.001):
            backlog.tick()

    (thread := threading.Thread(target=tick)).start()
    waiting = []
    for number in range(20_000):
        backlog.put(done.append, number)
        waiting.append(number - len(done))
    backlog.catch_up()
    found = done.copy()
    stop.set()
    thread.join()
    assert found == list(range(20_000))
    assert max(waiting) <= module._MAX_WAITING
