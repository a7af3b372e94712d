import signal
from concurrent.futures import ThreadPoolExecutor

import tensortap as tap
from tensortap._delivery.spool import files


def test_errors_survive_sigkill_and_what_was_on_its_way_has_the_same_bytes(sink, worker, adopt):
    script = """
log.error("on its way")
input()
for number in range(100):
    log.error(f"error {number}")
tap.begin("op", "failed").end(error=ValueError("bad"))
log.fatal("last")
die()
"""
    sink.stall()
    process = worker(sink, script)
    sink.wait_for(lambda: sink.requests)
    process.communicate("\n", timeout=60)
    assert process.returncode == -signal.SIGKILL
    sink.accept()
    assert adopt(sink)
    sent = [request.payload for request in sink.requests]
    assert [payload for payload in sent if b"on its way" in payload] == [sent[0]] * 2
    messages = [log.body.string_value for log in sink.logs]
    later = [message for message in messages if message.startswith(("error", "last"))]
    assert later == [*(f"error {number}" for number in range(100)), "last"]
    assert sink.named("failed")


def test_an_error_logged_by_a_signal_handler_in_the_middle_of_another_is_kept(agent, monkeypatch):
    append = files.append

    def interrupted(descriptor, content):
        if b"outer" in content:
            signal.raise_signal(signal.SIGUSR1)
        append(descriptor, content)

    monkeypatch.setattr(files, "append", interrupted)
    earlier = signal.signal(signal.SIGUSR1, lambda *_: tap.logger().error("inner"))
    try:
        tap.logger().error("outer")
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert tap.flush(20)
    assert sorted(log.body.string_value for log in agent.logs) == ["inner", "outer"]


def test_a_flush_covers_its_threads_errors_while_others_write(agent):
    def work(thread):
        for number in range(50):
            tap.logger().error(message := f"{thread}.{number}")
            if number % 5 == 0:
                assert tap.flush(20)
                assert message in [log.body.string_value for log in list(agent.logs)]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    agent.wait_for(lambda: len(agent.logs) >= 400)  # with no flush
    assert len(agent.logs) == len({log.body.string_value for log in agent.logs}) == 400
