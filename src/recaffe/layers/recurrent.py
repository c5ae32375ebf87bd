"""Recurrent layers, unrolled over time while they are traced."""

from __future__ import annotations

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.autodiff import gradients
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, register

log = logging.getLogger(__name__)

# Planning takes several milliseconds a step.
MOST_STEPS, _MANY_STEPS = 10_000, 2_000


def _lstm_unit(cell: Tensor, gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell."""
    size = cell.shape[-1]
    i, f, o, g = (gates.slice(-1, gate * size, (gate + 1) * size) for gate in range(4))
    cell = cont * fn.sigmoid(f) * cell + fn.sigmoid(i) * fn.tanh(g)
    return fn.sigmoid(o) * fn.tanh(cell), cell


@register("LSTMUnit")
class LSTMUnit(Layer):
    """c = cont * sigmoid(f) * c_prev + sigmoid(i) * tanh(g), and h = sigmoid(o) * tanh(c).

    The bottoms are c_prev (1, N, H), the gates i, f, o, g (1, N, 4H) and cont (1, N).
    """

    bottom_count = (3, 3)
    top_count = (2, 2)
    differentiable_bottoms = 2

    def forward(self, call: Call) -> Tops:
        cell, gates, cont = call.bottoms
        rows, size = (*cell.shape, 0, 0, 0)[1:3]
        shapes = [x.shape for x in call.bottoms]
        if shapes != [(1, rows, size), (1, rows, 4 * size), (1, rows)]:
            raise ShapeError(f"the bottoms must be (1, N, H), (1, N, 4H) and (1, N), not {shapes}")
        return _lstm_unit(cell, gates, cont.reshape((1, rows, 1)))[::-1]


class Recurrent(Layer):
    """A layer that repeats `step` over time.

    Bottoms: x (T, N, ...), cont (T, N), perhaps a static input (N, ...), then exposed states.
    """

    # The hidden state comes first.
    states: ClassVar[tuple[str, ...]]
    gate_count: ClassVar[int]

    @abstractmethod
    def step(self, gates: Tensor, others: Sequence[Tensor], cont: Tensor) -> Sequence[Tensor]:
        """The next states, from the sum of all products and the states after the hidden one."""

    def output(self, hidden: Tensor, weights: Sequence[Tensor]) -> Tensor:
        return hidden

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.recurrent_param
        if not settings.num_output:
            raise DefinitionError("num_output must be 1 or more")
        self._exposed = exposed = len(self.states) if settings.expose_hidden else 0
        if len(shapes) - exposed not in (2, 3) or len(self.definition.top) != 1 + exposed:
            raise DefinitionError(
                f"{'with' if exposed else 'without'} expose_hidden it takes {2 + exposed} "
                f"bottoms, or {3 + exposed} with a static input, and {1 + exposed} top(s)"
            )
        if _MANY_STEPS < (steps := math.prod(shapes[0][:1])) <= MOST_STEPS:
            log.warning("Planning the %d steps of %r will take a while, once.", steps, self.name)
        width = self.gate_count * settings.num_output
        static = [math.prod(shape[1:]) for shape in shapes[2 : len(shapes) - exposed]]
        return [
            Weight((width, math.prod(shapes[0][2:])), settings.weight_filler),
            Weight((width,), settings.bias_filler),
            *(Weight((width, n), settings.weight_filler) for n in [*static, settings.num_output]),
        ]

    def forward(self, call: Call) -> Tops:
        x, cont, *static = call.bottoms[: len(call.bottoms) - self._exposed]
        if x.ndim < 2 or cont.shape != x.shape[:2] or not x.shape[0]:
            raise ShapeError(
                f"the bottoms must be (T, N, ...) and (T, N), with T of 1 or more, not {x.shape} "
                f"and {cont.shape}"
            )
        steps, streams = cont.shape
        if steps > MOST_STEPS:
            raise ShapeError(
                f"the bottom {x.shape} has {steps:,} time steps, and the limit is {MOST_STEPS:,}; "
                "feed the sequence in parts, with cont at 1 to carry the state between them"
            )
        matrix, bias, *weights = call.weights
        drive = _product(x, (steps, streams), matrix) + bias
        if static:
            drive = drive + _product(static[0], (streams,), weights.pop(0))
        feedback, *weights = weights

        shape = (streams, feedback.shape[1])
        states = self._first_states(call, shape)
        hidden, states = self._unroll(drive, cont.reshape((steps, streams, 1)), feedback, states)
        y = self.output(hidden, weights).reshape((steps, *shape))
        if self._exposed:
            return [y, *(fn.stop_gradient(state).reshape((1, *shape)) for state in states)]
        for name, state in zip(self.states, states, strict=True):
            call.carry(name, state)
        return y

    def _first_states(self, call: Call, shape: Shape) -> Sequence[Tensor]:
        if not self._exposed:
            return [call.state(name, shape) for name in self.states]
        given = call.bottoms[-self._exposed :]
        for state in given:
            if state.shape != (1, *shape):
                raise ShapeError(f"an exposed state must be {(1, *shape)}, not {state.shape}")
        return [state.reshape(shape) for state in given]

    def _unroll(
        self, drive: Tensor, cont: Tensor, feedback: Tensor, states: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """All hidden states as (T * N, H), and the last states."""
        graph, streams = drive.graph, drive.shape[1]
        drives, conts = _by_step(drive), _by_step(cont)
        first_node, transposed = len(graph.nodes), feedback.transpose()
        remembered, hidden = [], []
        for pushed, kept in zip(drives, conts, strict=True):
            remembered.append(states[0] * kept)
            states = self.step(remembered[-1] @ transposed + pushed, states[1:], kept)
            hidden.append(states[0])
        loop = graph.nodes[first_node:]

        # Only the loop is differentiated step by step. Joining its results first makes the
        # feedback's gradient one large product, and the work linear in T.
        def rule(g: Tensor) -> list[Tensor]:
            seeds = [(h, g.slice(0, t * streams, (t + 1) * streams)) for t, h in enumerate(hidden)]
            shares = [share for share in gradients(loop, seeds, drives) if share is not None]
            joined = fn.concatenate(shares, 0)
            return [joined.reshape(drive.shape), joined.transpose() @ fn.concatenate(remembered, 0)]

        return fn.with_gradient(fn.concatenate(hidden, 0), [drive, feedback], rule), states


def _by_step(x: Tensor) -> list[Tensor]:
    return [x.slice(0, t, t + 1).reshape(x.shape[1:]) for t in range(x.shape[0])]


def _product(x: Tensor, batch: Shape, matrix: Tensor) -> Tensor:
    outputs, inputs = matrix.shape
    if x.shape[: len(batch)] != batch or math.prod(x.shape[len(batch) :]) != inputs:
        raise ShapeError(
            f"the bottom {x.shape} must begin with {batch}, and have {inputs} values after that"
        )
    return (x.reshape((math.prod(batch), inputs)) @ matrix.transpose()).reshape((*batch, outputs))


@register("LSTM")
class LSTM(Recurrent):
    """LSTMUnit at each step, on the gates W x + b + S static + U (cont * h): (T, N, num_output).

    The weights are W, b, S if there is a static bottom, and U. The states h and c carry over to
    the next forward, or with `expose_hidden` are bottoms and tops that pass no gradient.
    """

    bottom_count = (2, 5)
    top_count = (1, 3)
    states = ("hidden", "cell")
    gate_count = 4

    def step(self, gates: Tensor, others: Sequence[Tensor], cont: Tensor) -> Sequence[Tensor]:
        return _lstm_unit(others[0], gates, cont)


@register("RNN")
class RNN(Recurrent):
    """h = tanh(W x + b + S static + U (cont * h)) and y = tanh(V h + c): (T, N, num_output).

    The weights are W, b, S if there is a static bottom, U, V and c. h is kept as LSTM's states are.
    """

    bottom_count = (2, 4)
    top_count = (1, 2)
    states = ("hidden",)
    gate_count = 1

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.recurrent_param
        return [
            *super().setup(shapes),
            Weight((settings.num_output,) * 2, settings.weight_filler),
            Weight((settings.num_output,), settings.bias_filler),
        ]

    def step(self, gates: Tensor, others: Sequence[Tensor], cont: Tensor) -> Sequence[Tensor]:
        return [fn.tanh(gates)]

    def output(self, hidden: Tensor, weights: Sequence[Tensor]) -> Tensor:
        return fn.tanh(hidden @ weights[0].transpose() + weights[1])
