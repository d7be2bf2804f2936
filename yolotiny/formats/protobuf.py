"""The few protobuf messages that we read, declared here so that reading needs neither Paddle nor onnx.

Each field is its number, its type, and `*` if it repeats. Fields that are not declared are passed over.
"""

from functools import cache
from typing import Any

from yolotiny.files.disk import Buffer

_MESSAGES = {
    # From Paddle's framework.proto.
    "Program": {"blocks": "1 Block *"},
    "Block": {"vars": "3 Variable *", "ops": "4 Operator *"},
    "Variable": {"name": "1 bytes", "type": "2 VariableType", "persistable": "3 bool"},
    "VariableType": {"kind": "1 int32", "dense": "3 DenseTensor"},
    "DenseTensor": {"tensor": "1 TensorDescription"},
    "TensorDescription": {"dtype": "1 int32", "dims": "2 int64 *"},
    "Operator": {"inputs": "1 Slot *", "outputs": "2 Slot *", "type": "3 bytes", "attrs": "4 Attribute *"},
    "Slot": {"name": "1 bytes", "variables": "2 bytes *"},
    "Attribute": {
        "name": "1 bytes",
        "kind": "2 int32",
        "i": "3 int32",
        "f": "4 float",
        "s": "5 bytes",
        "ints": "6 int32 *",
        "floats": "7 float *",
        "b": "10 bool",
        "l": "13 int64",
        "longs": "15 int64 *",
        "doubles": "16 double *",
        "double": "19 double",
    },
    # From onnx.proto. The graph stays bytes, so that it can be hashed.
    "OnnxModel": {"graph": "7 bytes", "metadata": "14 OnnxEntry *"},
    "OnnxEntry": {"key": "1 bytes", "value": "2 bytes"},
    "OnnxGraph": {"initializers": "5 OnnxTensor *"},
    "OnnxTensor": {"dims": "1 int64 *", "dtype": "2 int32", "floats": "4 float *", "name": "8 bytes", "raw": "9 bytes"},
    # With no field declared, only the outermost lengths are checked.
    "Envelope": {},
}


class CutShortError(ValueError):
    """A message ends in the middle of a field."""


@cache
def message_type(name: str) -> Any:
    """Return the class of a declared message."""
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@cache
def _pool() -> Any:
    """Build a pool of our own, which cannot clash with the messages of Paddle or onnx."""
    from google.protobuf import descriptor_pb2, descriptor_pool

    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="yolotiny.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field_name, declaration in fields.items():
            number, kind, *repeats = declaration.split()
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type = kinds.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def parse(name: str, data: Buffer) -> Any:
    """Parse `data` as the named message. Raises ValueError if it is not one."""
    from google.protobuf.message import DecodeError

    try:
        return message_type(name).FromString(data)
    except DecodeError:
        if name == "Envelope":
            raise CutShortError("it ends in the middle of a field") from None
    parse("Envelope", data)
    raise ValueError("its fields cannot be read")
