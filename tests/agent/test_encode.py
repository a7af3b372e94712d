"""Attributes that are encoded together, by column, come out as they do one by one."""

import random

import pytest

from tensortap._base import redaction
from tensortap._base.redaction import are_harmless, redact
from tensortap._delivery.encode import AttributeEncoder, Limits
from tensortap_proto import attributes as names
from tensortap_proto import wire
from tests.support.credentials import CREDENTIALS, HARMLESS

SECRETS = [
    form
    for around, secret in CREDENTIALS
    for form in (around.format(secret), secret, f"a.{secret}", f"cmpl-{secret}")
]
KEYS = ["job", "tokens", "token", "password", "api_key", "key", names.REQUEST_ID, names.GPU_ID]
KINDS = [
    lambda chance: 1,
    lambda chance: "same",
    lambda chance: chance.random() < 0.5,
    lambda chance: chance.getrandbits(chance.randrange(64)),
    lambda chance: chance.random(),
    lambda chance: f"cmpl-{chance.getrandbits(chance.randrange(200)):x}",
    lambda chance: chance.choice(["", "é", "two words"]),
    lambda chance: chance.choice(HARMLESS),
]
ODD = [True, 1.0, -1, 1 << 63, float("nan"), float("-inf"), "\ud800", "x" * 300, (1, 2), "a\nb"]


@pytest.mark.parametrize("limits", [Limits(count=128, length=4096), Limits(count=2, length=20)])
def test_columns_agree_with_single_records(limits):
    chance, encoder = random.Random(1), AttributeEncoder(9, limits)
    for _ in range(400):
        many = []
        for _ in range(chance.randint(1, 3)):
            layout = {key: chance.choice(KINDS) for key in chance.sample(KEYS, chance.randrange(4))}
            for _ in range(chance.randint(1, 9)):
                many.append({key: make(chance) for key, make in layout.items()})
        for changed in chance.choices(many, k=2):
            if changed:
                changed[chance.choice(list(changed))] = chance.choice(chance.choice([ODD, SECRETS]))
        chance.shuffle(many)
        assert encoder.encode_many(many) == [encoder.encode(each) for each in many]


def test_no_text_that_redaction_changes_passes_among_ids():
    ids = ["chatcmpl-5f3a9c41d7e2b6a0", "0b9e6f1c-3a52-4d7e-8c14-6f2a9b7d5e30"]
    assert are_harmless(ids)
    changed = [text for text in SECRETS if redact(text) != text]
    assert len(changed) >= len(CREDENTIALS)
    for place in range(3):
        assert [text for text in changed if are_harmless([*ids[:place], text, *ids[place:]])] == []


def test_the_users_patterns_apply_to_columns_and_lists(monkeypatch):
    monkeypatch.setattr(redaction, "patterns", redaction.read_patterns(r"user\d"))
    encoder, users = AttributeEncoder(9, Limits(128, 4096)), [f"user{n}" for n in range(9)]
    encoded = encoder.encode_many([{"who": user, "all": tuple(users)} for user in users])
    assert b"user" not in b"".join(encoded)


def test_one_requests_id_does_not_hide_the_next():
    encoder, ids = AttributeEncoder(9, Limits(128, 4096)), ("--token", "cmpl-5f3a9c41d7e2b6a0")
    assert ids[1].encode() in encoder.encode({names.REQUESTS_IDS: ids})
    assert ids[1].encode() not in encoder.encode({"command": ids})


@pytest.mark.parametrize("last", ["plain", "é", "", "x" * 200, "hf_" + "aB3" * 12])
def test_a_list_of_ids_arrives_with_each_redacted(last):
    items = (*(f"cmpl-{number:016x}" for number in range(5)), last)
    (pair,) = wire.contents(AttributeEncoder(9, Limits(128, 4096)).encode({"ids": items}), 9)
    (array,) = wire.contents(wire.contents(pair, 2)[0], 5)
    found = [wire.contents(item, 1)[0].decode() for item in wire.contents(array, 1)]
    assert found == list(map(redact, items))
