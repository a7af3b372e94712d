"""Checks the endpoint, TLS and the token with which a worker would send.

An empty export goes through the agent's own transport, so the answer is the one that a worker
would get, and nothing is stored. Only when there is none do plain sockets look for the cause.
"""

import dataclasses
import socket
import ssl
import time
from collections.abc import Iterator, Sequence

from tensortap._delivery.destination import Destination, is_loopback
from tensortap._delivery.transport import NetworkTransport
from tensortap_collector.cli.doctor import Finding, failed, ok, skipped, warning
from tensortap_proto.otlp import Accepted, Objection, Outcome, Refused

_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
_RENEW_DAYS = 14
_REFUSAL_SECONDS = 0.5
_RENEW = "Renew the receiver's certificate."
# By OpenSSL's X509_V_ERR codes.
_CERTIFICATE_FIXES = {
    9: "Set this machine's clock, or wait until the certificate is valid.",
    10: f"{_RENEW} Check this machine's clock too.",
    **dict.fromkeys((62, 64), "Use a name that is in the certificate, or add this one to it."),
}
_TRUST = "Set OTEL_EXPORTER_OTLP_CERTIFICATE to the PEM file of the authority that signed it."


def check(destinations: Sequence[Destination], *, timeout: float) -> Iterator[Finding]:
    """Both signals usually go the same way, which is then reported once."""
    findings: dict[Finding, None] = {}
    silent = set()
    for each in destinations:
        to = dataclasses.replace(each, timeout=timeout)
        if (way := (to.address, to.protocol, to.tls)) in silent:
            continue
        outcome = _export_nothing(to)
        if isinstance(outcome, Accepted | Refused):
            findings |= dict.fromkeys(_answered(to, outcome))
        else:
            silent.add(way)
            findings |= dict.fromkeys(_unanswered(to, outcome.reason))
            findings[skipped("token", f"{to.address} did not answer")] = None
    yield from findings


def _export_nothing(to: Destination) -> Outcome:
    transport = NetworkTransport(to)
    try:
        return transport.send(b"")
    finally:
        transport.disconnect()


def _answered(to: Destination, outcome: Accepted | Refused) -> Iterator[Finding]:
    has_token = "authorization" in dict(to.headers)
    if isinstance(outcome, Refused) and outcome.objection is not Objection.CREDENTIALS:
        fix = (
            f"Point {_ENDPOINT} at a collector or relay. If this receiver takes no {to.signal},"
            f" set OTEL_{to.signal.upper()}_EXPORTER=none."
        )
        yield failed("endpoint", f"{to.address} refuses {to.signal} ({outcome.reason})", fix=fix)
        return
    yield ok("endpoint", f"{to.address} answers OTLP ({to.protocol})")
    yield _protection(to)
    if isinstance(outcome, Accepted):
        yield ok("token", f"{to.address} {'accepts it' if has_token else 'needs none'}")
    else:
        problem = f"refuses it ({outcome.reason})" if has_token else "needs one, and none is set"
        fix = (
            "Put the receiver's ingest token in TENSORTAP_TOKEN, or its file in"
            " TENSORTAP_TOKEN_FILE. An authorization in OTEL_EXPORTER_OTLP_HEADERS overrides both."
        )
        yield failed("token", f"{to.address} {problem}", fix=fix)


def _protection(to: Destination) -> Finding:
    if to.tls is None:
        if to.socket or is_loopback(to.host):
            return skipped("tls", f"not used, and {to.address} is on this machine")
        fix = "Give the receiver tls_cert_file and tls_key_file, and use an https:// endpoint."
        return warning("tls", f"telemetry and tokens reach {to.address} unencrypted", fix=fix)
    try:
        with _handshake(to, to.tls.context()) as secured:
            expires = ssl.cert_time_to_seconds(str((secured.getpeercert() or {})["notAfter"]))
    except OSError:  # The export may have gone through a proxy.
        return ok("tls", f"the certificate of {to.address} is trusted")
    days = int((expires - time.time()) // 86400)
    detail = f"the certificate of {to.address} is trusted, and has {days:,} days left"
    return ok("tls", detail) if days >= _RENEW_DAYS else warning("tls", detail, fix=_RENEW)


def _unanswered(to: Destination, reason: str) -> Iterator[Finding]:
    try:
        _connect(to).close()
    except OSError as error:
        detail = f"cannot connect to {to.address}: {error.strerror or error}"
        yield failed("endpoint", detail, fix=_connection_fix(error))
        yield skipped("tls", f"{to.address} did not answer")
        return
    if problem := _tls_problem(to):
        yield ok("endpoint", f"{to.address} takes connections")
        yield problem
        return
    fix = (
        "Check the port. gRPC is usually on 4317; 4318 needs"
        " OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf. If both are right, read the receiver's log."
    )
    yield failed("endpoint", f"{to.address} takes no {to.protocol} export ({reason})", fix=fix)
    yield skipped("tls", f"{to.address} did not answer")


def _connection_fix(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return f"Correct the host's name in {_ENDPOINT}, or this machine's DNS."
    if isinstance(error, ConnectionRefusedError | FileNotFoundError):
        return f"Start `tensortap collector` or `tensortap relay` there, or set {_ENDPOINT}."
    if isinstance(error, PermissionError):
        return "Let this user enter the socket's folder, or connect to that port."
    return f"Check {_ENDPOINT}, and that firewalls and network policies let this machine through."


def _tls_problem(to: Destination) -> Finding | None:
    if to.tls is None:
        fix = f"Start {_ENDPOINT} with https://."
        return failed("tls", f"{to.address} expects TLS", fix=fix) if _speaks_tls(to) else None
    try:
        with _handshake(to, to.tls.context()) as secured:
            if not _is_turned_away(secured):
                return None
    except ssl.SSLCertVerificationError as error:
        detail = f"cannot trust {to.address}: {error.verify_message}"
        return failed("tls", detail, fix=_CERTIFICATE_FIXES.get(error.verify_code, _TRUST))
    except OSError:
        if not _speaks_tls(to):
            fix = f"Start {_ENDPOINT} with http://, or give the receiver a certificate."
            return failed("tls", f"{to.address} does not speak TLS", fix=fix)
    problem = "refuses the" if to.tls.client_certificate else "needs a"
    fix = (
        "Set OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY to a pair"
        " from an authority in the receiver's tls_client_ca_file."
    )
    return failed("tls", f"{to.address} {problem} client certificate", fix=fix)


def _is_turned_away(secured: ssl.SSLSocket) -> bool:
    """In TLS 1.3, the server judges the client's certificate after the client's handshake."""
    secured.settimeout(_REFUSAL_SECONDS)
    try:
        return not secured.recv(1)
    except OSError as error:
        return not isinstance(error, TimeoutError)


def _speaks_tls(to: Destination) -> bool:
    try:
        # A context that trusts nobody: to be shown a certificate is the answer.
        _handshake(to, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)).close()
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return True


def _handshake(to: Destination, context: ssl.SSLContext) -> ssl.SSLSocket:
    context.set_alpn_protocols(["h2", "http/1.1"])
    with _connect(to) as plain:  # Wrapping takes its descriptor over.
        return context.wrap_socket(plain, server_hostname=to.host)


def _connect(to: Destination) -> socket.socket:
    if to.socket is None:
        return socket.create_connection((to.host, to.port), to.timeout)
    with socket.socket(socket.AF_UNIX) as plain:
        plain.settimeout(to.timeout)
        plain.connect(to.socket)
        return plain.dup()
