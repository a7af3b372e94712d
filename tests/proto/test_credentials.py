"""The rules for credentials, which the agent and the collector share."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensortap_proto.redaction import MARK, redact, secret_arguments
from tests.support.credentials import BODY, CREDENTIALS, HARMLESS


@pytest.mark.parametrize(("around", "secret"), CREDENTIALS)
def test_a_credential_goes_once_and_the_text_around_it_stays(around, secret):
    assert redact(around.format(secret)) == around.format(MARK)
    assert redact(around.format(MARK)) == around.format(MARK)


@pytest.mark.parametrize("text", HARMLESS)
def test_the_ordinary_talk_of_inference_is_left_alone(text):
    assert redact(text) == text


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from(CREDENTIALS), st.text(max_size=20), st.text(max_size=20))
def test_a_credential_is_found_whatever_lines_surround_it(credential, before, after):
    around, secret = credential
    assert around.format(MARK) in redact(f"{before}\n{around.format(secret)}\n{after}")


@pytest.mark.parametrize(
    ("items", "places"),
    [
        (["vllm", "--api-key", "abc", BODY, "--port", "80"], {2, 3}),
        (["/usr/bin/mysql", "-u", "me", "-pabc"], {3}),
        (["redis-cli", "-a", "abc", "ping"], {2}),
        (["authorization", "Bearer x"], {1}),
        (["--max-tokens", "5", "--api-key", "--port", 80], set()),
        (["warm-up-token", "request-1234", "request-1235"], set()),
        (["user", "password", "email"], set()),
    ],
)
def test_an_argument_is_secret_by_the_one_before_it(items, places):
    assert secret_arguments(items) == places


@pytest.mark.parametrize(
    "unit",
    [
        *("://", "://a:", "eyJ", "-eyJ", "token=a", "bearer ", "password=", ";pwd={", "pwd=/"),
        *("[", "-", "sk-", "token=[", "key=a", "password=[ ", "--token ", "%3A%2F%2Fa%3A", " "),
        *("password=\\", "\\", "cookie:a=", "token='", "key=A1", "Basic aA1+", "a:"),
    ],
)
def test_text_that_nearly_matches_everywhere_is_got_through(unit):
    # A quadratic rule would take minutes here.
    hints = " @ private key @tcp( token bearer : "
    assert redact(hints + unit * 20_000).startswith(" @ private key")
