"""Convolutions as cuDNN execution plans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from recaffe.backends.convolution.problem import AnyConvolution
from recaffe.backends.cuda.cudnn_api import Descriptor, Value, library
from recaffe.backends.cuda.launch import Addresses, Call, Unsupported, alignment, without_place
from recaffe.backends.cuda.libraries import CallFailed
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View, channels_last, dense_strides

_TYPES = {"float32": Value.DATA_FLOAT, "float16": Value.DATA_HALF, "bfloat16": Value.DATA_BFLOAT16}
# Each op's operation, and its names for our two inputs and our output.
_OPERATIONS: dict[type[ops.Op], tuple[str, tuple[str, str, str]]] = {
    ops.Convolution: ("FORWARD", ("x", "w", "y")),
    ops.ConvolutionDataGradient: ("BACKWARD_DATA", ("dy", "w", "dx")),
    ops.ConvolutionWeightGradient: ("BACKWARD_FILTER", ("x", "dy", "dw")),
}
# Engines with these notes give other bits each time, or fewer good ones than the type has.
_INEXACT = {
    Value.NUMERICAL_NOTE_NONDETERMINISTIC,
    Value.NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
    Value.NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    Value.NUMERICAL_NOTE_WINOGRAD,
    Value.NUMERICAL_NOTE_WINOGRAD_TILE_13x13,
    Value.NUMERICAL_NOTE_FFT,
}
_MOST_NOTES = 16
_MOST_WORKSPACE = 1 << 30


class FusedConvolution(NamedTuple):
    """A task for cuDNN: output = relu(op(first, second) + residual + bias).

    The last three are optional.
    """

    op: AnyConvolution
    first: View
    second: View
    output: View
    residual: View | None = None
    bias: View | None = None
    relu: bool = False

    @property
    def views(self) -> dict[int, View]:
        """The operands, by their numbers in the operation graph."""
        return {number: view for number, view in enumerate(self) if isinstance(view, View)}


class Plan(NamedTuple):
    descriptor: Descriptor
    engine: int
    workspace_bytes: int


class Cudnn:
    def __init__(self) -> None:
        self.handle = library().create("Create")
        self._plans: dict[object, tuple[list[Plan], Iterator[Plan]]] = {}

    def launch(self, step: Step, problem: FusedConvolution, tensor_cores: bool, rank: int) -> Call:
        """The plan at place `rank` in the order that cuDNN's heuristics recommend."""
        key = (*[without_place(x) if isinstance(x, View) else x for x in problem], tensor_cores)
        if key not in self._plans:
            self._plans[key] = [], self._search(FusedConvolution(*key[:-1]), tensor_cores)  # type: ignore[arg-type]
        found, more = self._plans[key]
        found += itertools.islice(more, max(0, rank + 1 - len(found)))
        if rank >= len(found):
            raise Unsupported
        workspace = step.new_scratch((found[rank].workspace_bytes,), "uint8")
        start = functools.partial(self._start, found[rank], problem, workspace)
        return Call(f"cuDNN engine {found[rank].engine}", start)

    def _start(
        self,
        plan: Plan,
        problem: FusedConvolution,
        workspace: View,
        address: Addresses,
        stream: int,
    ) -> None:
        pack = Descriptor(
            "VARIANT_PACK",
            unique_ids=list(problem.views),
            data_pointers=[address(view) for view in problem.views.values()],
            workspace=address(workspace),
        )
        library().call("SetStream", self.handle, stream)
        library().call("BackendExecute", self.handle, plan.descriptor.pointer, pack.pointer)

    def _search(self, problem: FusedConvolution, tensor_cores: bool) -> Iterator[Plan]:
        refused = _INEXACT if tensor_cores else _INEXACT | {Value.NUMERICAL_NOTE_TENSOR_CORE}
        for configuration in self._configurations(problem):
            (engine,) = configuration.descriptors("engine", "ENGINE")
            behavior = engine.numbers("behavior_note", _MOST_NOTES)
            # Those that compile at run time would cost each process a second for each layer.
            if Value.BEHAVIOR_NOTE_RUNTIME_COMPILATION in behavior:
                continue
            if refused.intersection(engine.numbers("numerical_note", _MOST_NOTES)):
                continue
            try:
                plan = Descriptor("EXECUTION_PLAN", handle=self.handle, engine_config=configuration)
            except CallFailed:
                continue
            (size,) = plan.numbers("workspace_size")
            if size <= _MOST_WORKSPACE:
                yield Plan(plan, engine.numbers("global_index")[0], size)

    def _configurations(self, problem: FusedConvolution) -> Iterator[Descriptor]:
        try:
            graph = Descriptor("OPERATIONGRAPH", ops=operations(problem), handle=self.handle)
            heuristics = Descriptor("ENGINEHEUR", operation_graph=graph, mode=Value.HEUR_MODE_A)
            yield from heuristics.descriptors("results", "ENGINECFG", heuristics.count("results"))
        except CallFailed:
            return


def operations(problem: FusedConvolution) -> list[Descriptor]:
    """The nodes of the problem's operation graph."""
    kind, names = _OPERATIONS[type(problem.op)]
    tensors = {n: _tensor(n, view) for n, view in problem.views.items()}
    first, second, output = tensors[1], tensors[2], tensors[3]
    stages = [(Value.POINTWISE_ADD, {"bdesc": tensors[n]}) for n in (4, 5) if n in tensors]
    stages += [(Value.POINTWISE_RELU_FWD, {})] * problem.relu
    between = problem.output._replace(offset=0, dtype="float32")
    results = [_tensor(10 + i, between, virtual=True) for i in range(len(stages))]
    results.append(output)

    named = dict(zip(names, (first, second, results[0]), strict=True))
    sizes = dict(zip(names, [view.shape[2:] for view in problem[1:4]], strict=True))
    inner, outer = (sizes.get(name) or sizes[f"d{name}"] for name in "xy")
    settings = _convolution(problem.op.window, inner, outer)
    nodes = [
        Descriptor(f"OPERATION_CONVOLUTION_{kind}", conv_desc=settings, alpha=1, beta=0, **named)
    ]
    for (mode, operand), (x, y) in zip(stages, itertools.pairwise(results), strict=True):
        function = Descriptor("POINTWISE", mode=mode, math_prec=Value.DATA_FLOAT)
        ends = {"xdesc": x, "ydesc": y, "alpha1": 1, "alpha2": 1, **operand}
        nodes.append(Descriptor("OPERATION_POINTWISE", pw_descriptor=function, **ends))
    return nodes


def _convolution(window: ops.Window, inner: ops.Shape, outer: ops.Shape) -> Descriptor:
    after = [
        max(pad, (m - 1) * stride + dilation * (kernel - 1) + 1 - n - pad)
        for n, m, kernel, stride, pad, dilation in zip(inner, outer, *window, strict=True)
    ]
    # cuDNN has no convolution over one axis, so those get a second, of size 1.
    added = max(0, 2 - len(inner))
    return Descriptor(
        "CONVOLUTION",
        comp_type=Value.DATA_FLOAT,
        conv_mode=Value.CROSS_CORRELATION,
        spatial_dims=len(inner) + added,
        pre_paddings=[*window.pad, *[0] * added],
        post_paddings=[*after, *[0] * added],
        dilations=[*window.dilation, *[1] * added],
        filter_strides=[*window.stride, *[1] * added],
    )


def _tensor(number: int, view: View, virtual: bool = False) -> Descriptor:
    shape = view.shape + (1,) * (4 - len(view.shape))
    # cuDNN reads the layout off the strides, even those of axes of size 1.
    strides = dense_strides(shape, channels_last(len(shape)))
    return Descriptor(
        "TENSOR",
        data_type=_TYPES[view.dtype],
        dimensions=shape,
        strides=strides,
        unique_id=number,
        byte_alignment=alignment(view),
        is_virtual=virtual,
    )
