"""From each step of a plan to its launches."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.convolution.ops import Arrange
from recaffe.backends.cpu import ops as cpu
from recaffe.backends.cpu.kernels import direct, winograd, winograd_gradient
from recaffe.backends.cpu.kernels.copy import copy_launch, map_launches, zero_launch
from recaffe.backends.cpu.kernels.depthwise import depthwise_launch, fits
from recaffe.backends.cpu.kernels.elementwise import random_launch
from recaffe.backends.cpu.kernels.epilogue import Epilogue
from recaffe.backends.cpu.kernels.indexing import indexing_launch
from recaffe.backends.cpu.kernels.interleave import interleave_launch
from recaffe.backends.cpu.kernels.launch import Launch, Machine, NewScratch
from recaffe.backends.cpu.kernels.packing import spaced_packing_launches
from recaffe.backends.cpu.kernels.partial_sums import PartialSums
from recaffe.backends.cpu.kernels.product import product_launches
from recaffe.backends.cpu.kernels.reduction import reduce_launches
from recaffe.backends.cpu.kernels.stencil import depthwise_gradient_launches, window_launch
from recaffe.backends.cpu.kernels.transforms import Transform
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.views import View


def lower(machine: Machine, step: Step) -> list[Launch]:
    op, inputs, outputs, scratch = step.op, step.inputs, step.outputs, step.new_scratch
    match op:
        case ops.Map():
            return map_launches(machine, op.expression, inputs, outputs, scratch)
        case ops.Fused():
            stored = len(outputs) - op.sums
            sums = PartialSums(outputs[stored:], scratch) if op.sums else None
            epilogue = Epilogue.of(op.epilogue, inputs[op.arity :], outputs[:stored])
            epilogue = epilogue._replace(sums=sums)
            launches = _heavy(machine, op.core, inputs[: op.arity], epilogue, scratch)
            return sums.around(machine, launches) if sums else launches
        case ops.Reduce():
            return reduce_launches(machine, op, inputs, outputs, scratch)
        case ops.Random():
            return [random_launch(machine, inputs[0], op.salt, outputs[0])]
        case ops.Gather() if inputs[0].size:
            return [indexing_launch(machine, op.axes, inputs[0], inputs[1:], outputs[0], False)]
        case ops.ScatterAdd() if inputs[0].size:
            scatter = indexing_launch(machine, op.axes, outputs[0], inputs[1:], inputs[0], True)
            return [zero_launch(machine, outputs[0]), scatter]
        case ops.Gather() | ops.ScatterAdd():
            return [zero_launch(machine, outputs[0])]
        case ops.MaxPool() if len(outputs) == 2:
            largest = Epilogue.into(outputs[0])
            return [window_launch(machine, "max", op.window, False, inputs[0], outputs[1], largest)]
        case Arrange():
            return [copy_launch(machine, inputs[0], outputs[0])]
        case cpu.Interleave():
            return [interleave_launch(machine, inputs, outputs[0])]
        case cpu.Pack():
            return spaced_packing_launches(machine, inputs[0], outputs[0], op.dtype, scratch)
        case cpu.WinogradWeights():
            transform = Transform("weights", op.outputs, op.kernel[-1])
            return [winograd.weights_launch(machine, inputs[0], outputs[0], transform, op.flipped)]
        case cpu.WinogradWeightGradient():
            x, y = inputs
            settings = op.window, op.groups, op.outputs
            return winograd_gradient.weight_gradient_launches(
                machine, *settings, x, y, outputs[0], scratch
            )
        case cpu.DepthwiseWeightGradient():
            x, y = inputs
            return depthwise_gradient_launches(machine, op.window, x, y, outputs[0], scratch)
    return _heavy(machine, op, inputs, Epilogue.into(outputs[0]), scratch)


def _heavy(
    machine: Machine, op: ops.Op, inputs: Sequence[View], epilogue: Epilogue, scratch: NewScratch
) -> list[Launch]:
    """Lower one of the ops that can take an epilogue."""
    x, other = inputs[0], inputs[-1]
    match op:
        case ops.MatrixProduct():
            return product_launches(machine, x, other, epilogue, scratch)
        case cpu.Direct():
            return [direct.forward_launch(machine, op.window, op.planar, x, other, epilogue)]
        case cpu.DirectDataGradient():
            return direct.transposed_launches(machine, op.window, x, other, epilogue)
        case cpu.DirectWeightGradient():
            settings = op.window, op.groups, op.planar
            return direct.weight_gradient_launches(machine, *settings, x, other, epilogue, scratch)
        case cpu.Winograd():
            shape = op.window, op.groups, op.outputs, machine.multiplier().tile(op.vectors)
            return winograd.convolution_launches(machine, *shape, x, other, epilogue, scratch)
        case cpu.Depthwise():
            is_strided_gradient = op.transposed and max(op.window.stride) > 1
            if fits(op.window, 1, epilogue.shape) and not is_strided_gradient:
                return [depthwise_launch(machine, op.window, op.transposed, x, other, epilogue)]
            return [window_launch(machine, "weigh", op.window, op.transposed, x, other, epilogue)]
        case ops.MaxPool():
            return [window_launch(machine, "max", op.window, False, x, None, epilogue)]
        case ops.MaxPoolGradient():
            return [window_launch(machine, "select", op.window, True, x, other, epilogue)]
        case ops.SumPool() | ops.SumPoolGradient():
            is_gradient = isinstance(op, ops.SumPoolGradient)
            return [window_launch(machine, "sum", op.window, is_gradient, x, None, epilogue)]
    raise NotImplementedError(f"the CPU back end has no kernel for {op}")
