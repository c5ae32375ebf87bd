"""Writing a trained model as ONNX."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from recaffe.errors import UsageError
from recaffe.formats.atomic import atomic_file, protect_inputs
from recaffe.formats.files import PathLike
from recaffe.runtime.deploy import data_layer, deploy_definition, has_loss
from recaffe.runtime.nets import open_model, open_trained, with_shapes

if TYPE_CHECKING:
    from onnx import ModelProto

# Without a loss, a net that begins with one of these is no training definition.
_FED_BY_HAND = ("DummyData", "MemoryData", "Python")


def export_onnx(
    model: PathLike,
    weights: PathLike | None,
    output: PathLike,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    fixed_batch: bool = False,
    level: int | None = None,
    stages: Sequence[str] = (),
) -> ModelProto:
    """Write a model as ONNX, and return what was written. It needs recaffe[onnx].

    `shapes` gives inputs other shapes, by name. A training definition is exported as
    `recaffe.load` runs it. The batch size is free unless `fixed_batch`.
    """
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise UsageError('Exporting needs ONNX: pip install "recaffe[onnx]"') from None
    from recaffe.convert.to_onnx import to_onnx

    protect_inputs([model, weights], output)
    file = open_model(model, level, stages)
    if (source := data_layer(file.definition)) and (
        source.type not in _FED_BY_HAND or has_loss(file.definition)
    ):
        first = (shapes or {}).get("") or (shapes or {}).get(source.top[0])
        file = file.with_definition(deploy_definition(file, tuple(first[1:]) if first else None))
    net = open_trained(with_shapes(file, shapes), weights, device="reference")
    exported = to_onnx(net, dynamic_batch=not fixed_batch)
    with atomic_file(output) as staged:
        staged.write_bytes(exported.SerializeToString())
    return exported
