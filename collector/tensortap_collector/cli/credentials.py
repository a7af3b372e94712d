"""The token and certificates with which commands reach a collector, and their options."""

import functools
import inspect
import os
import re
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from tensortap_collector.cli.failure import Exit, fail
from tensortap_collector.secret_file import read_secret


@dataclass(frozen=True)
class Credentials:
    """What a command shows the collector, and whom it trusts. Its repr hides the token."""

    token: str = ""
    tls: ssl.SSLContext | None = None

    def __repr__(self) -> str:
        return "Credentials(...)"


given_credentials: ContextVar[Credentials] = ContextVar("credentials", default=Credentials())  # noqa: B039


def with_credentials(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `_read` to a command, and set `given_credentials` while it runs."""
    own, added = inspect.signature(command), inspect.signature(_read).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        before = given_credentials.set(_read(**{name: arguments.pop(name) for name in added}))
        try:
            command(**arguments)
        finally:
            given_credentials.reset(before)

    parameters = [*own.parameters.values(), *added.values()]
    run.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _file(variable: str, meaning: str) -> Any:
    # Unchecked by Typer, whose message would quote a token that was given in place of its file.
    return typer.Option(envvar=variable, metavar="FILE", help=meaning, readable=False)


def _read(
    *,
    token_file: Annotated[
        Path | None, _file("TENSORTAP_TOKEN_FILE", "The token's file, instead of TENSORTAP_TOKEN.")
    ] = None,
    ca_file: Annotated[
        Path | None, _file("TENSORTAP_CA_FILE", "Trust these PEM certificates for https.")
    ] = None,
    cert_file: Annotated[
        Path | None, _file("TENSORTAP_CERT_FILE", "A client certificate, for mutual TLS.")
    ] = None,
    key_file: Annotated[
        Path | None, _file("TENSORTAP_KEY_FILE", "The client certificate's key.")
    ] = None,
) -> Credentials:
    return Credentials(_token(token_file), _tls(ca_file, cert_file, key_file))


def from_environment() -> Credentials:
    """What a command would use if it had none of these options."""
    variables = {name: f"TENSORTAP_{name.upper()}" for name in inspect.signature(_read).parameters}
    return _read(**{name: Path(os.environ[v]) for name, v in variables.items() if os.getenv(v)})


def _token(path: Path | None) -> str:
    try:
        # The collector's own file may list several.
        token = read_secret(path).split()[0] if path else os.getenv("TENSORTAP_TOKEN", "").strip()
    except ValueError as error:
        fail(f"--token-file: {error}", Exit.USAGE)
    # Checked here because the HTTP library quotes a bad header in its error.
    if not re.fullmatch("[!-~]*", token):
        fail("a token is printable ASCII, with no spaces", Exit.USAGE)
    return token


def _tls(ca: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if key and not cert:
        fail("--key-file needs --cert-file", Exit.USAGE)
    if not (ca or cert):
        return None
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        fail(f"cannot use {ca} as PEM certificates: {error.strerror}", Exit.USAGE)
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        fail(f"cannot use {cert} with an unencrypted --key-file: {error.strerror}", Exit.USAGE)
    return context
