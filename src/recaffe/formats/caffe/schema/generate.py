"""Compiles the .proto files into compiled.py: `python -m recaffe.formats.caffe.schema.generate`.

Needs grpcio-tools, for protoc. The result holds descriptors and no code, so unlike protoc's own
Python output it is tied to no version of the protobuf runtime.
"""

import base64
import copy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

HERE = Path(__file__).parent
TARGET = HERE / "compiled.py"
# No fork numbers a field or an enum value from here on, so none can be mistaken for ours.
FIRST_OWN_NUMBER = 2001


def module_source() -> str:
    """What compiled.py should contain."""
    bvlc, additions = _run_protoc()
    public, superset = _joined(bvlc, _harmless(additions, bvlc)), _joined(bvlc, additions)
    source = '"""Written by `python -m recaffe.formats.caffe.schema.generate`. Do not edit."""\n'
    for name, file in (("BVLC", bvlc), ("PUBLIC", public), ("SUPERSET", superset)):
        file.name = "caffe.proto"
        _tidy(file.message_type)
        lines = textwrap.fill(base64.b64encode(file.SerializeToString()).decode(), 100)
        source += f'\n{name} = """\n{lines}\n"""\n'
    return source


def _run_protoc() -> list[FileDescriptorProto]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "descriptors")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{HERE}", f"-o{output}"]
        subprocess.run([*protoc, "bvlc.proto", "additions.proto"], check=True)
        return list(FileDescriptorSet.FromString(output.read_bytes()).file)


def _joined(bvlc: FileDescriptorProto, additions: FileDescriptorProto) -> FileDescriptorProto:
    joined = copy.deepcopy(bvlc)
    _merge(joined.message_type, additions.message_type)
    _merge(joined.enum_type, additions.enum_type)
    return joined


def _harmless(additions: FileDescriptorProto, bvlc: FileDescriptorProto) -> FileDescriptorProto:
    """The additions, less the fields that replace one of BVLC's or keep a contested number."""
    kept, theirs = copy.deepcopy(additions), {message.name for message in bvlc.message_type}
    for message in kept.message_type:
        if message.name in theirs:
            for field in [field for field in message.field if field.number < FIRST_OWN_NUMBER]:
                message.field.remove(field)
    return kept


def _merge(declarations: Any, additions: Any) -> None:
    """Messages and enums of the same name are joined; a field of the same name is replaced."""
    by_name = {declaration.name: declaration for declaration in declarations}
    for addition in additions:
        existing = by_name.get(addition.name)
        if existing is None:
            declarations.append(addition)
        elif hasattr(existing, "number"):
            existing.CopyFrom(addition)
        else:
            for part in ("field", "nested_type", "enum_type", "value"):
                if hasattr(existing, part):
                    _merge(getattr(existing, part), getattr(addition, part))


def _tidy(messages: Any) -> None:
    for message in messages:
        _tidy(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")
            if field.type_name:
                field.type_name = field.type_name.replace(".caffe.additions.", ".caffe.")


if __name__ == "__main__":
    TARGET.write_text(module_source(), encoding="ascii", newline="\n")
