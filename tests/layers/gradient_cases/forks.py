"""The layers and fields of the SSD, R-CNN, segmentation and video forks."""

import numpy as np

from recaffe.formats.caffe.schema import pb
from tests.support.layers import Case, spread

CLIP = (1, 2, 3, 3, 3)
C3D = "convolution3d_param { num_output: 2 kernel_size: 2 kernel_depth: 2 temporal_pad: 1 }"
FUSED = "convolution_param {{ num_output: 3 kernel_size: 1 fuse_type: FUSED_CONV_{} }}"
REGIONS = [[0, 0, 0, 9, 7], [1, 3, 1, 20, 6], [0, 4, 4, 4, 4]]
CORNERS = [[0, 0, 0.5, 0.5], [0.4, 0, 1, 0.6], [0.1, 0.5, 0.6, 1], [0.6, 0.6, 1.1, 1]]
PRIORS = np.reshape([CORNERS, [[0.1, 0.1, 0.2, 0.2]] * 4], (1, 2, 16))
LABELS = [[[[0, 1, 0, 0.05, 0, 0.5, 0.6, 0], [1, 2, 0, 0.5, 0.6, 1, 1, 0]]]]


def multibox(settings, boxes=1):
    bottoms = [(2, 16 * boxes), (2, 12), PRIORS, LABELS]
    return Case("MultiBoxLoss", f"multibox_loss_param {{ num_classes: 3 {settings} }}", bottoms)


CASES = [
    Case("Axpy", "", [(2, 3, 1, 1), (2, 3, 2, 2), (2, 3, 2, 2)]),
    Case("BatchNorm", "batch_norm_param { scale_bias: true }", fixed_weights=(0, 1, 2)),
    Case("BN", "bn_param { bn_mode: LEARN }"),
    Case("BN", "bn_param { bn_mode: INFERENCE }"),
    Case("BN", "bn_param { momentum: 0.5 }", fixed_weights=(2, 3)),
    Case(
        "BN",
        "bn_param { eps: 2 }",
        phase=pb.TEST,
        fixed_weights=(2, 3),
    ),
    Case("Convolution", FUSED.format("ELTWISE"), [(1, 2, 2, 2), (1, 3, 2, 2)]),
    Case("Convolution", FUSED.format("PRELU"), [(1, 2, 2, 2)], step=1e-3),
    Case("Convolution3D", C3D, [CLIP]),
    Case("ConvolutionDepthwise", "convolution_param { kernel_size: 2 }"),
    Case("Deconvolution3D", C3D, [CLIP]),
    Case("DepthwiseConvolution", "convolution_param { num_output: 6 kernel_size: 2 group: 3 }"),
    Case("ELU", "elu_param { alpha: 1.67 lambda: 1.05 }"),
    Case("Interp", "interp_param { height: 5 width: 2 }"),
    Case("Interp", "interp_param { zoom_factor: 2 pad_beg: -1 }", [(1, 2, 3, 4)]),
    multibox("code_type: CENTER_SIZE neg_pos_ratio: 1 loc_weight: 2"),
    multibox("conf_loss_type: LOGISTIC loc_loss_type: L2 bp_inside: true"),
    multibox("mining_type: HARD_EXAMPLE sample_size: 3 encode_variance_in_target: true"),
    multibox("mining_type: NONE share_location: false", boxes=3),
    Case("Normalize"),
    Case("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    Case("Permute", "permute_param { order: [2, 0] }"),
    Case("Pooling", "pooling_param { pool: AVE kernel_size: 2 pad: 1 avg_include_pad: false }"),
    Case("Pooling3D", "pooling3d_param { kernel_size: 2 kernel_depth: 2 stride: 2 }", [CLIP]),
    Case(
        "PSROIPooling",
        "psroi_pooling_param { spatial_scale: 0.5 output_dim: 1 group_size: 2 }",
        [(2, 4, 3, 4), REGIONS],
    ),
    Case("ReLU6", "relu6_param { negative_slope: 0.1 }", [spread(3, 5) * 4]),
    Case(
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.5 }",
        [(2, 2, 4, 6), REGIONS],
    ),
    Case("ShuffleChannel", "shuffle_channel_param { group: 2 }", [(2, 6, 2)]),
    Case("SmoothL1Loss", "", [(2, 5), (2, 5)]),
    Case("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", [(2, 5)] * 4),
    Case(
        "SoftmaxWithLoss",
        "loss_param { weight_by_label_freqs: true class_weighting: [0.5, 2, 3] }",
        [(2, 3, 2), [[0, 1], [2, 1]]],
    ),
]
