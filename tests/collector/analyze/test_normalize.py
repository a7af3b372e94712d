import pytest

from tensortap_collector.analyze import grouping

TEMPLATES = [
    "prompt of {} tokens is longer than the context",
    "the launch failed with error {}",
    "NVRM: Xid (PCI:0000:3b:00): {}, pid=7",
    "No module named 'a.{}'",
    "{} validation error for Body\n Value error, the prompt is empty",
    "the max{}d kernel has no such stride",
    "[rank{}]: ERROR 01-02 03:04:05 the cache has no free block",
    "Internal Server Error {}: the model has no weights to load",
    "KeyError: {}",
    "request timed out after {} ms\nwhile it waited in the queue  ",
    # Removing the noise joins the number to a word.
    "the mat[request id: a] {} operand is not contiguous",
    "expected c[request id: a] {}::Half for the weight",
    "expected __int[request id: a] {} for the index",
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_reducing_a_shape_once_gives_each_message_its_own_cause(template, monkeypatch):
    messages = [template.format(number) for number in (9, 1, 2, 5, 99, 10, 64, 500, 700)]
    found = [grouping.cause_of("", message) for message in messages]
    monkeypatch.setattr(grouping, "shape_of", str)
    monkeypatch.setattr(grouping, "_cause_of_shape", lambda *_: None)
    assert found == [grouping.cause_of.__wrapped__("", message) for message in messages]


def test_messages_that_differ_in_their_measures_are_reduced_once():
    first, second = (grouping.normalize(f"block {n} of 8x{n} is already free") for n in (123, 456))
    assert first is second
