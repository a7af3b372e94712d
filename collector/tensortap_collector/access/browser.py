"""Keeps out web pages that the operator happens to have open, which can reach loopback too."""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tensortap_collector.access.gate import Denial
from tensortap_collector.settings import ListenerSettings

# Nobody can register a name under these in the public DNS.
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")


class ForeignOrigin(Denial):
    reason = "origin"


class UnknownHost(Denial):
    reason = "host"


class BrowserRules:
    def __init__(self, settings: ListenerSettings) -> None:
        public = urlsplit((settings.public_url or "").lower())
        self._public_origin = f"{public.scheme}://{public.netloc}"
        listening = settings.http.rpartition(":")[0].lower()
        self._names = {socket.gethostname().lower(), listening, public.hostname}
        self._names.update(settings.allowed_hosts)
        wildcards = [name[1:] for name in settings.allowed_hosts if name.startswith("*.")]
        self._suffixes = (*_PRIVATE_SUFFIXES, *wildcards)

    def check_origin(self, method: str, headers: Headers) -> None:
        """Deny what another site's page asked for. No page can forge these headers."""
        site, origin = headers.get("sec-fetch-site"), headers.get("origin", "").lower()
        if site:
            follows_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
            own = site in ("same-origin", "none") or follows_link
        else:  # Browsers send the header above only to HTTPS and loopback.
            host = headers.get("host", "").lower()
            own = origin in ("", f"http://{host}", f"https://{host}", self._public_origin)
        if not own:
            raise ForeignOrigin("requests from other sites' pages are not accepted")

    def check_host(self, headers: Headers) -> None:
        """Deny a name that a stranger may have pointed here, to make their page look like ours."""
        try:
            name = (urlsplit(f"//{headers.get('host', '')}").hostname or "").removesuffix(".")
        except ValueError:
            raise UnknownHost("the Host header is not a host name") from None
        private = "." not in name or name.endswith(self._suffixes) or _is_address(name)
        if not private and name not in self._names:
            raise UnknownHost("this host name is not known; add it to allowed_hosts, or set tokens")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
