"""Opening an ONNX file, and choosing the shapes of its inputs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from recaffe.errors import FileError, UsageError
from recaffe.formats.caffe import binary
from recaffe.formats.files import PathLike, read_bytes
from recaffe.graph.ops import Shape

OLDEST_OPSET = 7  # Before it, broadcasting had other rules.
USUAL_SIDE = 224


def read_onnx(path: PathLike) -> onnx.ModelProto:
    """The model with any weights that lie beside it, and its own functions written out."""
    try:
        model = onnx.ModelProto.FromString(read_bytes(path, binary.ONNX))
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        with binary.open_message(path, binary.ONNX):
            raise DecodeError
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise FileError(
            f"{path}: cannot read its weights, which must lie beside it in their own file: {error}"
        ) from None
    return with_functions_inlined(model, os.fspath(path))


def with_functions_inlined(model: onnx.ModelProto, origin: str) -> onnx.ModelProto:
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version < OLDEST_OPSET:
            raise FileError(
                f"{origin}: its opset is {opset.version}, and the oldest that can be read is "
                f"{OLDEST_OPSET}. Export it again, or raise it with onnx.version_converter."
            )
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def declared_shapes(model: onnx.ModelProto) -> dict[str, tuple[int | None, ...] | None]:
    """The inputs' declared shapes.

    A free size is None, and so is a shape that the file leaves out.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    shapes: dict[str, tuple[int | None, ...] | None] = {}
    for value in (value for value in model.graph.input if value.name not in weights):
        tensor = value.type.tensor_type
        is_stated = tensor.HasField("shape") or not value.type.HasField("tensor_type")
        sizes = (d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
        shapes[value.name] = tuple(n if n >= 0 else None for n in sizes) if is_stated else None
    return shapes


def input_shapes(
    model: onnx.ModelProto,
    origin: str,
    given: Mapping[str, Sequence[int]] | None = None,
    batch: int = 1,
    side: int = USUAL_SIDE,
) -> dict[str, Shape]:
    """The shapes that are `given`, where "" is the first input, and else the declared ones.

    Of the free sizes, the first axis gets `batch` and an image's height and width get `side`.
    """
    declared = declared_shapes(model)
    shapes = {name or next(iter(declared), ""): tuple(s) for name, s in (given or {}).items()}
    if unknown := [name for name in shapes if name not in declared]:
        known = ", ".join(map(repr, declared)) or "none"
        raise UsageError(f"{origin}: --shape names {unknown[0]!r}, but the inputs are {known}")
    for name, sizes in declared.items():
        if name in shapes:
            if sizes is not None and len(sizes) != len(shapes[name]):
                raise UsageError(
                    f"{origin}: input {name!r} has {len(sizes)} axes, not {shapes[name]}"
                )
        elif sizes is None or None in sizes[1 : 2 if len(sizes) == 4 else None]:
            raise UsageError(
                f"{origin}: the file leaves the size of input {name!r} open. Give it, as in "
                f"`recaffe import --shape {name}=1,3,224,224`"
            )
        else:
            shapes[name] = tuple(
                (side if i else batch) if n is None else n for i, n in enumerate(sizes)
            )
    return {name: shapes[name] for name in declared}
