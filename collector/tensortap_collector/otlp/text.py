"""Mends protobuf whose text is not UTF-8, such as a message that was cut inside a character."""

import functools
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message


def mended(data: bytes, message_type: type[Message]) -> bytes:
    """With U+FFFD for what is no character. Raises protobuf's DecodeError for any other damage."""
    message = _lenient(message_type.DESCRIPTOR).FromString(data)
    _mend(message, message_type.DESCRIPTOR)
    return bytes(message.SerializeToString())


def _mend(message: Any, schema: Any) -> None:
    for lenient, value in message.ListFields():
        field = schema.fields_by_number[lenient.number]
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                _mend(each, field.message_type)
        elif field.type == Field.TYPE_STRING and isinstance(value, bytes) and not value.isascii():
            setattr(message, field.name, value.decode(errors="replace").encode())


@functools.cache
def _lenient(schema: Any) -> Any:
    """The same message, with bytes wherever it has a single string."""
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(original: Any) -> None:
        if original.name not in added:
            added.add(original.name)
            for dependency in original.dependencies:
                add(dependency)
            original.CopyToProto(file := FileDescriptorProto())
            messages = list(file.message_type)
            for message in messages:
                messages += message.nested_type
                for field in message.field:
                    if field.type == Field.TYPE_STRING and field.label != Field.LABEL_REPEATED:
                        field.type = Field.TYPE_BYTES
            pool.Add(file)

    add(schema.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(schema.full_name))
