import contextlib
import socket

import pytest
from prometheus_client import CollectorRegistry

from tensortap_collector.access.tokens import Denial, Gate, Permission
from tensortap_collector.settings import ListenerSettings, StartupError


def gate(**settings):
    return Gate(ListenerSettings(**settings), CollectorRegistry())


def allowed(gate, authorization=""):
    found = set()
    for permission in Permission:
        with contextlib.suppress(Denial):
            gate.check(permission, authorization)
            found.add(permission)
    return found


@contextlib.contextmanager
def bound(host):
    with socket.socket() as listener:  # It never listens.
        listener.bind((host, 0))
        yield listener


@pytest.mark.parametrize(
    ("settings", "open_to_all"),
    [
        ({}, {"ingest", "read", "admin"}),
        ({"ingest_token": "i"}, set()),
        ({"read_token": "r"}, {"ingest"}),
        ({"admin_token": "a"}, {"ingest"}),
        ({"ingest_token": "i", "insecure": True}, set()),
    ],
)
def test_a_token_that_was_not_set_leaves_nothing_more_open_than_sending(settings, open_to_all):
    assert allowed(gate(**settings)) == open_to_all


@pytest.mark.parametrize("header", ["a", "Bearer", "Bearer ", "Basic a", "Bearer aa", "Bearer é"])
def test_only_the_exact_bearer_token_counts(header):
    guarded = gate(ingest_token="i", admin_token="a")
    assert allowed(guarded, header) == set()
    assert allowed(guarded, "bearer  a") == set(Permission)


def test_a_denial_names_the_setting_that_the_server_lacks():
    with pytest.raises(Denial, match="the server has no admin_token"):
        gate(read_token="r").check(Permission.ADMIN, "Bearer r")


@pytest.mark.parametrize("settings", [{}, {"read_token": "r"}, {"admin_token": "a"}])
def test_an_address_beyond_loopback_needs_the_ingest_token(settings):
    with bound("127.0.0.1") as local, bound("0.0.0.0") as exposed:
        gate(**settings).check_exposure(local)
        with pytest.raises(StartupError, match=r"TENSORTAP_INGEST_TOKEN.*--insecure"):
            gate(**settings).check_exposure(local, exposed)


def test_a_collector_that_does_not_ingest_needs_only_the_read_token():
    with bound("0.0.0.0") as exposed:
        gate(read_token="r").check_exposure(exposed, ingests=False)
        with pytest.raises(StartupError, match="TENSORTAP_READ_TOKEN"):
            gate().check_exposure(exposed, ingests=False)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [({"insecure": True}, "anyone who can connect"), ({"ingest_token": "i"}, "unencrypted")],
)
def test_what_stays_exposed_is_logged(settings, warning, caplog):
    with bound("0.0.0.0") as exposed:
        gate(**settings).check_exposure(exposed)
    assert warning in caplog.text
