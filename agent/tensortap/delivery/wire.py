"""Protobuf's wire format, as far as OTLP needs it.

Messages concatenate, so parts that repeat are encoded once and joined. That is several times
cheaper than building the generated classes.
"""

_ONE_BYTE = [bytes([number]) for number in range(128)]


def varint(number: int) -> bytes:
    if number < 128:
        return _ONE_BYTE[number]
    digits = bytearray()
    while number >= 128:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def tag(field: int) -> bytes:
    """Return the tag of a message, text or bytes field."""
    return varint(field << 3 | 2)


def delimited(tag: bytes, content: bytes) -> bytes:
    return tag + varint(len(content)) + content


def utf8(text: str) -> bytes:
    # A lone surrogate would make the receiver refuse the whole batch.
    return text.encode("utf-8", "backslashreplace")
