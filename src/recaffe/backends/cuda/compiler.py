"""The CUDA back end's part in the pipeline."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from recaffe.backends.base import Options, Program
from recaffe.backends.convolution.ops import Arrange
from recaffe.backends.cuda import int8, own_ops
from recaffe.backends.cuda.calls import Heavy, Libraries, library_order, matrices
from recaffe.backends.cuda.cublas import leading_stride
from recaffe.backends.cuda.device import PRECISIONS, CudaDevice
from recaffe.backends.cuda.epilogues import as_library_epilogue
from recaffe.backends.cuda.executable import CudaExecutable, Work
from recaffe.backends.cuda.launch import Call, Launch, Unsupported
from recaffe.backends.cuda.methods import Engines
from recaffe.backends.cuda.order import LARGE_STEP_BYTES, delay_reuse
from recaffe.backends.cuda.overflow import Repeatable
from recaffe.backends.cuda.patches import fold_launch, unfold_launch
from recaffe.backends.cuda.selection import Selection
from recaffe.backends.cuda.tensor_cores import product, tiling
from recaffe.backends.cuda.tensor_cores.instructions import has_warpgroups
from recaffe.backends.cuda.tensor_cores.steps import as_product
from recaffe.backends.cuda.tiles import from_tiles_launch, to_tiles_launch
from recaffe.backends.cuda.trials import Way
from recaffe.backends.gpu import depthwise, render
from recaffe.backends.gpu.alignment import Realigned
from recaffe.backends.gpu.kernel import Target
from recaffe.backends.gpu.maps import map_launch
from recaffe.backends.gpu.overflow import Overflow
from recaffe.backends.gpu.reductions import total_launches
from recaffe.backends.gpu.walk import unfuse
from recaffe.backends.pipeline import Executable, PipelineCompiler
from recaffe.errors import DeviceError
from recaffe.graph import ops
from recaffe.graph.cost import flops
from recaffe.graph.passes.fold import merge_affine
from recaffe.graph.passes.layout import Step
from recaffe.graph.passes.precision import narrow
from recaffe.graph.passes.quantize import quantize
from recaffe.graph.scalar import COPY
from recaffe.graph.tensor import Function, Node
from recaffe.graph.views import Order, View, channels_last, dense_strides, plain_order

# The part of the device's memory that a net may spend on letting its steps overlap.
_SPARE_SHARE, _MOST_SPARE_BYTES = 32, 512 << 20
_MOST_TERMS_BESIDE_TF32 = 256
_WITH_EPILOGUE = own_ops.Implicit | own_ops.Fold | own_ops.FromTiles | own_ops.Depthwise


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
        self.engines = Engines(
            options.precision != "float32", has_warpgroups(self._runtime.capability)
        )
        self.target, self.trials = backend.target, backend.trials
        self.libraries = Libraries(
            self._runtime, self.target, self.engines.library_tensor_cores, self.tuner, self.trials
        )
        self._is_trial = False
        # Whether the last large step that was lowered runs from its end to its start.
        self._went_backwards = False
        # Set in a compiler whose programs check every FP16 value that they store.
        self._overflow: Overflow | None = None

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
            program = Realigned(self.backend, super().compile, function, inputs)
        if self.dtype != "float16" or self._is_trial or self._overflow:
            return program
        checked = functools.partial(self._checked, function)
        return Repeatable(program, checked, self._cuda.recent_runs)

    def _checked(self, function: Function, inputs: Sequence[View]) -> tuple[Program, Overflow]:
        other = CudaCompiler(self._cuda, replace(self.options, tune=False))
        other._overflow = overflow = Overflow(self._cuda)
        function = replace(function, outputs=function.results, updates=[])
        return other.compile(function, inputs), overflow

    def select(self, function: Function) -> Function:
        if self._is_trial:
            return function
        if self.options.precision == "int8":
            function = merge_affine(quantize(function, self.options.ranges(function), int8.suits))
        narrowed = function if self.dtype == "float32" else narrow(function, self.dtype)
        return Selection(self, narrowed).run()

    def takes_epilogue(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, own_ops.Products):
            return False
        is_ours = isinstance(op, Heavy | _WITH_EPILOGUE)
        return is_ours or render.takes_epilogue(node)

    def takes_sums(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, own_ops.Depthwise):
            return not isinstance(op.core, ops.ConvolutionWeightGradient)
        if not isinstance(op, own_ops.Implicit | own_ops.Pointwise) or node.inputs[1].shape[0] > 1:
            return False
        _, terms, columns = node.inputs[1].shape
        sizes = tiling.Sizes(1, node.outputs[0].size // columns, columns, terms, 4)
        return isinstance(op, own_ops.Implicit) or self._prefers_splitting(sizes, False)

    def input_order(self, node: Node, position: int) -> Order | None:
        op, rank = _core(node), node.inputs[position].ndim
        if isinstance(op, Heavy) and position < 2:
            is_matrix = isinstance(op, own_ops.Pointwise) and position == 1
            return plain_order(rank) if is_matrix else library_order(op, rank)
        if isinstance(op, own_ops.Implicit) and position == 0:
            return channels_last(rank)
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
        if isinstance(op, own_ops.Implicit):
            return product.lies_in_chunks(view, 1)
        is_image = isinstance(op, own_ops.Pointwise) and position == 0
        with contextlib.suppress(Unsupported):
            return bool(leading_stride(matrices(view, node.inputs[1].shape[0] * is_image)))
        return False

    def output_order(self, node: Node) -> Order | None:
        op, rank = _core(node), node.outputs[0].ndim
        if isinstance(op, Arrange):
            return op.order
        if isinstance(op, own_ops.ToTiles | own_ops.Products | ops.MatrixProduct):
            return plain_order(rank)
        if isinstance(op, own_ops.LibraryConvolution):
            return (
                None if isinstance(op.core, ops.ConvolutionWeightGradient) else channels_last(rank)
            )
        is_image = isinstance(op, own_ops.Unfold | own_ops.Pointwise | own_ops.Implicit)
        return channels_last(rank) if is_image else None

    def writes_with_gaps(self, node: Node) -> bool:
        return not isinstance(node.op, Arrange)

    def lower(self, step: Step) -> Work:
        is_large = sum(v.size * v.item_size for v in step.inputs + step.outputs) > LARGE_STEP_BYTES
        target = self.target._replace(backwards=is_large and not self._went_backwards)
        launches = self._launches(step, target)
        if is_large:
            self._went_backwards = target.backwards and not isinstance(launches[-1], Call)
        if self._overflow and (alarm := self._overflow.alarm(step.origins)):
            watching = self.target._replace(alarm=alarm)
            halves = [view for view in step.outputs if view.dtype == "float16"]
            launches += [map_launch(watching, COPY, [view], [view]) for view in halves]
        scratch = [View(b, 0, (b.nbytes,), (1,), "uint8") for b in step.scratch]
        return Work(launches, (step.inputs, step.outputs, scratch), step.origins, _flops(step))

    def extend_lifetimes(self, steps: Sequence[Step]) -> None:
        delay_reuse(steps, min(self._runtime.total_bytes // _SPARE_SHARE, _MOST_SPARE_BYTES))

    def link(self, steps: Sequence[Step], lowered: Sequence[Work]) -> Executable:
        self._went_backwards = False
        self._runtime.load(launch for work in lowered for launch in work.launches)
        return CudaExecutable(self._runtime, lowered)

    def _launches(self, step: Step, target: Target) -> list[Launch]:
        op, inputs, epilogue = unfuse(step)
        match op:
            case Arrange():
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
        if epilogue.sums and not (isinstance(op, own_ops.Implicit) or self._splits(step)):
            return self._with_sums_apart(step, target)
        if isinstance(op, Heavy | own_ops.Implicit):
            return self.trials.fastest(self.tuner, step, self._ways(step, target))
        return [*render.lower(step, target)]

    def _with_sums_apart(self, step: Step, target: Target) -> list[Launch]:
        """For a library's kernel, which cannot take sums: store their terms, and then add those."""
        assert isinstance(step.op, ops.Fused)
        stored, sums = step.outputs[: -step.op.sums], step.outputs[-step.op.sums :]
        shape, order = stored[0].shape, stored[0].order
        terms = [
            step.new_scratch(shape)._replace(strides=dense_strides(shape, order)) for _ in sums
        ]
        storing = replace(step, op=replace(step.op, sums=0), outputs=stored + terms)
        return [*self._launches(storing, target), *total_launches(target, step, terms, sums)]

    def _ways(self, step: Step, target: Target) -> list[Way]:
        """The ways to compute a product or convolution, the likeliest to be fastest first."""

        def way(chosen: tiling.Tiling, step: Step) -> Sequence[Launch]:
            capability = self._runtime.capability
            return product.launches(target, capability, as_product(step), chosen, step)

        is_implicit = isinstance(unfuse(step)[0], own_ops.Implicit)
        if not (is_implicit or self._splits(step)):
            return self.libraries.ways(step)
        problem = as_product(step)
        ranked = tiling.tilings(problem.sizes, target.units, self.engines.own_tensor_cores)
        own: list[Way] = [functools.partial(way, chosen) for chosen in ranked]
        return own if is_implicit or problem.epilogue.sums else [*own, self.libraries.first_way]

    def _splits(self, step: Step) -> bool:
        """Whether a product of float32 matrices is ours rather than cuBLAS's."""
        op, _, epilogue = unfuse(step)
        if isinstance(op, own_ops.LibraryConvolution) or self.dtype != "float32":
            return False
        problem, is_exact = as_product(step), op == own_ops.Products(is_exact=True)
        is_one_call = not epilogue.sums and as_library_epilogue(epilogue) is not None
        return problem.is_supported and self._prefers_splitting(
            problem.sizes, is_one_call, is_exact
        )

    def _prefers_splitting(
        self, sizes: tiling.Sizes, is_one_call: bool, is_exact: bool = False
    ) -> bool:
        # TF32 is faster, unless the sums are short and their epilogue would be a second pass.
        may_round = self.engines.library_tensor_cores and not is_exact
        if may_round and (is_one_call or sizes.terms > _MOST_TERMS_BESIDE_TF32):
            return False
        is_possible = self.engines.own_tensor_cores and self.dtype == "float32"
        return is_possible and tiling.is_worth_splitting(sizes)


def _core(node: Node) -> ops.Op:
    return node.op.core if isinstance(node.op, ops.Fused) else node.op


def _flops(step: Step) -> int:
    """The arithmetic that is done, which for Winograd's method is less than the convolution's."""
    op, inputs, _ = unfuse(step)
    shapes, output = [view.shape for view in inputs], step.outputs[0].shape
    if isinstance(op, own_ops.Pointwise | own_ops.Implicit | own_ops.Products):
        return 2 * math.prod(output) * shapes[1][1]
    if isinstance(op, own_ops.Depthwise | own_ops.LibraryConvolution):
        op = op.core
    return flops(op, shapes, output)
