"""Credentials, the user's patterns and tensor contents stay in the worker."""

import logging
import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensortap as tap
from tensortap._base import redaction
from tensortap._base.redaction import MARK, redact
from tests.support.otlp_sink import attributes

# Made up, and put together here so that secret scanners pass over this file.
BODY = "Zq7" * 12
CREDENTIALS = [
    ("redis://user:{}@cache:6379/0", "p@ss"),
    ("redis://:{}@cache", "hunter2"),
    ("https://{}@git.example/repo", BODY),
    ("Authorization: {}", "Basic dXNlcjpwdw=="),
    ("{{'authorization': '{}', 'accept': '*/*'}}", "Bearer x"),
    ("Cookie: {}", "a=1; b=2"),
    ("metadata (('authorization', '{}'), ('a', 'b'))", "Basic YWJj"),
    ("(b'x-api-key', b'{}')", "abc"),
    ("password={}", "None2guess"),
    ("token={}", "1234e567"),
    ("sent Bearer {} twice", "abc123def"),
    ("db password={} host=db", "hunter2"),
    ('{{"api_key": "{}", "n": 1}}', 'two \\" words'),
    ("AWS_SECRET_ACCESS_KEY={}", "ab/cd+ef"),
    ("passwd: {}", "x"),
    ("Server=db;Uid=sa;Pwd={};Encrypt=yes", "/se&cret"),
    ("UID=sa; PWD={};APP=llm", "{a;b}}c d}"),
    ("Pwd={};Uid=sa", "secret"),
    ("MYSQL_PWD={} PWD=/home/me", "hunter2"),
    ("credentials={}", "x"),
    ("Passphrase = '{}'", "two words"),
    ("HF_TOKEN: {}", "abc"),
    ("GET /v1?token={}&n=1", "a1b2c3d4e5"),
    ("serve --api-key {} --port 80", "abc"),
    ("https://s3.example/w?X-Amz-Signature={}&x=1", "0a1b"),
    ("https://hooks.slack.com/services/{}", "T0/B0/xyz"),
    ("-----BEGIN RSA PRIVATE KEY-----{}-----END RSA PRIVATE KEY-----", "\nMIIE\nab+/\n"),
    ("key {} refused", "AKIA" + "ABCDEFGH23456789"),
    ("key {} refused", f"eyJ{BODY}.eyJ{BODY}.{BODY}"),
    ("key {} refused", f"AIza{BODY[:35]}"),
    *(
        ("key {} refused", prefix + BODY)
        for prefix in (
            "hf_",
            "ghp_",
            "sk-proj-",
            "xoxb-",
            "glpat-",
            "github_pat_",
            "sk_live_",
            "nvapi-",
        )
    ),
    ("logits tensor({}, device='cuda:0')", "[[0.25, -1.5e-03],\n [nan, ..., -inf]]"),
    ("got array({})", "[1, 2]"),
]


@pytest.mark.parametrize(("around", "secret"), CREDENTIALS)
def test_a_credential_goes_and_the_text_around_it_stays(around, secret):
    assert redact(around.format(secret)) == around.format(MARK)


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512 eos_token=</s> pad_token: <|endoftext|>",
        "next token: 50256, next_token=understanding, time per token: 0.01234567",
        "latency per token: 12.345ms, s_per_token=1.2345e-05, cache per token: 131072bytes.",
        "Namespace(hf_token=None, use_auth_token=True, api_key=None)",
        "PWD=/home/me OLDPWD=work {'PWD': '/srv'} pwd: C:\\models",
        "Unexpected token: '<'",
        "task-0123456789abcdef0123 on disk-abcdefghijklmnopqrstuvwxyz",
        "http://collector:4318/v1/traces for a@b.example",
        "bearer authentication failed",
        "KeyError: 'past_key_values'",
        "Actual: (tensor(float)) , expected: (tensor(int64))",
        "request 123e4567-e89b-12d3-a456-426614174000 took 5 ms",
    ],
)
def test_the_ordinary_talk_of_inference_is_left_alone(text):
    assert redact(text) == text


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from(CREDENTIALS), st.text(max_size=20), st.text(max_size=20))
def test_a_credential_is_found_whatever_lines_surround_it(credential, before, after):
    around, secret = credential
    assert around.format(MARK) in redact(f"{before}\n{around.format(secret)}\n{after}")


@pytest.mark.parametrize(
    "unit",
    [
        *("://", "://a:", "eyJ", "-eyJ", "token=a", "bearer ", "password=", ";pwd={", "pwd=/"),
        *("tensor([", "[", "-", "sk-"),
    ],
)
def test_text_that_nearly_matches_everywhere_is_got_through(unit):
    # A quadratic rule would take hours here.
    hints = " @ private key token bearer : tensor(["
    assert redact(hints + unit * 40_000).startswith(" @ private key")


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
