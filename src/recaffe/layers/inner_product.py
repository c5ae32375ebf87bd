"""The fully connected layer."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph import functions as fn
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Tensor
from recaffe.layers.base import Call, Layer, Tops, Weight, canonical_axis, register
from recaffe.layers.fused import quantized
from recaffe.layers.neuron import leaky_relu


def unit_rows(call: Call, training: bool, eps: float) -> Tensor:
    """The first weight with rows of length 1, which in training replace it, as the face forks do.

    So the gradient is with respect to those rows.
    """
    stored = call.weights[0]
    rows = stored * ((stored * stored).sum([1]) + eps) ** -0.5
    if training:
        call.update_weight(0, rows)
    return fn.with_gradient(rows, [stored], lambda g: [g])


@register("InnerProduct")
class InnerProduct(Layer):
    """y = x W' + b, with the axes from `axis` on flattened to K and replaced by num_output.

    W is (num_output, K), or (K, num_output) with `transpose`. AM-Softmax's `normalize` keeps W's
    rows at length 1.
    """

    fork_fields = (
        "quantization_param",
        "inner_product_param.normalize",
        "inner_product_param.relu",
        "inner_product_param.negative_slope",
    )

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.inner_product_param
        if not settings.num_output:
            raise DefinitionError("num_output must be 1 or more")
        if settings.normalize and settings.transpose:
            raise DefinitionError("normalize needs a row of weights an output; remove transpose")
        self._inputs = math.prod(shapes[0][canonical_axis(settings.axis, shapes[0]) :])
        shape = (settings.num_output, self._inputs)
        weights = [Weight(shape[::-1] if settings.transpose else shape, settings.weight_filler)]
        if settings.bias_term:
            weights.append(Weight((settings.num_output,), settings.bias_filler))
        return weights

    def forward(self, call: Call) -> Tops:
        settings = self.definition.inner_product_param
        x = quantized(call.bottoms[0], self.definition, "layer_in")
        matrix = call.weights[0]
        if settings.normalize:
            matrix = unit_rows(call, self.context.training, 1e-6)
        matrix = quantized(matrix, self.definition, "params", int(settings.transpose))
        axis = canonical_axis(settings.axis, x.shape)
        batch, inputs = x.shape[:axis], math.prod(x.shape[axis:])
        if inputs != self._inputs:
            raise ShapeError(
                f"the bottom {x.shape} has {inputs} values a sample, but the weights are for "
                f"{self._inputs}; only the batch size can change before an InnerProduct"
            )
        rows = x.reshape((math.prod(batch), inputs))
        y = rows @ (matrix if settings.transpose else matrix.transpose())
        if settings.bias_term:
            y = y + call.weights[1]
        if settings.relu:
            y = leaky_relu(y, settings.negative_slope)
        return quantized(y, self.definition, "layer_out").reshape((*batch, settings.num_output))
