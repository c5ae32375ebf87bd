"""The OpenCL back end's part in the shared pipeline."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.backends.base import Options, Program
from recaffe.backends.convolution.ops import Arrange
from recaffe.backends.convolution.problem import AnyConvolution, ConvolutionProblem
from recaffe.backends.gpu import depthwise, render
from recaffe.backends.gpu.alignment import Realigned
from recaffe.backends.gpu.dialect import OPENCL
from recaffe.backends.gpu.kernel import Launch, Target, power_of_two
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.overflow import Overflow
from recaffe.backends.gpu.walk import unfuse
from recaffe.backends.opencl import plans
from recaffe.backends.opencl.device import LEAST_GROUP_SIZE, OpenClDevice
from recaffe.backends.opencl.executable import Lowered, OpenClExecutable
from recaffe.backends.opencl.kernels import convolution, winograd
from recaffe.backends.opencl.kernels.gemm import Axes, Matrix, Multiplier
from recaffe.backends.opencl.programs import GroupTooLarge
from recaffe.backends.opencl.selection import Planned, WinogradWeights, select, suits_int8
from recaffe.backends.opencl.trial import Race
from recaffe.backends.pipeline import PipelineCompiler
from recaffe.errors import DeviceError
from recaffe.graph import ops
from recaffe.graph.passes.layout import Step
from recaffe.graph.passes.precision import narrow
from recaffe.graph.passes.quantize import quantize
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Function, Node
from recaffe.graph.views import Order, View, channels_last


class KernelWriter(PipelineCompiler[Lowered]):
    """Compiles programs whose kernels are built when first run. Images lie channels-last."""

    backend: OpenClDevice

    def __init__(self, backend: OpenClDevice, options: Options) -> None:
        if options.precision not in backend.precisions:
            known = f"{', '.join(backend.precisions[:-1])} or {backend.precisions[-1]}"
            raise DeviceError(f"{backend.name} computes in {known}, not {options.precision}")
        super().__init__(backend, options)
        self.hardware = backend.hardware
        self._overflow = Overflow(backend) if options.precision == "fp16" else None

    def device_description(self) -> str:
        return f"{self.backend.identity}\n{self.backend.hardware}"

    def select(self, function: Function) -> Function:
        if self.options.precision == "fp16":
            function = narrow(function, "float16")
        elif self.options.precision == "int8":
            function = quantize(function, self.options.ranges(function), suits_int8)
        return select(function, self.hardware, self.options.precision == "fp16", self.choose)

    def choose(self, problem: ConvolutionProblem) -> plans.Plan:
        ranked = plans.ranked(self.hardware, problem)
        if not problem.flops:
            return ranked[0]
        race = Race(self.backend, self._for_trials, problem, ranked)
        return self.tuner.choose(str(problem), ranked, race.measure)

    def takes_epilogue(self, node: Node) -> bool:
        return isinstance(node.op, Planned) or render.takes_epilogue(node)

    def input_order(self, node: Node, position: int) -> Order | None:
        op = _core(node.op)
        if isinstance(op, Planned) and isinstance(op.core, AnyConvolution):
            images = 2 if isinstance(op.core, ops.ConvolutionWeightGradient) else 1
            return channels_last(node.inputs[0].ndim) if position < images else None
        return None

    def accepts(self, node: Node, position: int, view: View, order: Order) -> bool:
        return view.shape[1] == 1 or view.strides[1] == 1

    def output_order(self, node: Node) -> Order | None:
        match _core(node.op):
            case Arrange(order) | WinogradWeights(order=order):
                return order
            case Planned(ops.ConvolutionWeightGradient()):
                return tuple(range(node.outputs[0].ndim))
            case Planned():
                return channels_last(node.outputs[0].ndim)
        return None

    def writes_with_gaps(self, node: Node) -> bool:
        return not isinstance(node.op, Arrange | WinogradWeights)

    def lower(self, step: Step) -> Lowered:
        alarm = self._overflow.alarm(step.origins) if self._overflow else None
        target = Target(OPENCL, self.hardware.units, self.hardware.group_size, alarm)
        launches, op = self._launches(step, target), _core(step.op)
        if isinstance(op, Planned):
            return Lowered(launches, step.origins, str(op.plan or "depthwise"), op.flops)
        return Lowered(launches, step.origins, launches[-1].label)

    def link(self, steps: Sequence[Step], lowered: Sequence[Lowered]) -> OpenClExecutable:
        return OpenClExecutable(self.backend, lowered, self._overflow)

    def _for_trials(self) -> KernelWriter:
        writer = KernelWriter(self.backend, Options())
        writer.hardware = self.hardware
        return writer

    def _launches(self, step: Step, target: Target) -> list[Launch]:
        op, inputs, epilogue = unfuse(step)
        match op:
            case Arrange():
                return [map_launch(target, COPY, inputs, step.outputs)]
            case WinogradWeights():
                return [winograd.weights_launch(target, inputs[0], step.outputs[0], op.flipped)]
            case Planned(core, None):
                assert isinstance(core, AnyConvolution)
                return depthwise.launches(target, step, core, inputs, epilogue)
            case Planned(core, plans.Plan(tile, splits, patch)):
                multiplier = Multiplier(target, step, op.engine, tile, splits)
                if isinstance(core, ops.MatrixProduct):
                    a, b = Matrix(inputs[0], Axes((), (0,), (1,))), inputs[1]
                    return multiplier(a, Matrix(b, Axes((), (1,), (0,))), epilogue, a.axes)
                if patch:
                    return winograd.launches(multiplier, core, patch, inputs, epilogue)
                return convolution.launches(multiplier, core, inputs, epilogue)
        return render.lower(step, target)


class OpenClCompiler(KernelWriter):
    """Compiles programs and builds their kernels at once.

    Only then is it known how large a group may be.
    """

    _linked: list[OpenClExecutable]

    def compile(self, function: Function, inputs: Sequence[View]) -> Program:
        return Realigned(self.backend, self._built, function, inputs)

    def link(self, steps: Sequence[Step], lowered: Sequence[Lowered]) -> OpenClExecutable:
        self._linked.append(super().link(steps, lowered))
        return self._linked[-1]

    def _built(self, function: Function, inputs: Sequence[View]) -> Program:
        with self._lock:
            prepared, self._linked = set(self._prepared), []
            program = super().compile(function, inputs)
            try:
                while self._linked:
                    self._linked.pop().build()
            except GroupTooLarge as error:
                if error.asked <= LEAST_GROUP_SIZE:
                    raise
                self.hardware = self.hardware._replace(group_size=power_of_two(error.asked) // 2)
                for number in set(self._prepared) - prepared:
                    del self._prepared[number]
            else:
                return program
            del program
            return self._built(function, inputs)


def _core(op: ops.Op) -> ops.Op:
    return op.core if isinstance(op, ops.Fused) else op
