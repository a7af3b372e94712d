"""Who may use a collector's or a relay's ports: tokens, TLS, and the rules for browsers."""

from tensortap_collector.access.http import HttpGate
from tensortap_collector.access.tls import Certificates
from tensortap_collector.access.tokens import Gate, GrpcGate

__all__ = ["Certificates", "Gate", "GrpcGate", "HttpGate"]
