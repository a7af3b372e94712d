import pytest

from tensortap.tensors.canary.pace import Pace


@pytest.mark.parametrize(("share", "pause"), [("", 400), ("0.02", 50), ("1", 10)])
def test_a_round_is_paid_for_at_the_chosen_share(monkeypatch, share, pause):
    monkeypatch.setenv("TENSORTAP_CANARY_SHARE", share)
    pace = Pace()
    pace.charge(1, now=5)
    assert pace.seconds_left(5) == pytest.approx(pause)


@pytest.mark.parametrize("share", ["0", "2", "nan", "1%"])
def test_a_bad_share_is_refused_by_name(monkeypatch, share):
    monkeypatch.setenv("TENSORTAP_CANARY_SHARE", share)
    with pytest.raises(ValueError, match="TENSORTAP_CANARY_SHARE must be"):
        Pace()
