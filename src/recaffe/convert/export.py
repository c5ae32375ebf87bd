"""Writing a trained model as ONNX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from recaffe.convert.check import TOLERANCE
from recaffe.errors import UsageError
from recaffe.formats.atomic import atomic_file, protect_inputs
from recaffe.formats.files import PathLike
from recaffe.formats.metadata import as_properties
from recaffe.net import calibration as int8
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
    precision: str = "float32",
    calibration: PathLike | None = None,
    level: int | None = None,
    stages: Sequence[str] = (),
    check: bool = True,
    tolerance: float = TOLERANCE,
    on_checked: Callable[[float], object] | None = None,
) -> ModelProto:
    """Write a model as ONNX, and return what was written. It needs recaffe[onnx].

    `shapes` gives inputs other shapes, by name. A training definition is exported as
    `recaffe.load` runs it. The batch size is free unless `fixed_batch`. In the `precision`
    int8 it is a QDQ model, by the `calibration` file or the one beside the weights. A float32
    model is written only if it agrees with the net on random numbers; `on_checked` gets the error.
    """
    try:
        import onnx
    except ImportError:
        raise UsageError('Exporting needs ONNX: pip install "recaffe[onnx]"') from None
    from recaffe.convert.export_check import check_export
    from recaffe.convert.to_onnx import to_onnx

    if precision not in ("float32", "int8"):
        raise UsageError(f"ONNX is written in float32 or int8, not {precision}")
    int8.check_request(precision, False, calibration)
    protect_inputs([model, weights, calibration], output)
    file = open_model(model, level, stages)
    if (source := data_layer(file.definition)) and (
        source.type not in _FED_BY_HAND or has_loss(file.definition)
    ):
        first = (shapes or {}).get("") or (shapes or {}).get(source.top[0])
        file = file.with_definition(deploy_definition(file, tuple(first[1:]) if first else None))
    net = open_trained(with_shapes(file, shapes), weights, device="reference")
    ranges = None
    if calibration is not None:
        ranges = int8.named_ranges(net.layers, calibration)
    elif precision == "int8":
        ranges = int8.ranges_beside(net.layers, weights or model)
    exported = to_onnx(net, dynamic_batch=not fixed_batch, ranges=ranges)
    error = check_export(net, exported, tolerance) if check and ranges is None else None
    if on_checked and error is not None:
        on_checked(error)
    onnx.helper.set_model_props(exported, as_properties(file.metadata))
    with atomic_file(output) as staged:
        staged.write_bytes(exported.SerializeToString())
    return exported
