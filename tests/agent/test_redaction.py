"""Credentials, the user's patterns and tensor contents stay in the worker."""

import logging
import re
from types import SimpleNamespace

import numpy as np
import pytest

import tensortap as tap
from tensortap._base import redaction
from tensortap._base.redaction import MARK, redact
from tests.support.credentials import BODY, CREDENTIALS, HARMLESS
from tests.support.otlp_sink import attributes


def test_the_agent_applies_the_shared_rules():
    assert [secret for around, secret in CREDENTIALS if BODY in redact(around.format(secret))] == []
    assert list(map(redact, HARMLESS)) == HARMLESS


@pytest.mark.parametrize(
    ("around", "secret"),
    [
        ("Authorization: {}", "Basic dXNlcjpwdw=="),
        ("{{'authorization': '{}', 'accept': '*/*'}}", "Bearer x"),
        ("Cookie: {}", "a=1; b=2"),
        ("logits tensor({}, device='cuda:0')", "[[0.25, -1.5e-03],\n [nan, ..., -inf]]"),
        ("got array({})", "[1, 2]"),
    ],
)
def test_a_whole_header_and_a_printed_tensor_go_too(around, secret):
    assert redact(around.format(secret)) == around.format(MARK)


@pytest.mark.parametrize("unit", ["tensor([", "[", "cookie:("])
def test_text_that_nearly_matches_everywhere_is_got_through(unit):
    assert redact("cookie tensor([" + unit * 40_000).startswith("cookie")


def test_a_list_of_arguments_loses_its_secret(agent):
    tap.logger().warning("starting", argv=["vllm", "--api-key", "abc", "--port", 80])
    assert tap.flush(20)
    assert list(attributes(agent.logs[0])["argv"]) == ["vllm", "--api-key", MARK, "--port", 80]


def test_no_form_of_telemetry_carries_a_secret(sink):
    tap.init(endpoint=sink.endpoint, redact=[r"user-\d+"], resource={"owner": "user-4242"})
    for secret in ("user-4242", f"hf_{BODY}"):
        with tap.event("op", f"for {secret}", who=secret, all=[secret]) as event:
            event.add_event(secret, {secret: 1})
            tap.logger().warning("saw %s", secret, who=secret)
            logging.getLogger("app").error("saw %s", secret, extra={"who": secret})
            event.record_exception(ValueError(secret))
        for _ in range(2):  # The second encodes itself.
            tap.begin(secret, secret, who=secret).end()
            assert tap.flush(20)
    assert tap.shutdown(20)
    sent = b"".join(request.payload for request in sink.requests)
    assert b"4242" not in sent
    assert b"Zq7" not in sent
    assert len(sink.spans) == 6
    assert [log.body.string_value for log in sink.logs] == [f"saw {MARK}"] * 4


def test_an_attribute_named_as_a_secret_is_replaced_whole(agent):
    secret = {"password": 1234, "db.api_key": "x", "Authorization": "y", "token": "a1b2c3d4e5"}
    harmless = {"tokens": 5, "next_token": "the", "eos_token": 2, "has_password": True}
    tap.logger().warning("login", attributes=secret | harmless)
    assert tap.flush(20)
    assert attributes(agent.logs[0]).items() >= (dict.fromkeys(secret, MARK) | harmless).items()


def test_a_cut_does_not_leave_half_a_secret(sink, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "30")
    tap.init(endpoint=sink.endpoint)
    tap.logger().warning("cut", value=f"at redis://user:{BODY}@cache " + "x " * 9000)
    assert tap.shutdown(20)
    assert attributes(sink.logs[0])["value"].startswith(f"at redis://user:{MARK}")


def test_patterns_of_init_and_of_the_variable_both_apply(sink, monkeypatch):
    monkeypatch.setenv("TENSORTAP_REDACT", "a{1,2}b\r\nx*\r\n")
    tap.init(endpoint=sink.endpoint, redact=re.compile("CD", re.IGNORECASE), instance_id="cd")
    tap.logger().warning("aab cd ef xx")
    assert tap.shutdown(20)
    assert sink.logs[0].body.string_value == f"{MARK} {MARK} ef {MARK}"
    assert sink.resources[0]["service.instance.id"] == "cd"


@pytest.mark.parametrize("patterns", [["ok", "hunter2("], [b"hunter2"], 5])
def test_a_bad_pattern_is_refused_without_being_shown(patterns):
    with pytest.raises(ValueError, match=r"redact.*item \d") as raised:
        tap.init(redact=patterns)
    assert "hunter2" not in str(raised.value)


def test_an_arrays_contents_never_leave(agent):
    array = np.full((2, 3), 31337, np.int32)

    class Batch:
        def __repr__(self):
            return f"Batch({array!r})"

    for value in (array, [array], {"a": array}, SimpleNamespace(a=array), Batch(), f"{array!r}"):
        tap.logger().warning("got %s and %r", value, value, value=value)
        tap.capture_exception(ValueError(value))
    assert tap.flush(20)
    assert not any(b"31337" in request.payload for request in agent.requests)
    assert "ndarray(shape=[2, 3], dtype=int32)" in [attributes(r).get("value") for r in agent.logs]


@pytest.fixture(autouse=True)
def _no_patterns(monkeypatch):
    monkeypatch.setattr(redaction, "patterns", ())
