"""Bound the number of objects in a request before it is parsed.

A parser allocates tens of bytes for an element that takes two on the wire, so a body within the size limit
could still take gigabytes.
"""

import math
from collections.abc import Iterable, Iterator

from google.protobuf.descriptor import Descriptor

from renn_tf.export.serving.model_repository import RequestError

# For the envelope, and so that a request with a few rows too many gets the error for its shape.
_EXTRA_ELEMENTS = 1024
_JSON_STRINGS_PER_ROW = 3  # in {"request": {"b64": "..."}}
_JSON_OBJECTS_PER_ROW = 2

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


def check_json_elements(body: bytes, row_shapes: Iterable[tuple[int, ...]], max_rows: int) -> None:
    """Raise `RequestError` if `body` has more JSON elements than `max_rows` rows of any of `row_shapes` need.

    It counts delimiters, including those in strings. Base64 has none.
    """
    shapes = list(row_shapes)
    values_per_row = max(math.prod(shape) for shape in shapes)
    arrays_per_row = max(sum(math.prod(shape[:axis]) for axis in range(len(shape))) for shape in shapes)
    for element, count, max_per_row in (
        ("arrays", body.count(b"["), arrays_per_row),
        ("objects", body.count(b"{"), _JSON_OBJECTS_PER_ROW),
        ("strings", body.count(b'"') // 2, _JSON_STRINGS_PER_ROW),
        ("values", body.count(b",") + 1, values_per_row),
    ):
        max_count = max_rows * max_per_row + _EXTRA_ELEMENTS
        if count > max_count:
            raise RequestError(
                f"A request holds at most {max_rows} rows, and so at most {max_count} JSON {element}. "
                f"Received: {element}={count}"
            )


def check_protobuf_fields(body: bytes, descriptor: Descriptor, max_rows: int) -> None:
    """Raise `RequestError` if `body` has more fields than `max_rows` rows need. A packed array is one."""
    max_count = max_rows + _EXTRA_ELEMENTS
    for count, _ in enumerate(_walk_fields(memoryview(body), descriptor), start=1):
        if count > max_count:
            raise RequestError(
                f"A request holds at most {max_rows} rows, and so at most {max_count} protobuf fields. "
                "Numbers must be packed, or in `tensor_content`."
            )


def _walk_fields(message: memoryview, descriptor: Descriptor) -> Iterator[int]:
    """Yield the number of each field in a serialized message and its submessages, without copying."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        field_number, wire_type = divmod(tag, 8)
        yield field_number
        if wire_type == _VARINT:
            _, offset = _read_varint(message, offset)
        elif wire_type in _FIXED_SIZES:
            offset += _FIXED_SIZES[wire_type]
        elif wire_type == _LENGTH_DELIMITED:
            size, offset = _read_varint(message, offset)
            for field in descriptor.fields:
                if field.number == field_number and field.message_type is not None:
                    yield from _walk_fields(message[offset : offset + size], field.message_type)
            offset += size
        else:
            raise RequestError(f"The message is not valid proto3. Received: wire_type={wire_type}")


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise RequestError("The message is not valid proto3: a varint is truncated or too long.")
