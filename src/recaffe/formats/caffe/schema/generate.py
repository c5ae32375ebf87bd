"""Compiles the .proto files into compiled.py: `python -m recaffe.formats.caffe.schema.generate`.

Needs grpcio-tools, for protoc. The result holds descriptors and no code, so unlike protoc's own
Python output it is tied to no version of the protobuf runtime.
"""

import base64
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

HERE = Path(__file__).parent
TARGET = HERE / "compiled.py"


def module_source() -> str:
    """What compiled.py should contain."""
    bvlc, additions = _run_protoc()
    superset = FileDescriptorProto()
    superset.CopyFrom(bvlc)
    _merge(superset.message_type, additions.message_type)
    _merge(superset.enum_type, additions.enum_type)
    source = '"""Written by `python -m recaffe.formats.caffe.schema.generate`. Do not edit."""\n'
    for name, file in (("BVLC", bvlc), ("SUPERSET", superset)):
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
