"""Each layer as `recaffe.dnn` computes it, beside OpenCV 4."""

import numpy as np
import pytest

from recaffe import dnn
from recaffe.errors import DefinitionError
from tests.dnn.side_by_side import as_buffer, assert_same, both, layer, random
from tests.support.numbers import assert_close

X, ONE = {"x": random(2, 4, 5, 6)}, {"x": random(1, 4, 5, 6)}
GATE = {"g": random(2, 4, 1, 1)}
IMAGE = {"x": random(1, 2, 2, 3), "image": random(1, 3, 20, 33)}
POOLED = layer("Pooling", "x", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }", "p mask")
UNPOOL = "pool_k_h: 2 pool_k_w: 2 pool_pad_h: 0 pool_pad_w: 0 pool_stride_h: 2 pool_stride_w: 2"


def one(kind, settings="", weights=(), inputs=X):
    return layer(kind, " ".join(inputs), settings), inputs, {"y_layer": weights}


def priors(settings):
    return one("PriorBox", f"prior_box_param {{ variance: 0.2 {settings} }}", inputs=IMAGE)


def resize(settings, **others):
    return one("Resize", f"resize_layer_param {{ {settings} }}", inputs=X | others)


# By default or by a setting, each of these is not what Caffe gives, or is not Caffe's at all.
OPENCVS_OWN = {
    "unknown blocks": one("ReLU", "left_param { a: 1 c: D }"),
    "Eltwise of a map and a gate": one(
        "Eltwise", "eltwise_param { operation: PROD }", (), X | GATE
    ),
    "Eltwise of a gate and a map": one("Eltwise", "eltwise_param { coeff: [2, 3] }", (), GATE | X),
    "Scale by a gate": one("Scale", "scale_param { axis: 0 }", (), X | GATE),
    "Scale by one image's gate": one("Scale", "", (), ONE | {"g": random(1, 4, 1, 1)}),
    "Resample by a factor": one("Resample", "resample_param { type: NEAREST factor: 2 }"),
    "Resample to a size": one("Resample", "resample_param { type: LINEAR width: 9 height: 7 }"),
    "Resample like a bottom": one(
        "Resample", "resample_param { type: NEAREST }", (), X | {"like": random(1, 1, 7, 13)}
    ),
    "Resize by corners": resize("interpolation: bilinear zoom_factor: 2 align_corners: 1"),
    "Resize by centres": resize("interpolation: opencv_linear width: 4 height: 8"),
    "Resize to the nearest": resize("interpolation: nearest width: 9 height: 4 align_corners: 1"),
    "NormalizeBBox": one("NormalizeBBox", "norm_param { across_spatial: false }", [(4,)]),
    "NormalizeBBox in its own block": one(
        "NormalizeBBox", "normalize_bbox_param { across_spatial: false p: 1 }", [(1,)]
    ),
    "Normalize without weights": one("Normalize"),
    "Normalize whose file says it is shared": one(
        "Normalize", "norm_param { across_spatial: false }", [(4,)]
    ),
    "MaxUnpool": (POOLED + layer("MaxUnpool", "p mask", f"unpool_param {{ {UNPOOL} }}"), ONE, {}),
    "MaxUnpool like a bottom": (
        POOLED + layer("MaxUnpool", "p mask x", f"unpool_param {{ {UNPOOL} }}"),
        ONE,
        {},
    ),
    "PriorBox clips": priors("min_size: [9.5, 30] max_size: [12.5, 40] aspect_ratio: [2, 0.5]"),
    "PriorBox by width and height": priors("width: [4, 9] height: [7, 3] step_h: 7 step_w: 9"),
    "PriorBox at several offsets": priors(
        "min_size: 5 offset_h: [0.25, 0.75] offset_w: [0.5, 0.1] clip: false"
    ),
    "PriorBox with img_size": priors("min_size: 5 img_size: 100 aspect_ratio: 3 flip: false"),
    "MVN": one("MVN", "mvn_param { eps: 0.5 }"),
    "MVN across channels": one(
        "MVN", "mvn_param { across_channels: true normalize_variance: false }"
    ),
    "BatchNorm by each image": one(
        "BatchNorm",
        "batch_norm_param { use_global_stats: false eps: 0.1 }",
        [(4,), (4,), (1,)],
        ONE,
    ),
    "BatchNorm with no factor": one("BatchNorm", "", [(4,), (4,)]),
    "LRN with k": one("LRN", "lrn_param { local_size: 3 alpha: 2 k: 3 }"),
    "LRN with no alpha": one("LRN", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 }"),
    "PReLU whose file has one slope": one("PReLU", "", [(1,)]),
    "Reorg with no stride": one("Reorg", "", (), {"x": random(1, 4, 4, 6)}),
    "Swish with beta": one("Swish", "swish_param { beta: 2 }"),
    "Log with a base": one("Log", "log_param { base: 2 }", (), {"x": random(2, 3, low=0.1)}),
    "Convolution whose file has no bias": one(
        "Convolution", "convolution_param { num_output: 2 kernel_size: 3 }", [(2, 4, 3, 3)]
    ),
    "Convolution whose file has a bias": one(
        "Convolution",
        "convolution_param { num_output: 2 kernel_size: 1 bias_term: false }",
        [(2, 4, 1, 1), (2,)],
    ),
    "Crop from the corner": one("Crop", "", (), X | {"like": random(2, 1, 2, 3)}),
    "wrong training settings": one("ReLU", "param { lr_mult: 1 } loss_weight: [1, 2]"),
    "Identity": one("Identity"),
    "SoftMax": one("SoftMax"),
    "ChannelsPReLU": one("ChannelsPReLU", "", [(4,)]),
}
AS_IN_CAFFE = {
    "AbsVal": one("AbsVal"),
    "BatchNorm": one("BatchNorm", "", [(4,), (4,), (1,)]),
    "BNLL": one("BNLL"),
    "Concat": one("Concat", "concat_param { axis: -2 }", (), X | {"z": random(2, 4, 1, 6)}),
    "Convolution": one(
        "Convolution",
        "convolution_param { num_output: 6 group: 2 kernel_h: 3 kernel_w: 2 pad: 2 dilation: 2 }",
        [(6, 2, 3, 2), (6,)],
    ),
    "ConvolutionDepthwise": one(
        "ConvolutionDepthwise",
        "convolution_param { num_output: 4 group: 4 kernel_size: 3 stride: 2 }",
        [(4, 1, 3, 3), (4,)],
    ),
    "Deconvolution": one(
        "Deconvolution",
        "convolution_param { num_output: 2 kernel_size: 4 stride: 2 pad: 1 }",
        [(4, 2, 4, 4), (2,)],
    ),
    "BatchNorm of NVCaffe": one(
        "BatchNorm", "batch_norm_param { scale_bias: true }", [(4,), (4,), (1,), (4,), (4,)]
    ),
    "Dropout": one("Dropout"),
    "ELU": one("ELU", "elu_param { alpha: 0.5 }"),
    "Exp": one("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    "Flatten": one("Flatten", "flatten_param { axis: 2 }"),
    "InnerProduct": one("InnerProduct", "inner_product_param { num_output: 3 }", [(3, 120), (3,)]),
    "InnerProduct on an axis": one(
        "InnerProduct", "inner_product_param { num_output: 3 axis: 3 }", [(3, 6), (3,)]
    ),
    "Interp": one("Interp", "interp_param { zoom_factor: 3 }"),
    "LRN": one("LRN", "lrn_param { alpha: 1 }"),
    "Mish": one("Mish"),
    "Permute": one("Permute", "permute_param { order: [0, 3, 1, 2] }"),
    "Pooling": one("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    "Pooling that rounds down": one(
        "Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 ceil_mode: false }"
    ),
    "Pooling of a whole map": one("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    "Power": one("Power", "power_param { power: 2 scale: 3 shift: 1 }"),
    "PReLU": one("PReLU", "prelu_param { channel_shared: true }", [(1,)]),
    "ReLU6": one("ReLU6", "", (), {"x": 5 * X["x"]}),
    "Reshape": one("Reshape", "reshape_param { shape { dim: [0, -1, 3] } }"),
    "Scale": one("Scale", "scale_param { bias_term: true }", [(4,), (4,)]),
    "ShuffleChannel": one("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    "Sigmoid": one("Sigmoid"),
    "Slice": (layer("Slice", "x", "slice_param { slice_point: 1 }", "y z"), X, {}),
    "Softmax": one("Softmax"),
    "TanH": one("TanH"),
}
CASES = OPENCVS_OWN | AS_IN_CAFFE


@pytest.fixture
def on_reference(monkeypatch):
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")


@pytest.mark.parametrize("name", CASES)
def test_a_layer_gives_opencvs_values_shapes_and_counts(on_reference, name):
    text, inputs, weights = CASES[name]
    ours, theirs = both(text, inputs, weights)
    shapes = [x.shape for x in inputs.values()]
    # Before a forward, after which OpenCV counts a global pooling's window.
    assert ours.getFLOPS(shapes) == theirs.getFLOPS(shapes)
    assert ours.getMemoryConsumption(1, shapes) == theirs.getMemoryConsumption(1, shapes)
    assert ours.getLayerTypes() == theirs.getLayerTypes()
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["Eltwise of a gate and a map", "NormalizeBBox", "MaxUnpool"])
def test_a_compiled_layer_gives_opencvs_values(monkeypatch, name):
    monkeypatch.setenv("RECAFFE_DEVICE", "cpu")
    assert_same(*both(*CASES[name]))


def detections(settings, images=2, rows=2, size=1.0, last=()):
    corners = random(30, 2, low=0, high=0.6)
    boxes = np.hstack([corners, corners + random(30, 2, seed=1, low=0.2, high=0.4)]) * size
    inputs = {
        "offsets": random(images, 30 * (12 if "share_location: false" in settings else 4)),
        "scores": random(images, 90, low=-0.3, high=1),
        "priors": np.stack([boxes.ravel(), np.full(120, 0.15, "f")])[None, :rows],
        **dict(last),
    }
    required = {"share_location": "true", "keep_top_k": 50, "code_type": "CENTER_SIZE"}
    settings += "".join(f" {k}: {v}" for k, v in required.items() if k not in settings)
    settings = f"""detection_output_param {{ num_classes: 3 background_label_id: 0 {settings}
        nms_param {{ nms_threshold: 0.55 top_k: 25 eta: 0.7 }} }}"""
    return one("DetectionOutput", settings, (), inputs)


@pytest.mark.parametrize(
    "case",
    [
        detections(""),
        detections('save_output_param { output_directory: "/" label_map_file: "absent" }'),
        detections("keep_top_k: 7 confidence_threshold: 0.3 clip: true"),
        detections("share_location: false code_type: CORNER"),
        detections("variance_encoded_in_target: true", rows=1),
        detections("group_by_classes: 1 loc_pred_transposed: 1"),
        detections("normalized_bbox: false code_type: CORNER", size=20),
        detections(
            "normalized_bbox: false clip: true share_location: false",
            size=20,
            last={"image": random(1, 3, 15, 18)},
        ),
    ],
)
def test_detections_are_opencvs_rows_in_opencvs_order(on_reference, case):
    assert_same(*both(*case))


@pytest.mark.parametrize("most", [5, 60])
def test_proposals_are_opencvs(on_reference, most):
    inputs = {
        "scores": random(1, 8, 3, 4, low=0, high=1),
        "offsets": random(1, 16, 3, 4, low=-0.5, high=0.5),
        "im_info": np.float32([[45, 60, 1.6]]),
    }
    settings = (
        f"proposal_param {{ ratio: [0.5, 2] scale: [1, 2] post_nms_topn: {most} pre_nms_topn: 40 }}"
    )
    assert_same(*both(layer("Proposal", " ".join(inputs), settings, "y scores2"), inputs))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_unknown_blocks_are_read_as_people_save_them(on_reference, encoding):
    text = """input: "图"  # 注释 { '

	layer <name: '放大' type: "Resample" bottom: "图" top: "y",
        resample_param: { type: "NEAR" "EST"; factor: 2 } >
"""
    net = dnn.readNetFromCaffe(text.encode(encoding))
    net.setInput(X["x"], "图")
    assert_close(net.forward("放大"), X["x"].repeat(2, 2).repeat(2, 3))


def test_axpy_is_senets_though_opencv_swaps_its_maps(on_reference):
    x, other = X["x"], random(2, 4, 5, 6, seed=1)
    ours, theirs = both(layer("Axpy", "g x z"), GATE | {"x": x, "z": other})
    assert ours.getLayerNames() == theirs.getLayerNames()
    assert_close(ours.forward(), GATE["g"] * x + other)


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("unknown blocks", "prototxt:2: left_param.c is unknown, and is ignored"),
        ("LRN with k", "OpenCV ignores lrn_param.k"),
        ("Crop from the corner", "it cuts from the corner"),
        ("Resample by a factor", None),
        ("PriorBox by width and height", None),
    ],
)
def test_what_is_ignored_is_said_once(on_reference, caplog, name, warning):
    net = both(*CASES[name])[0]
    net.forward()
    net.getFLOPS([x.shape for x in CASES[name][1].values()])
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert sum(warning in text for text in warnings) == 1 if warning else not warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Resample", "x", "resample_param { type: LINEAR factor: 2 }"), "no factor of 2"),
        (layer("Resample", "x", "resample_param { type: CUBIC width: 2 height: 2 }"), "'cubic'"),
        (layer("Resample", "x", "resample_param { type: NEAREST factor: big }"), "a number"),
        (layer("MaxUnpool", "x x"), "pool_k_h is missing"),
        (layer("PriorBox", "x x", "prior_box_param { width: 2 }"), "one height for each width"),
        (layer("Rleu"), "no layer type 'Rleu'"),
    ],
)
def test_mistakes_name_their_layer(on_reference, text, message):
    net = dnn.readNetFromCaffe(as_buffer('input: "x"' + text))
    net.setInput(X["x"])
    with pytest.raises(DefinitionError, match=f"'y_layer'.*{message}"):
        net.forward()
