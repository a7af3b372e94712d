import pytest

from tensortap.engines.vllm.worker import client_id

X = "9f3c2a1b0d4e5f67"


@pytest.mark.parametrize(
    ("internal", "known"),
    [
        (f"cmpl-{X}-0", f"cmpl-{X}"),
        (f"1_cmpl-{X}-12", f"cmpl-{X}"),
        ("cmpl-order-7-0", "cmpl-order-7"),
        (f"chatcmpl-{X}", f"chatcmpl-{X}"),
        (f"0_chatcmpl-{X}_1", f"chatcmpl-{X}"),
        ("chatcmpl-order-7", "chatcmpl-order-7"),
        (f"cmpl-{X}-0-{X}-beam-3", f"cmpl-{X}"),
        (f"embd-{X}-prompt-1-chunk-2", f"embd-{X}"),
        (f"resp_{X}_1", f"resp_{X}"),
        ("cmpl-system-prompt-0", "cmpl-system-prompt"),
        ("decision-order-0", "decision-order"),
        (f"decision-{X}-prefix", f"decision-{X}"),
        (f"transcribe-{X}-2-fallback-1", f"transcribe-{X}"),
        (f"transcribe-{X}-lang_detect", f"transcribe-{X}"),
        ("resp_mine_0", "resp_mine"),
        ("3_offline-7", "3_offline-7"),
        ("job-0123abcd", "job-0123abcd"),
    ],
)
def test_a_request_has_the_id_of_its_response(vllm_settings, internal, known):
    assert client_id(f"{internal}-0a1b2c3d") == known


def test_an_id_that_vllm_left_alone_keeps_its_end(vllm_settings):
    vllm_settings.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION = True
    for whole in ("job-0123abcd", f"chatcmpl-{X}-0123abcd"):
        assert client_id(whole) == whole
