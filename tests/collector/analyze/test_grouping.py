import pytest

from tensortap_collector.analyze.grouping import error_issue_id, tensor_issue_id


@pytest.mark.parametrize(
    ("one", "another"),
    [
        ("Tried to allocate 20.00 MiB on GPU 0", "Tried to allocate 1.5 GiB on GPU 7"),
        ("cannot open '/data/a/model.bin'", "cannot open '/mnt/weights.safetensors'"),
        (r"cannot open C:\models\a.bin", r"cannot open D:\b.bin"),
        ("bad pointer 0x7f3a9c00", "bad pointer 0xdeadbeef"),
        ("connect to 10.0.0.1:8000 failed", "connect to 192.168.17.200:443 failed"),
        ("GET https://a.example/x?y=1 failed", "GET http://b.example/z failed"),
        ("request 3f2b8c1e-aaaa-4bbb-8ccc-0123456789ab died", "request 9f8e7d6c5b4a died"),
        ("shape [2, 3] is invalid", "shape [-1, 12, 64] is invalid"),
        ("loss is 1e-05\r\nstop", "loss is -3.25\nstop"),
    ],
)
def test_messages_that_differ_only_in_their_values_are_one_issue(one, another):
    assert error_issue_id("llm", "RuntimeError", one) == error_issue_id(
        "llm", "RuntimeError", another
    )


def test_another_service_type_or_wording_is_another_issue():
    causes = [
        ("llm", "KeyError", "read/write failed"),
        ("asr", "KeyError", "read/write failed"),
        ("llm", "OSError", "read/write failed"),
        ("llm", "KeyError", "read/seek failed"),
    ]
    assert len({error_issue_id(*cause) for cause in causes}) == len(causes)


def test_each_block_of_each_model_is_its_own_issue():
    places = [("llm", "gpt2", "h.3"), ("llm", "gpt2", "h.4"), ("llm", "t5", "h.3")]
    assert len({tensor_issue_id(*place) for place in places}) == len(places)
