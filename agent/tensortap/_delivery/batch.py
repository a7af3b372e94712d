"""Moved to tensortap_proto.wire."""

from tensortap_proto.wire import delimited, tag, utf8

__all__ = ["delimited", "tag", "utf8"]
