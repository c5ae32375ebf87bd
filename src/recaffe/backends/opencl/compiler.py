"""The OpenCL back end's part in the shared pipeline."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.base import Options, Program
from recaffe.backends.gpu import depthwise, render
from recaffe.backends.gpu.alignment import Realigned
from recaffe.backends.gpu.kernel import Launch, Target
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.overflow import Overflow
from recaffe.backends.gpu.walk import unfuse
from recaffe.backends.opencl import plans
from recaffe.backends.opencl.device import OpenClDevice
from recaffe.backends.opencl.executable import Lowered, OpenClExecutable
from recaffe.backends.opencl.hardware import Engine
from recaffe.backends.opencl.kernels import convolution, winograd
from recaffe.backends.opencl.kernels.gemm import Axes, Matrix, Multiplier
from recaffe.backends.opencl.selection import (
    Convolving,
    HeavyOp,
    Pack,
    Planned,
    WinogradWeights,
    select,
)
from recaffe.backends.opencl.trial import Trial
from recaffe.backends.pipeline import Executable, PipelineCompiler
from recaffe.errors import DeviceError
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.passes.precision import narrow
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Function, Node
from recaffe.graph.views import Order, View, channels_last


class OpenClCompiler(PipelineCompiler[Lowered]):
    """Images lie channels-last."""

    backend: OpenClDevice

    def __init__(self, backend: OpenClDevice, options: Options) -> None:
        if options.precision not in ("float32", "fp16"):
            raise DeviceError(
                f"{backend.name} computes in float32 or fp16, not {options.precision}"
            )
        super().__init__(backend, options)
        self._is_narrow = options.precision == "fp16"
        self.engine: Engine = backend.hardware.fp16_engine if self._is_narrow else "float"
        self._overflow = Overflow(backend) if self._is_narrow else None

    def device_description(self) -> str:
        return f"{self.backend.identity}\n{self.backend.hardware}"

    def compile(self, function: Function, inputs: Sequence[View]) -> Program:
        return Realigned(self.backend, super().compile, function, inputs)

    def select(self, function: Function) -> Function:
        if self._is_narrow:
            function = narrow(function, "float16")
        return select(function, self.engine, self.choose)

    def choose(self, problem: HeavyOp) -> plans.Plan:
        ranked = plans.ranked(self.backend.hardware, self.engine, problem.products(self.engine))
        if 0 in problem.output or 0 in problem.shapes[0]:
            return ranked[0]
        trial = Trial(lambda: OpenClCompiler(self.backend, self.options), problem, ranked)
        return self.tuner.choose(str(problem), ranked, trial.measure)

    def takes_epilogue(self, node: Node) -> bool:
        return isinstance(node.op, Planned) or render.takes_epilogue(node)

    def input_order(self, node: Node, position: int) -> Order | None:
        op = _core(node.op)
        if isinstance(op, Planned) and isinstance(op.core, Convolving):
            images = 2 if isinstance(op.core, ops.ConvolutionWeightGradient) else 1
            return channels_last(node.inputs[0].ndim) if position < images else None
        return None

    def accepts(self, node: Node, position: int, view: View, order: Order) -> bool:
        return view.shape[1] == 1 or view.strides[1] == 1

    def output_order(self, node: Node) -> Order | None:
        match _core(node.op):
            case Pack(order):
                return order
            case WinogradWeights():
                return winograd.PLANES
            case Planned(ops.ConvolutionWeightGradient()):
                return tuple(range(node.outputs[0].ndim))
            case Planned():
                return channels_last(node.outputs[0].ndim)
        return None

    def writes_with_gaps(self, node: Node) -> bool:
        return not isinstance(node.op, Pack | WinogradWeights)

    def lower(self, step: Step) -> Lowered:
        alarm = self._overflow.alarm(step.origins) if self._overflow else None
        launches = self._launches(step, self.backend.target._replace(alarm=alarm))
        op = _core(step.op)
        if isinstance(op, Planned):
            return Lowered(launches, step.origins, str(op.plan or "depthwise"), op.flops)
        return Lowered(launches, step.origins, launches[-1].label)

    def link(self, steps: Sequence[Step], lowered: Sequence[Lowered]) -> Executable:
        return OpenClExecutable(self.backend, lowered, self._overflow)

    def _launches(self, step: Step, target: Target) -> list[Launch]:
        op, inputs, epilogue = unfuse(step)
        match op:
            case Pack():
                return [map_launch(target, COPY, inputs, step.outputs)]
            case WinogradWeights():
                return [winograd.weights_launch(target, inputs[0], step.outputs[0], op.flipped)]
            case Planned(core, None):
                assert isinstance(core, Convolving)
                return depthwise.launches(target, step, core, inputs, epilogue)
            case Planned(core, plans.Plan(tile, splits, patch)):
                multiplier = Multiplier(target, step, self.engine, tile, splits)
                if isinstance(core, ops.MatrixProduct):
                    a, b = Matrix(inputs[0], Axes((), (0,), (1,))), inputs[1]
                    return multiplier(a, Matrix(b, Axes((), (1,), (0,))), epilogue, a.axes)
                if patch:
                    return winograd.launches(multiplier, core, patch, inputs, epilogue)
                return convolution.launches(multiplier, core, inputs, epilogue)
        return render.lower(step, target)


def _core(op: ops.Op) -> ops.Op:
    return op.core if isinstance(op, ops.Fused) else op
