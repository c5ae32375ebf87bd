"""Writing an ONNX model, or a PyTorch module, as Caffe's two files."""

from __future__ import annotations

import importlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from recaffe.convert.bvlc import check_target, for_bvlc
from recaffe.convert.check import TOLERANCE, Model, compare, on_reference
from recaffe.convert.writing import output_paths, write_draft
from recaffe.errors import DefinitionError, UsageError
from recaffe.formats.draft.model import Array, Value
from recaffe.formats.files import PathLike
from recaffe.formats.model_file import ModelFile
from recaffe.graph.ops import Shape
from recaffe.runtime.nets import open_net

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)


class Imported(NamedTuple):
    """The two files that were written, and what they hold."""

    model: str
    weights: str
    layers: int
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    # The outputs' largest relative error against the source, if that was checked.
    error: float | None


class _Job(NamedTuple):
    origin: str
    paths: tuple[str, str]
    # The layers that may stay for BVLC Caffe, or None if all may.
    allowed: frozenset[str] | None
    tolerance: float | None


def import_onnx(
    model: PathLike,
    output: PathLike | None = None,
    *,
    outputs: str | Sequence[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str = "recaffe",
    allow: str | Sequence[str] = (),
    check: bool = True,
    tolerance: float = TOLERANCE,
    example: ArrayLike | Mapping[str, ArrayLike] | None = None,
) -> Imported:
    """Write an ONNX file as OUTPUT.prototxt and OUTPUT.caffemodel. It needs recaffe[onnx].

    By default OUTPUT is the model's name, in the working directory. `outputs` names the tensors
    or nodes to end at, and `shapes` gives inputs their shapes. The `target` "bvlc" has only Caffe
    1.0's layers, and those that are named in `allow`. Nothing is written unless the result agrees
    with the source on the `example`, or on random numbers.
    """
    _need("onnx", "onnx")
    from recaffe.formats.onnx.source import declared_shapes, read_onnx

    allowed = check_target(target, allow)
    paths = output_paths(output or Path(model).stem, [model])
    job = _Job(
        os.fspath(model), paths, allowed if target == "bvlc" else None, tolerance if check else None
    )
    source = read_onnx(model)
    if example is not None and not isinstance(example, Mapping):
        example = {next(iter(declared_shapes(source)), ""): example}
    examples = {name: np.asarray(array) for name, array in (example or {}).items()}
    shapes = {**(shapes or {}), **{name: array.shape for name, array in examples.items()}}
    return _import(
        job, source, [outputs] if isinstance(outputs, str) else outputs, shapes, examples
    )


def import_torch(
    module: Any,
    example: Any,
    output: PathLike,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    target: str = "recaffe",
    allow: str | Sequence[str] = (),
    check: bool = True,
    tolerance: float = TOLERANCE,
) -> Imported:
    """As `import_onnx`, for a PyTorch module in evaluation mode. It needs recaffe[torch].

    `example` is its input, a tensor or a tuple of them, on which the result is checked against
    the module itself. BatchNorm stays a layer, so that the result can be trained.
    """
    torch = _need("torch", "torch")
    _need("onnxscript", "torch")
    from recaffe.formats.onnx.source import with_functions_inlined

    allowed, origin = check_target(target, allow), type(module).__name__
    paths = output_paths(output, [])
    job = _Job(origin, paths, allowed if target == "bvlc" else None, tolerance if check else None)
    arguments = tuple(map(torch.as_tensor, example if isinstance(example, tuple) else [example]))
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            results = [*_arrays(module(*(argument.clone() for argument in arguments)))]
        input_names = _names(input_names, "data", len(arguments))
        output_names = _names(output_names, "output", len(results))
        names = {"input_names": input_names, "output_names": output_names}
        program = torch.onnx.export(
            module, arguments, dynamo=True, optimize=False, verbose=False, **names
        )
    except torch.onnx.OnnxExporterError as error:
        raise DefinitionError(f"PyTorch cannot export {origin}: {error}") from error
    finally:
        for part, was_training in modes.items():
            part.training = was_training
    source = with_functions_inlined(program.model_proto, origin)
    examples = dict(zip(input_names, _arrays(arguments), strict=True))
    return _import(job, source, (), {}, examples, dict(zip(output_names, results, strict=True)))


def _need(package: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UsageError(f'Importing needs {package}: pip install "recaffe[{extra}]"') from None


def _arrays(result: Any) -> Iterator[Array]:
    """The tensors in a module's result, in the order of the exporter's outputs."""
    if isinstance(result, Mapping | list | tuple):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _arrays(part)
    elif result is not None:
        yield result.detach().cpu().numpy()


def _names(given: Sequence[str], stem: str, count: int) -> list[str]:
    if given and len(given) != count:
        raise UsageError(f"the module needs {count} name(s) in place of {list(given)}")
    return list(given) or ([stem] if count == 1 else [f"{stem}{n}" for n in range(count)])


def _import(
    job: _Job,
    source: ModelProto,
    outputs: Sequence[str],
    given: Mapping[str, Sequence[int]],
    examples: Mapping[str, Array],
    results: Mapping[str, Array] | None = None,
) -> Imported:
    """`results` are what the source's outputs should be, if something but ONNX says so."""
    from recaffe.formats.onnx.reader import fixed_sizes, metadata_of
    from recaffe.formats.onnx.source import input_shapes
    from recaffe.formats.onnx.walk import convert

    shapes = input_shapes(source, job.origin, given)
    draft, values = convert(source, job.origin, shapes, outputs)
    draft.name = Path(job.paths[0]).stem
    for name in fixed_sizes(source, job.origin, draft, shapes, outputs):
        log.warning(
            "%s leaves the size of %r free, but these layers hold only for %s. For another, "
            "import it again with --shape.",
            *(job.origin, name, shapes[name]),
        )
    if job.allowed is not None:
        draft = for_bvlc(draft, job.allowed, job.origin)

    error = None
    if job.tolerance is None:
        open_net(ModelFile(job.origin, draft.definition()), device="reference")
    else:
        feeds = {x: examples.get(x.name, _noise(source, x)) for x in draft.inputs}
        expected = _as_model(source, values, feeds, results or {}, job.origin)
        converted = on_reference(draft, feeds, job.origin)
        error = compare(draft, converted, expected, job.origin, job.tolerance)
    write_draft(draft, job.paths, metadata_of(source, job.origin))
    names = draft.blob_names()
    ends = ({names[value]: value.shape for value in end} for end in (draft.inputs, draft.outputs))
    return Imported(*job.paths, len(draft.steps), next(ends), next(ends), error)


def _noise(source: ModelProto, x: Value) -> Array:
    from onnx import TensorProto

    (kind,) = (
        each.type.tensor_type.elem_type for each in source.graph.input if each.name == x.name
    )
    random = np.random.default_rng(list(x.name.encode()))
    if kind in (TensorProto.UINT8, TensorProto.INT8):
        return random.integers(128, size=x.shape)
    return np.asarray(random.standard_normal(x.shape), np.float32)


def _as_model(
    source: ModelProto,
    values: Mapping[str, Value],
    feeds: Mapping[Value, Array],
    results: Mapping[str, Array],
    origin: str,
) -> Model:
    from recaffe.convert.onnx_runtime import run_onnx

    tensors = {value: name for name, value in values.items() if value not in feeds}

    def compute(wanted: Sequence[Value]) -> dict[Value, Array]:
        names = {value: tensors[value] for value in wanted if value in tensors}
        found = dict(results)
        if missing := [name for name in names.values() if name not in results]:
            found |= run_onnx(source, {x.name: feeds[x] for x in feeds}, missing, origin)
        return {value: found[name] for value, name in names.items()}

    return compute
