"""What becomes of each field that additions.proto adds to one of BVLC's messages.

Every such field is in exactly one of three tables. To support one, implement it and move its name
from UNSUPPORTED to IMPLEMENTED; or, for some types of layer only, list it in their `fork_fields`.
A fork layer's own `x_param` needs no entry, since it stands or falls with the layer's type;
UNSUPPORTED may still name fields inside it. An entry follows from what the fork's source does with
the field, not from its name.
"""

from collections.abc import Iterator

from google.protobuf.message import Message as AnyMessage

from recaffe.formats.caffe.schema import Message

# Accepted and ignored: these choose an engine, a precision, a thread count or what is displayed.
HINTS = {
    "BatchNormParameter": "engine",
    "ConcatParameter": "engine",
    "ConvolutionParameter": "conv_algorithm cudnn_convolution_algo_seeker conv_algos_override",
    "DataParameter": "threads parser_threads cache precache show_data",
    "DropoutParameter": "engine",
    "EltwiseParameter": "engine",
    "ImageDataParameter": "threads cache precache show_data",
    "InnerProductParameter": "engine",
    "LayerParameter": """device buffer autotune engine multinode debug cudnn_math_override
        forward_type backward_type forward_math backward_math
        bottom_shared_index top_shared_index""",
    "LRNParameter": "unit_test_mode unit_test_fuse_kernel",
    "NetParameter": """reduced_memory_inference autotune engine multinode time_info
        default_forward_type default_backward_type default_forward_math default_backward_math
        global_grad_scale global_grad_scale_adaptive default_conv_algos_override reduce_buckets
        default_cudnn_math_override eltwise_mem_sharing mem_param""",
    "RecurrentParameter": "time_info",
    "SolverParameter": """device engine time_info solver_data_type store_blobs_in_old_format
        richness""",
    "TransformationParameter": "debug_params use_gpu_transform display num_labels",
}

IMPLEMENTED = {
    "BlobProto": "raw_data_type raw_data raw_diff_type raw_diff",
    "DataParameter": "shuffle",
    "NetParameter": "bn_stats_batch_size",
    "PoolingParameter": "ceil_mode",
    "SolverParameter": """eval_type ap_version show_per_class_result rampup_interval rampup_lr
        device_ids warmup_iter warmup_start_lr min_lr plateau_winsize stagelr stageiter larc
        larc_policy larc_eta local_lr_auto local_gw_ratio momentum_policy max_momentum
        momentum_power weight_decay_policy weight_decay_power max_weight_decay""",
    "SolverState": "extra",
    "TransformationParameter": "resize_height resize_width",
}

# Refused, unless left at their defaults: ignoring one would change the numbers.
# "field=VALUE" refuses one value of an enum.
UNSUPPORTED = {
    "AnnotatedDataParameter": "difficult_label_warmup",
    "BatchNormParameter": """update_global_stats fused_relu use_weight_bias bias_term filler
        bias_filler stats_batch_size relu scale_filler scale_bias""",
    "BlobProto": "data_type shape_stride packed_data packed_diff length",
    "ConcatParameter": "per_fla_fuse",
    "ConvolutionParameter": """fuse_type eltwise_param relu_param prelu_param relu negative_slope
        coeff fusion_type kernel_depth temporal_stride filter_group temporal_pad""",
    "DataParameter": "side",
    "DropoutParameter": "scale_train sample_weights_test random_seed",
    "ELUParameter": "lambda",
    "FaceNormalizeParameter": "fix_gradient",
    "FillerParameter": "scale",
    "ImageDataParameter": """label_divide_factor ignore_label label_type min_height min_width
        short_side dataset_share_per_node new_length use_image sampling_rate use_label
        use_temporal_jitter mean_value num_truth_channels use_byte_input is_flow truth_scale
        clip_min clip_max""",
    "InnerProductParameter": "relu negative_slope normalize",
    "LayerParameter": """bottom_data_type compute_data_type top_data_type bottom_quantizer
        top_quantizer net_quantizer blobs_quantizer quantization_param mn_grad_compress_param
        dialect=FACEBOXES dialect=TEXTBOXES dialect=HED dialect=RCF dialect=AM_SOFTMAX""",
    "LossParameter": """normalization=PRE_FIXED pre_fixed_normalizer weight_by_label_freqs
        class_weighting label_smoothing""",
    "LRNParameter": "fuse_type pooling_param",
    "MemoryDataParameter": "dim",
    "NetParameter": "data_type quantizer compile_net_state",
    "NetState": "quantizer_mode",
    "PoolingParameter": """dilation axis pad_3d kernel_size_3d stride_3d avg_include_pad
        torch_pooling kernel_depth temporal_stride""",
    "PriorBoxParameter": "fixed_size fixed_ratio density",
    "RegionLossParameter": "softmax_tree class_map",
    "ReLUParameter": "fuse",
    "ReshapeParameter": "pixelshuffler",
    "SolverParameter": """data_type disabled_update test_offset larc_turbo
        test_and_snapshot_last_epochs""",
    "TransformationParameter": """crop_h crop_w resize_param noise_param distort_param expand_param
        emit_constraint scale_factors crop_width crop_height enable_classf_aug min_scaling_factor
        max_scaling_factor max_rotation_angle contrast_brightness_adjustment smooth_filtering
        min_contrast max_contrast max_brightness_shift max_smooth max_color_shift min_side_min
        min_side_max min_side apply_probability cvt_bgr2rgb random_resize_param
        random_aspect_ratio_param flow bgr2rgb pad img_rand_resize_lower img_rand_resize_upper
        rand_resize_ratio_lower rand_resize_ratio_upper vertical_stretch_lower
        vertical_stretch_upper horizontal_stretch_lower horizontal_stretch_upper
        interpolation_algo_down interpolation_algo_up allow_upscale random_seed forward_packing
        fix_crop more_fix_crop multi_scale scale_ratios max_distort is_flow""",
    "Yolov3Parameter": "use_focal_loss iou_loss",
}

_REFUSED = {message: frozenset(names.split()) for message, names in UNSUPPORTED.items()}


def unsupported_fields(message: Message) -> list[str]:
    """The refused fields that a layer, net or solver sets, as in "convolution_param.fuse_type".

    A net's layers are left out: ask about each that takes part in the phase being built.
    """
    return list(dict.fromkeys(_refused(message, "")))


def _refused(message: Message, prefix: str) -> Iterator[str]:
    refused = _REFUSED.get(message.DESCRIPTOR.name, frozenset())
    for field, value in message.ListFields():
        name = prefix + field.name
        if field.name in refused:
            # A scalar's default is what the fork does when it behaves like BVLC Caffe.
            if not isinstance(value, int | float | str) or value != field.default_value:
                yield name
        elif field.enum_type and isinstance(value, int):
            label = field.enum_type.values_by_number[value].name
            if f"{field.name}={label}" in refused:
                yield f"{name}: {label}"
        elif field.message_type and field.message_type.name != "LayerParameter":
            for part in [value] if isinstance(value, AnyMessage) else value:
                yield from _refused(part, name + ".")
