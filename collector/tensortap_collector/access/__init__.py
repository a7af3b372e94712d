"""Who may use a collector's or a relay's ports: tokens, TLS, and the rules for browsers."""

from tensortap_collector.access.gate import Gate, GrpcGate
from tensortap_collector.access.http_gate import HttpGate
from tensortap_collector.access.tls import Certificates

__all__ = ["Certificates", "Gate", "GrpcGate", "HttpGate"]
