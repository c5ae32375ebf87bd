"""The CUDA back end's part in the pipeline."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from recaffe.backends.base import Options, Program
from recaffe.backends.cuda import own_ops
from recaffe.backends.cuda.calls import Heavy, Libraries, library_order, matrices
from recaffe.backends.cuda.cublas import leading_stride
from recaffe.backends.cuda.device import PRECISIONS, CudaDevice
from recaffe.backends.cuda.executable import CudaExecutable, Work
from recaffe.backends.cuda.launch import Launch, Unsupported
from recaffe.backends.cuda.order import delay_reuse
from recaffe.backends.cuda.patches import fold_launch, unfold_launch
from recaffe.backends.cuda.selection import Selection
from recaffe.backends.cuda.tiles import from_tiles_launch, to_tiles_launch
from recaffe.backends.gpu import depthwise, render
from recaffe.backends.gpu.alignment import Realigned
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.walk import unfuse
from recaffe.backends.pipeline import Executable, PipelineCompiler
from recaffe.errors import DeviceError
from recaffe.graph import ops
from recaffe.graph.cost import flops
from recaffe.graph.passes.layout import Step
from recaffe.graph.passes.precision import narrow
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Function, Node
from recaffe.graph.views import Order, View, channels_last, plain_order

# The part of the device's memory that a net may spend on letting its steps overlap.
_SPARE_SHARE, _MOST_SPARE_BYTES = 32, 512 << 20


class CudaCompiler(PipelineCompiler[Work]):
    def __init__(self, backend: CudaDevice, options: Options) -> None:
        self._cuda, self._runtime = backend, backend.runtime
        if options.precision not in backend.precisions:
            raise DeviceError(
                f"{backend.name} ({self._runtime.model}) has no precision {options.precision!r}; "
                f"choose one of {', '.join(backend.precisions)}"
            )
        super().__init__(backend, options)
        self.dtype: str = PRECISIONS[options.precision][0]
        self.tensor_cores = options.precision != "float32"
        self.target, self.trials = backend.target, backend.trials
        self.libraries = Libraries(
            self._runtime, self.target, self.tensor_cores, self.tuner, self.trials
        )
        self._is_trial = False

    def for_trial(self) -> CudaCompiler:
        """A compiler for functions that are already selected, whose memory goes with it."""
        # The libraries' algorithms are searched later, for the winning method alone.
        other = CudaCompiler(self._cuda, Options(self.options.precision))
        other._is_trial = True
        return other

    def device_description(self) -> str:
        return f"{self._runtime.model} {self._runtime.units} {self._runtime.versions}"

    def compile(self, function: Function, inputs: Sequence[View]) -> Program:
        with self._runtime.current():
            return Realigned(self.backend, super().compile, function, inputs)

    def select(self, function: Function) -> Function:
        if self._is_trial:
            return function
        narrowed = function if self.dtype == "float32" else narrow(function, self.dtype)
        return Selection(self, narrowed).run()

    def takes_epilogue(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, own_ops.Products):
            return False
        is_ours = isinstance(op, Heavy | own_ops.Fold | own_ops.FromTiles | own_ops.Depthwise)
        return is_ours or render.takes_epilogue(node)

    def input_order(self, node: Node, position: int) -> Order | None:
        op, rank = _core(node), node.inputs[position].ndim
        if isinstance(op, Heavy) and position < 2:
            is_matrix = isinstance(op, own_ops.Pointwise) and position == 1
            return plain_order(rank) if is_matrix else library_order(op, rank)
        if isinstance(op, own_ops.Depthwise):
            images = 2 if isinstance(op.core, ops.ConvolutionWeightGradient) else 1
            return channels_last(rank) if position < images else None
        return None

    def accepts(self, node: Node, position: int, view: View, order: Order) -> bool:
        op = _core(node)
        if isinstance(op, own_ops.LibraryConvolution):
            return view.is_dense(order)
        if isinstance(op, own_ops.Depthwise):
            return view.strides[1] == 1
        is_image = isinstance(op, own_ops.Pointwise) and position == 0
        with contextlib.suppress(Unsupported):
            return bool(leading_stride(matrices(view, node.inputs[1].shape[0] * is_image)))
        return False

    def output_order(self, node: Node) -> Order | None:
        op, rank = _core(node), node.outputs[0].ndim
        if isinstance(op, own_ops.Arrange):
            return op.order
        if isinstance(op, own_ops.ToTiles | own_ops.Products | ops.MatrixProduct):
            return plain_order(rank)
        if isinstance(op, own_ops.LibraryConvolution):
            return (
                None if isinstance(op.core, ops.ConvolutionWeightGradient) else channels_last(rank)
            )
        return channels_last(rank) if isinstance(op, own_ops.Unfold | own_ops.Pointwise) else None

    def writes_with_gaps(self, node: Node) -> bool:
        return not isinstance(node.op, own_ops.Arrange)

    def lower(self, step: Step) -> Work:
        launches = self._launches(step)
        scratch = [View(b, 0, (b.nbytes,), (1,), "uint8") for b in step.scratch]
        return Work(launches, (step.inputs, step.outputs, scratch), step.origins, _flops(step))

    def extend_lifetimes(self, steps: Sequence[Step]) -> None:
        delay_reuse(steps, min(self._runtime.total_bytes // _SPARE_SHARE, _MOST_SPARE_BYTES))

    def link(self, steps: Sequence[Step], lowered: Sequence[Work]) -> Executable:
        self._runtime.load(launch for work in lowered for launch in work.launches)
        return CudaExecutable(self._runtime, lowered)

    def _launches(self, step: Step) -> list[Launch]:
        target, (op, inputs, epilogue) = self.target, unfuse(step)
        match op:
            case own_ops.Arrange():
                return [map_launch(target, COPY, inputs, step.outputs)]
            case own_ops.Unfold():
                return [unfold_launch(target, op, inputs[0], epilogue)]
            case own_ops.Fold():
                return [fold_launch(target, op, inputs[0], epilogue)]
            case own_ops.ToTiles():
                return [to_tiles_launch(target, op, inputs[0], step.outputs[0])]
            case own_ops.FromTiles():
                return [from_tiles_launch(target, op, inputs[0], epilogue)]
            case own_ops.Depthwise():
                return [*depthwise.launches(target, step, op.core, inputs, epilogue)]
        return (
            self.libraries.lower(step) if isinstance(op, Heavy) else [*render.lower(step, target)]
        )


def _core(node: Node) -> ops.Op:
    return node.op.core if isinstance(node.op, ops.Fused) else node.op


def _flops(step: Step) -> int:
    """The arithmetic that is done, which for Winograd's method is less than the convolution's."""
    op, inputs, _ = unfuse(step)
    shapes, output = [view.shape for view in inputs], step.outputs[0].shape
    if isinstance(op, own_ops.Pointwise | own_ops.Products):
        return 2 * math.prod(output) * shapes[1][1]
    if isinstance(op, own_ops.Depthwise | own_ops.LibraryConvolution):
        op = op.core
    return flops(op, shapes, output)
