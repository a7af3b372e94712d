"""What a browser keeps after signing in to the console.

It is a signed expiry, not the token: browsers send a cookie to every port of its host. Any
collector with the same token can check it, and removing the token ends it.
"""

import hmac
import time

COOKIE = "tensortap_session"
LIFETIME_SECONDS = 7 * 86400


def start(key: bytes) -> str:
    return _signed(key, str(int(time.time()) + LIFETIME_SECONDS))


def is_valid(session: str, key: bytes) -> bool:
    expiry = session.partition(".")[0]
    genuine = session.isascii() and hmac.compare_digest(session, _signed(key, expiry))
    return genuine and time.time() < int(expiry)


def _signed(key: bytes, expiry: str) -> str:
    return f"{expiry}.{hmac.new(key, f'console {expiry}'.encode(), 'sha256').hexdigest()}"
