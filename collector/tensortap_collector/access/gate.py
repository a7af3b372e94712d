# ruff: noqa: F401
"""TRANSITION: old names, until their users have moved."""

from tensortap_collector.access.http import SIGN_IN, SIGN_OUT, STATIC, Visit
from tensortap_collector.access.tokens import SESSION_COOKIE as COOKIE
from tensortap_collector.access.tokens import SESSION_SECONDS as LIFETIME_SECONDS
from tensortap_collector.access.tokens import (
    Denial,
    Permission,
)
from tensortap_collector.access.tokens import is_valid_session as is_valid
from tensortap_collector.access.tokens import start_session as start
