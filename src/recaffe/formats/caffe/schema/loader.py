"""Turns a compiled schema into the names that a `_pb2` module would have."""

import base64
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper


def load(encoded_descriptor: str, module: str) -> dict[str, Any]:
    """The classes, enums and enum values of a schema, made to be pickled as part of `module`."""
    # A pool of its own: other packages register `caffe.*` names in the default one.
    pool: Any = descriptor_pool.DescriptorPool()
    file = pool.AddSerializedFile(base64.b64decode(encoded_descriptor))
    names: dict[str, Any] = {"DESCRIPTOR": file}
    for name, message in file.message_types_by_name.items():
        names[name] = message_factory.GetMessageClass(message)
        names[name].__module__ = module
    for name, enum in file.enum_types_by_name.items():
        names[name] = EnumTypeWrapper(enum)
        names.update((value.name, value.number) for value in enum.values)
    return names
