"""Just enough of the protobuf wire format to read Paddle's and ONNX's files without their libraries."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from yolotiny.support.files import Buffer

Message = defaultdict[int, list[Any]]


def read_varint(data: Buffer, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            value &= (1 << 64) - 1
            return value - (value >> 63 << 64), position + count + 1
    raise ValueError("a number is cut short")


def write_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(data):
        key, position = read_varint(data, position)
        number = key >> 3
        wire = key & 7
        if number < 1 or wire not in (0, 1, 2, 5):
            raise ValueError("it holds bytes that are not a protobuf field")
        if wire == 0:
            value, position = read_varint(data, position)
            yield number, value
            continue
        length, position = read_varint(data, position) if wire == 2 else (8 if wire == 1 else 4, position)
        if not 0 <= length <= len(data) - position:
            raise ValueError(f"it is truncated: {abs(position + length - len(data)):,} bytes are missing")
        yield number, data[position : position + length]
        position += length


def parse(data: Buffer) -> Message:
    """Return each field's values by number: integers for varints, views of `data` for the rest."""
    if not isinstance(data, Buffer):
        raise ValueError("a number stands where a message is expected")
    message: Message = defaultdict(list)
    for number, value in _fields(memoryview(data)):
        message[number].append(value)
    return message


def integers(values: list[Any]) -> list[int]:
    """Read a repeated integer field, packed or not."""
    found = []
    for value in values:
        if isinstance(value, int):
            found.append(value)
            continue
        position = 0
        while position < len(value):
            number, position = read_varint(value, position)
            found.append(number)
    return found


def text(value: memoryview) -> str:
    return value.tobytes().decode()
