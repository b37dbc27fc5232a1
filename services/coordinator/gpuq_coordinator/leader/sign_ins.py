"""Links that sign a browser in, and the cookies that they turn into.

A cookie names a token and is signed for it, so it outlasts the leader and ends with that token.
Its expiry, to the microsecond, tells it from the token's other cookies when its browser signs out.
"""

import hmac
import secrets
from typing import NamedTuple

from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.tokens import has_signed_out
from gpuq_host import clock
from gpuq_sdk.errors import AuthenticationError

LINK_SECONDS = 600
COOKIE_SECONDS = 7 * 86400
MAX_LINKS = 1000
REMEDY = "run `gpuqctl dashboard` for a new link"


class SignIn(NamedTuple):
    """The token that a cookie stands for, and when the cookie expires."""

    name: str
    secret_hash: bytes
    expires_at: float


class SignIns:
    """Makes the links, each good for one use, and checks the cookies."""

    def __init__(self, state: State, key: str) -> None:
        """`key` must not be in etcd, or a backup would be enough to forge a cookie."""
        self._state = state
        self._key = key.encode()
        self._codes: dict[str, tuple[float, str]] = {}

    def new_code(self, name: str, secret_hash: bytes) -> str:
        if len(self._codes) >= MAX_LINKS:
            del self._codes[next(iter(self._codes))]
        code = secrets.token_hex(16)
        now = clock.now()
        cookie = self._cookie(name, f"{now + COOKIE_SECONDS:.6f}", secret_hash)
        self._codes[code] = now + LINK_SECONDS, cookie
        return code

    def redeem(self, code: str) -> str:
        ends_at, cookie = self._codes.pop(code, (0, ""))
        if clock.now() > ends_at:
            raise AuthenticationError(f"this link has been used, or has expired; {REMEDY}")
        return cookie

    def check(self, cookie: str) -> SignIn:
        name, _, rest = cookie.partition("~")
        ends_at = rest.partition("~")[0]
        record = self._state.tokens.get(name)
        if record is not None and cookie.isascii():
            genuine = hmac.compare_digest(cookie, self._cookie(name, ends_at, record.hash))
            is_current = genuine and clock.now() < float(ends_at)
            if is_current and not has_signed_out(record, float(ends_at)):
                return SignIn(name, record.hash, float(ends_at))
        raise AuthenticationError(f"this browser's sign-in has ended; {REMEDY}")

    def _cookie(self, name: str, ends_at: str, secret_hash: bytes) -> str:
        signature = hmac.digest(self._key, secret_hash + ends_at.encode(), "sha256")
        return f"{name}~{ends_at}~{signature.hex()}"
