"""The layers of BVLC Caffe."""

import numpy as np

from recaffe.formats.caffe.schema import pb
from tests.support.layers import Case, spread

POSITIVE = np.abs(spread(2, 2, 3, 3)) + 0.3
# A stream begins at its first step, so that no state is left from the last forward.
CONT = [[0, 0], [1, 1], [1, 0], [1, 1]]
RECURRENT = "recurrent_param { num_output: 3 }"
POOL = "pooling_param {{ pool: {} kernel_size: {} stride: 2 pad: {} }}"
WINDOW = "convolution_param { num_output: 4 group: 2 kernel_size: [2, 3] stride: [2, 1] pad: 1 %s }"

CASES = [
    Case("AbsVal"),
    Case("BatchNorm", fixed_weights=(0, 1, 2)),
    Case("BatchNorm", weights=[(3,), [1, 2, 3], [2]], phase=pb.TEST, fixed_weights=(0, 1, 2)),
    Case("BatchReindex", bottoms=[(3, 2, 2), [2, 0, 2, 2]]),
    Case("Bias", "bias_param { num_axes: 2 }"),
    Case("Bias", "bias_param { axis: 2 }", [(2, 3, 4), (4,)]),
    Case("BNLL"),
    Case("Clip", "clip_param { min: -1.05 max: 0.53 }"),
    Case("Concat", "", [(2, 1, 3), (2, 3, 3)]),
    Case("ContrastiveLoss", "contrastive_loss_param { margin: 4 }", [(4, 3), (4, 3), [0, 1, 0, 0]]),
    Case(
        "ContrastiveLoss",
        "contrastive_loss_param { margin: 9 legacy_version: true }",
        [(4, 3), (4, 3), [0, 1, 0, 0]],
    ),
    Case("Convolution", WINDOW % "dilation: [1, 2]", [(2, 2, 3, 4)]),
    Case("Convolution", "convolution_param { num_output: 2 kernel_size: 2 }", [(1, 2, 3, 2, 3)]),
    Case("Crop", "crop_param { offset: [1, 0] }", [(2, 2, 3, 3), (1, 1, 2, 2)]),
    Case("Deconvolution", WINDOW % "", [(2, 2, 3, 2)]),
    Case("Dropout", "dropout_param { dropout_ratio: 0.3 }"),
    Case("Eltwise", "eltwise_param { coeff: [2, -1] }", [(2, 3), (2, 3)]),
    Case("Eltwise", "eltwise_param { operation: PROD }", [(2, 3)] * 3),
    Case("Eltwise", "eltwise_param { operation: MAX }", [(3, 4), spread(3, 4, seed=5) + 0.1]),
    Case("ELU", "elu_param { alpha: 0.7 }"),
    Case("ELU", "elu_param { alpha: -0.7 }"),
    Case("Embed", "embed_param { input_dim: 4 num_output: 3 }", [[[3, 0], [3, 1]]]),
    Case("EuclideanLoss", "", [(2, 3, 2), (2, 6)]),
    Case("Exp", "exp_param { base: 2 scale: 0.7 shift: 1 }"),
    Case("Filter", "", [(4, 3), (4,), [1, 0, 2, 0]], tops=2, fixed_bottoms=[2]),
    Case("Flatten"),
    Case("HingeLoss", "", [(3, 4), [0, 3, 1]]),
    Case("HingeLoss", "hinge_loss_param { norm: L2 }", [(3, 4), [0, 3, 1]]),
    Case("Im2col", WINDOW % "", [(2, 2, 3, 4)]),
    Case("InfogainLoss", "", [(2, 3, 2), [[0, 2], [1, 2]], np.abs(spread(3, 3))]),
    Case("InnerProduct", "inner_product_param { num_output: 3 axis: 2 }"),
    Case("InnerProduct", "inner_product_param { num_output: 2 transpose: true }"),
    Case("Log", "log_param { base: 10 scale: 2 shift: 0.5 }", [POSITIVE]),
    Case("LRN", "lrn_param { local_size: 3 k: 2 }"),
    Case("LRN", "lrn_param { local_size: 3 beta: 0.6 norm_region: WITHIN_CHANNEL }"),
    Case("LSTM", RECURRENT, [(4, 2, 3), CONT, (2, 2)], fixed_bottoms=[1]),
    Case("LSTMUnit", "", [(1, 2, 3), (1, 2, 12), [[0, 1]]], tops=2),
    Case("MultinomialLogisticLoss", "", [np.abs(spread(3, 4)) + 0.3, [0, 3, 1]]),
    Case("MVN"),
    Case("MVN", "mvn_param { normalize_variance: false across_channels: true }"),
    Case("Parameter", "parameter_param { shape { dim: [2, 3] } }", []),
    Case("Pooling", POOL.format("MAX", 3, 1), [(2, 2, 4, 3)], tops=2, differentiable_tops=1),
    Case("Pooling", POOL.format("MAX", 2, 0), [(1, 2, 3, 4, 3)]),
    Case("Pooling", POOL.format("AVE", 3, 1), [(1, 2, 4, 3, 2)]),
    Case("Pooling", POOL.format("STOCHASTIC", 2, 0), [POSITIVE], step=1e-3),
    Case("Pooling", POOL.format("STOCHASTIC", 2, 0), [POSITIVE], phase=pb.TEST),
    Case("Power", "power_param { power: 1.7 scale: 0.5 shift: 0.2 }", [POSITIVE]),
    Case("Power", "power_param { power: 3 }"),
    Case("PReLU"),
    Case("PReLU", "prelu_param { channel_shared: true }"),
    *(
        Case("Reduction", f"reduction_param {{ operation: {operation} axis: 2 coeff: -2 }}")
        for operation in ("SUM", "ASUM", "SUMSQ", "MEAN")
    ),
    *(Case("ReLU", f"relu_param {{ negative_slope: {slope} }}") for slope in (0, 0.1, -0.5)),
    Case("Reshape", "reshape_param { shape { dim: [0, -1, 2] } }"),
    Case("RNN", RECURRENT, [(4, 2, 3), CONT, (2, 2)], fixed_bottoms=[1]),
    Case("Scale", "scale_param { bias_term: true }"),
    Case("Scale", "scale_param { axis: 0 }", [(2, 3, 4), (2, 3)]),
    Case("Sigmoid"),
    Case("SigmoidCrossEntropyLoss", "loss_param { ignore_label: 9 }", [(2, 2), [[0, 9], [0.3, 1]]]),
    Case("Slice", "slice_param { slice_point: 1 }", tops=2),
    Case("Softmax", "softmax_param { axis: 2 }"),
    Case("SoftmaxWithLoss", "loss_param { ignore_label: 9 }", [(2, 3, 2), [[0, 9], [2, 1]]]),
    Case("Split", tops=2),
    Case("SPP", "spp_param { pyramid_height: 2 }", [(2, 2, 3, 4)]),
    Case("Swish", "swish_param { beta: 1.5 }"),
    Case("TanH"),
    Case("Tile", "tile_param { tiles: 3 }"),
]
