"""The fully connected layer."""

from __future__ import annotations

import math
from collections.abc import Sequence

from recaffe.errors import DefinitionError, ShapeError
from recaffe.graph.ops import Shape
from recaffe.layers.base import Call, Layer, Tops, Weight, canonical_axis, register
from recaffe.layers.fused import quantized
from recaffe.layers.neuron import leaky_relu


@register("InnerProduct")
class InnerProduct(Layer):
    """y = x W' + b, with the axes from `axis` on flattened to K and replaced by num_output.

    W is (num_output, K), or (K, num_output) with `transpose`.
    """

    fork_fields = (
        "quantization_param",
        "inner_product_param.relu",
        "inner_product_param.negative_slope",
    )

    def setup(self, shapes: Sequence[Shape]) -> Sequence[Weight]:
        settings = self.definition.inner_product_param
        if not settings.num_output:
            raise DefinitionError("num_output must be 1 or more")
        self._inputs = math.prod(shapes[0][canonical_axis(settings.axis, shapes[0]) :])
        shape = (settings.num_output, self._inputs)
        weights = [Weight(shape[::-1] if settings.transpose else shape, settings.weight_filler)]
        if settings.bias_term:
            weights.append(Weight((settings.num_output,), settings.bias_filler))
        return weights

    def forward(self, call: Call) -> Tops:
        settings = self.definition.inner_product_param
        x = quantized(call.bottoms[0], self.definition, "layer_in")
        matrix = quantized(call.weights[0], self.definition, "params", int(settings.transpose))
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
