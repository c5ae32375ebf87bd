"""Whose are the layers and fields that recaffe lacks, so that none is taken for a misspelling."""

_LAYERS = {
    "C3D": """BlackHole L2Normalize DownSampling EltwiseProduct VolumeData VideoSegmentationData
        VideoWithVoxelTruthData VoxelCustomLoss VoxelSoftmax VoxelSoftmaxLoss""",
    "caffe-windows": """Arccos BatchContrastiveLoss ChannelScale ConfidencePenaltyLoss
        CorrelationLoss Cosine FCNAccuracy FocalLoss GeneralContrastiveLoss GeneralTripletLoss
        GlobalLSEMargin Gram Hotspot InnerDistance Insanity LargeMarginInnerProduct Local
        MovingNormalize MultiLabelImageData NCALoss Pairwise PredictBox Resize Slope
        SoftContrastiveLoss SoftTruncation SubRegion Transformer TripletLoss Truncation""",
    "caffe-yolov2": "DetectionLoss",
    "DeepLab": """AdaptiveBiasChannel BiasChannel DenseCRF DomainTransform
        DomainTransformForwardOnly MatRead MatWrite SpatialProduct UniqueLabel""",
    "FlowNet": "Resample",
    "Intel Caffe": "MnActivation SpatialDropout",
    "MobileNet-YOLO": "AssistedExcitation GaussianYolov3 LaneData SegmentationEvaluate YoloSeg",
    "NVCaffe": "DetectNetTransformation L1Loss TRT",
    "OpenCL Caffe": "Affinity ConnectedComponent MalisLoss MergeCrop MOE Noise Quantizer",
    "py-RFCN-priv": "SeLu SeLuDropout",
    "TSN": "BatchReduction Gather Scatter SegData SyncBN",
    "video-caffe": "NdConvolution NdPooling",
}
# By fork, and then by message, less "Parameter".
_FIELDS = {
    "caffe-windows": {
        "Accuracy": "min_is_better",
        "BatchNorm": "disable_mean disable_variance",
        "CenterLoss": "distance_type",
        "Convolution": "shape_offset",
        "Dropout": "sqrt_scale",
        "Filler": "alpha",
        "ImageData": """face_transform max_shear_ratio max_aspect_ratio max_rotate_angle
            min_random_scale max_random_scale max_random_shift face_mirror face_point_num
            balance_class balance_by label_cut_start label_cut_end""",
        "MemoryData": "transpose",
        "Parameter": "blob_filler",
        "Scale": "min_value max_value",
        "Softmax": """hard_ratio class_weight hard_mining_label cutting_point normalize_type
            label_smooth_factor""",
        "Solver": "clamp_weights_lower clamp_weights_upper clip_weights",
        "Transformation": "center_crop erase_ratio scale_min scale_max aspect_min aspect_max",
    },
    "caffe-yolov2": {
        "DetectionOutput": "side num_box coords biases",
        "Quantization": "mant_bits exp_bits exp_min exp_max",
    },
    "py-RFCN-priv": {"Interp": "use_blob_size"},
    "TSN": {
        "Convolution": "dilation_h dilation_w",
        "Reduction": "k",
        "Solver": "group_id",
        "Transformation": "original_image stride upper_size upper_height upper_width",
        "VideoData": "encoded",
    },
    "video-caffe": {
        "Convolution": "kernel_shape stride_shape pad_shape",
        "MemoryData": "length",
        "Pooling": "kernel_shape stride_shape pad_shape",
    },
}


def fork_with_layer(type_name: str) -> str | None:
    return next((fork for fork, names in _LAYERS.items() if type_name in names.split()), None)


def fork_with_field(message: str, field: str) -> str | None:
    block = message.removesuffix("Parameter")
    owners = (fork for fork, blocks in _FIELDS.items() if field in blocks.get(block, "").split())
    return next(owners, None)
