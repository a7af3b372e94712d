"""Who may use a collector's or a relay's ports: tokens, TLS, and the rules for browsers."""

from tensortap_collector.access.certificates import Certificates
from tensortap_collector.access.gate import Gate
from tensortap_collector.access.grpc_gate import GrpcGate
from tensortap_collector.access.http_gate import HttpGate

__all__ = ["Certificates", "Gate", "GrpcGate", "HttpGate"]
