"""The checks of values that several settings take."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    SecretStr,
)

MIB = 1 << 20


def split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"\s*[!-~][\s!-~]*", token.get_secret_value(), re.ASCII):
        raise ValueError("expected printable ASCII, such as `openssl rand -hex 32` prints")
    return token


def _check_host_name(name: str) -> str:
    if not re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*", name):
        raise ValueError("expected a name with no scheme or port, or *.DOMAIN")
    return name.lower()


def _check_address(address: str) -> str:
    if re.fullmatch(r"unix:[^\0]+", address):
        return address
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:4317, or unix:PATH")
    return address


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = re.fullmatch(r"https?://[!-~]+", url) and parts.hostname and parts.port != 0
    except ValueError:  # its message quotes the URL, which may be a secret
        valid = False
    if not valid:
        raise ValueError("expected a URL that starts with http:// or https://")
    return url


def _check_link_base(url: str | None) -> str | None:
    if url and re.search("[@?#]", url):
        raise ValueError("it goes into links, so it takes no credentials, query or fragment")
    return check_url(url).rstrip("/") if url else None


LinkBase = Annotated[str | None, AfterValidator(_check_link_base)]
Address = Annotated[str, AfterValidator(_check_address)]
Token = Annotated[SecretStr, AfterValidator(_check_token)]
HostName = Annotated[str, AfterValidator(_check_host_name)]
