"""What the gate tells the console about a request."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlencode

from starlette.types import Scope

from tensortap_collector.access.gate import Permission

SIGN_IN, SIGN_OUT, STATIC = "/sign-in", "/sign-out", "/static/"


@dataclass(frozen=True, slots=True, kw_only=True)
class Visit:
    root: str  # the way from this page to the console's first, with a final slash
    here: str  # the way from there to this page, with its query
    session: Permission | None  # what the visitor has signed in for
    may_change: bool

    @classmethod
    def of(cls, scope: Scope, *, prefix: str, session: Permission | None, may_change: bool) -> Self:
        # Relative links work under whatever prefix a proxy has removed.
        depth = scope["raw_path"].count(b"/") - 1
        query = scope["query_string"].decode("latin-1")
        return cls(
            root=f"{prefix}/" if prefix else "../" * depth or "./",
            here=quote(scope["path"][1:]) + (f"?{query}" if query else ""),
            session=session,
            may_change=may_change,
        )

    def sign_in_url(self, *, come_back: bool = True) -> str:
        query = f"?{urlencode({'next': self.here})}" if come_back and self.here else ""
        return f"{self.root}{SIGN_IN[1:]}{query}"
