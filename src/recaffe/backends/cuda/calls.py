"""Lowering the steps that cuDNN and cuBLAS compute."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from recaffe.backends.cuda import cublas, cudnn, own_ops
from recaffe.backends.cuda.epilogues import LibraryEpilogue, as_library_epilogue
from recaffe.backends.cuda.launch import Call, Launch, Unsupported
from recaffe.backends.cuda.trials import StepTrials, Way, describe
from recaffe.backends.gpu.kernel import Target
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.templates import batched
from recaffe.backends.gpu.walk import unfuse
from recaffe.backends.tuning import Tuner
from recaffe.errors import DeviceError
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.scalar import COPY
from recaffe.graph.views import Order, View, channels_last, dense_strides, plain_order

if TYPE_CHECKING:
    from recaffe.backends.cuda.runtime import Runtime

Heavy = own_ops.LibraryConvolution | own_ops.Pointwise | own_ops.Products | ops.MatrixProduct

# How far down a library's own ranking of its algorithms the tuner looks.
_RANKS = range(5)


def library_order(op: ops.Op, rank: int) -> Order:
    """The order of axes in which the library writes this op's result."""
    is_image = isinstance(op, own_ops.Pointwise | own_ops.LibraryConvolution)
    return channels_last(rank) if is_image else plain_order(rank)


class Libraries:
    def __init__(
        self, runtime: Runtime, target: Target, tensor_cores: bool, tuner: Tuner, trials: StepTrials
    ) -> None:
        self._runtime, self._target, self._tensor_cores = runtime, target, tensor_cores
        self._tuner, self._trials = tuner, trials

    def supports(self, step: Step) -> bool:
        with contextlib.suppress(Unsupported):
            return bool(self._whole(step, 0))
        return False

    def first_way(self, step: Step) -> Sequence[Launch]:
        """The launches of the first of `ways`.

        The library is asked only when this is called, which spares those who do not tune.
        """
        return self.ways(step)[0](step)

    def ways(self, step: Step) -> list[Way]:
        """The ways to compute a step: one library call, or else a call and then a map."""
        if not self.supports(replace(step, scratch=[])):
            return [self._in_two]
        return [*self._ranked(), *[self._in_two] * isinstance(step.op, ops.Fused)]

    def _ranked(self) -> list[Way]:
        return [functools.partial(self._whole, rank=rank) for rank in _RANKS]

    def _in_two(self, step: Step) -> list[Launch]:
        op, inputs, (expression, operands, outputs) = unfuse(step)
        shape, dtype = outputs[0].shape, inputs[0].dtype
        # cuDNN writes the type that it reads. cuBLAS can also write float32.
        if not isinstance(op, own_ops.LibraryConvolution) and outputs[0].dtype != dtype:
            dtype = "float32"
        strides = dense_strides(shape, library_order(op, len(shape)))
        result = step.new_scratch(shape, dtype)._replace(strides=strides)
        core = Step(op, inputs, [result], step.origins, step.scratch)
        try:
            first = self._trials.fastest(self._tuner, core, self._ranked())
        except Unsupported:
            shapes = " and ".join(str(view.shape) for view in inputs)
            raise DeviceError(f"NVIDIA's libraries have no kernel for {op} on {shapes}") from None
        return [*first, map_launch(self._target, expression, [result, *operands], outputs)]

    def _whole(self, step: Step, rank: int) -> list[Launch]:
        launches = self._call(step, rank)
        # Some kernels turn NaN into 0 in their ReLU, which would hide that a net has diverged.
        # Nothing says which, so each is tried.
        if (fused := as_library_epilogue(unfuse(step)[2])) and fused.relu:
            key = f"{describe(step)} {self._tensor_cores} {rank}"
            if not self._trials.keeps_nan(key, step, functools.partial(self._call, rank=rank)):
                raise Unsupported
        return launches

    def _call(self, step: Step, rank: int) -> list[Launch]:
        op, (first, second), epilogue = unfuse(step)
        if (fused := as_library_epilogue(epilogue)) is None:
            raise Unsupported
        output, casts = epilogue.outputs[0], []
        if fused.bias and fused.bias.dtype != output.dtype:
            bias = step.new_scratch(fused.bias.shape, output.dtype)
            casts.append(map_launch(self._target, COPY, [fused.bias], [bias]))
            fused = fused._replace(bias=bias)
        if isinstance(op, own_ops.LibraryConvolution):
            return [*casts, self._convolution(step, op, (first, second, output), fused, rank)]
        return [*casts, self._product(step, op, (first, second, output), fused, rank)]

    def _convolution(
        self,
        step: Step,
        op: own_ops.LibraryConvolution,
        views: tuple[View, View, View],
        fused: LibraryEpilogue,
        rank: int,
    ) -> Call:
        (first, _, output), (residual, bias, relu) = views, fused
        order = library_order(op, len(output.shape))
        if output.dtype != first.dtype or not all(
            v.is_dense(order) for v in (output, residual or output)
        ):
            raise Unsupported
        # Only this form has kernels of its own.
        if fused != LibraryEpilogue() and not (bias and isinstance(op.core, ops.Convolution)):
            raise Unsupported
        bias = bias and bias.reshape((1, bias.size, *[1] * (len(order) - 2)))
        problem = cudnn.FusedConvolution(op.core, *views, residual, bias, relu)
        return self._runtime.cudnn.launch(step, problem, self._tensor_cores, rank)

    def _product(
        self,
        step: Step,
        op: ops.Op,
        views: tuple[View, View, View],
        fused: LibraryEpilogue,
        rank: int,
    ) -> Call:
        (a, b, output), (residual, bias, relu) = views, fused
        groups = b.shape[0] if isinstance(op, own_ops.Pointwise) else 0
        if output.dtype not in (a.dtype, "float32") or (bias and groups > 1):
            raise Unsupported
        a, output = matrices(a, groups), matrices(output, groups)
        problem = cublas.FusedMatmul(
            a, matrices(b, 0), output, residual and matrices(residual, groups), bias, relu
        )
        rounds = self._tensor_cores and op != own_ops.Products(is_exact=True)
        return self._runtime.cublas.launch(step, problem, rounds, rank)


def matrices(view: View, groups: int) -> View:
    """The view as (batch, rows, columns).

    Given `groups`, it is an image, with a row for each position.
    """
    if not groups:
        return batched(view)
    channels = view.shape[1]
    rows = view.permute(channels_last(len(view.shape)))
    grouped = rows.reshape((view.size // channels, groups, channels // groups))
    if grouped is None:
        raise Unsupported
    return grouped.permute((1, 0, 2))
