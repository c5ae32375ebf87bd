"""Layers to which forks give different meanings, and how a net shows which is meant."""

import logging

import numpy as np
import pytest

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from recaffe.net.wiring.dialects import mark_dialects
from tests.support.layers import Case, input_text, layer_text, run_layer, spread
from tests.support.numbers import assert_close


def convolution(bottom, top, settings, kind="Convolution"):
    block = f"convolution_param {{ {settings} weight_filler {{ value: 1 }} }}"
    return layer_text(kind, [bottom], [top], block, top)


def build(*parts):
    return Net(parse_net("".join(parts)), pb.TEST)


def priors_of_a_detector(count, settings):
    """In pixels, for one cell of a 64x64 image, whose head predicts `count` boxes."""
    parts = [input_text({"image": (1, 1, 64, 64), "map": (1, 1, 1, 1)})]
    for name, each in (("loc", 4), ("conf", 2)):
        parts.append(convolution("map", name, f"num_output: {count * each} kernel_size: 1"))
        parts.append(layer_text("Flatten", [name], [f"{name}s"], name=f"{name}s"))
    parts.append(layer_text("PriorBox", ["map", "image"], ["priors"], settings, "priors"))
    output = "detection_output_param { num_classes: 2 }"
    net = build(*parts, layer_text("DetectionOutput", ["locs", "confs", "priors"], ["y"], output))
    net.forward()
    return net.blobs["priors"].data[0, 0].reshape(-1, 4) * 64


def test_the_head_shows_that_priors_are_faceboxes():
    settings = "prior_box_param { min_size: [32, 64, 128] step: 32 }"
    assert priors_of_a_detector(3, settings)[0].tolist() == [0, 0, 32, 32]
    boxes = priors_of_a_detector(21, settings)
    assert (boxes[:, 2] - boxes[:, 0]).tolist() == [31] * 16 + [63] * 4 + [127]
    centres = [(x, y) for steps in ((0, 8, 16, 24), (0, 16), (16,)) for y in steps for x in steps]
    assert_close((boxes[:, :2] + boxes[:, 2:]) / 2, centres, 1e-6)


def test_the_head_shows_that_priors_are_textboxes():
    boxes = priors_of_a_detector(4, "prior_box_param { min_size: 9 aspect_ratio: 9 flip: false }")
    expected = [[27.5, 27.5, 36.5, 36.5], [27.5, 59.5, 36.5, 64]]
    expected += [[18.5, 30.5, 45.5, 33.5], [18.5, 62.5, 45.5, 64]]
    assert_close(boxes, expected, 1e-6)


@pytest.mark.parametrize("ratios", [[], [0.5]])
def test_fixed_sizes_and_densities_are_openvinos(ratios):
    openvino = pytest.importorskip("openvino")
    settings = {"fixed_size": [32.0, 21.0, 40.0], "density": [4, 2, 1], "fixed_ratio": ratios}
    settings |= {"step": 16.0, "offset": 0.5, "variance": [0.1]}
    sizes = (openvino.opset1.constant(np.int64(size)) for size in ([3, 4], [48, 64]))
    model = openvino.Model(
        [openvino.opset1.prior_box(*sizes, settings | {"density": [4.0, 2.0, 1.0]})], []
    )
    expected = openvino.compile_model(model, "CPU")([])[0]
    text = " ".join(f"{name}: {value}" for name, value in settings.items())
    found = run_layer("PriorBox", f"prior_box_param {{ {text} }}", [(1, 1, 3, 4), (1, 1, 48, 64)])
    assert_close(found[0], expected, 1e-6)


def edge_net(crop, pad=5, kind="Crop"):
    """A dot goes through a padded convolution, a pooling and a deconvolution, as in HED."""
    pooling = "pooling_param { kernel_size: 2 stride: 2 }"
    net = build(
        input_text({"x": (1, 1, 10, 10)}),
        convolution("x", "wide", f"num_output: 1 kernel_size: 1 pad: {pad}"),
        layer_text("ReLU", ["wide"], ["wide"], name="relu"),
        layer_text("Pooling", ["wide"], ["small"], pooling, "small"),
        convolution("small", "large", "num_output: 1 kernel_size: 4 stride: 2", "Deconvolution"),
        layer_text(kind, ["large", "x"], ["y"], crop, "cut"),
    )
    net.blobs["x"].data[0, 0, 2 + pad % 2, 2 + pad % 2] = 1
    net.forward()
    return np.argwhere(net.blobs["y"].data[0, 0]).min(0, initial=99).tolist()


def test_a_crop_without_offsets_is_aligned_in_a_net_that_is_padded_for_it(caplog):
    with caplog.at_level(logging.WARNING):
        assert edge_net("") == [2, 2]
    assert "cut by 6" in caplog.text
    assert edge_net("crop_param { offset: 0 }") == edge_net("dialect: USUAL") == [8, 8]


def test_another_net_is_cut_from_the_corner_unless_it_asks():
    assert edge_net("", pad=0) == [2, 2]
    assert edge_net("dialect: HED", pad=0) == edge_net("", pad=0, kind="AutoCrop") == [1, 1]


def test_an_auto_crop_of_strangers_is_refused():
    with pytest.raises(DefinitionError, match="do not line up"):
        Case("AutoCrop", "", [(1, 1, 4, 4), (1, 1, 2, 2)]).build()


@pytest.mark.parametrize(
    ("others", "kind", "dialect"),
    [
        (["ImageLabelmapData", "Crop"], "SigmoidCrossEntropyLoss", "HED"),
        (["ImageLabelmapData", "AutoCrop"], "SigmoidCrossEntropyLoss", "RCF"),
        (["ImageData", "Crop"], "SigmoidCrossEntropyLoss", "USUAL"),
        (["LabelSpecificAdd"], "Normalize", "AM_SOFTMAX"),
        (["InnerProduct"], "Normalize", "USUAL"),
    ],
)
def test_the_other_layers_show_whose_a_layer_is(others, kind, dialect):
    layers = [pb.LayerParameter(type=each) for each in (*others, kind)]
    mark_dialects(layers, "net")
    assert layers[-1].dialect == pb.LayerParameter.Dialect.Value(dialect)


def test_a_forks_field_is_not_called_a_misspelling():
    with pytest.raises(DefinitionError, match=r"`kernel_shape`\. The fork video-caffe has it"):
        parse_net("layer { convolution_param { kernel_shape { dim: 3 } } }")


def test_a_dialect_that_a_layer_lacks_is_refused():
    with pytest.raises(DefinitionError, match="dialect: HED"):
        Case("ReLU", "dialect: HED").build()


def test_layers_that_only_move_values():
    x, y = spread(2, 3, 4, 5), spread(2, 1, 2, 2)
    flat = np.hstack([each.transpose(0, 2, 3, 1).reshape(2, -1) for each in (x, y)])
    for kind, settings, expected in [
        ("Flip", "", x[..., ::-1]),
        ("Flip", "flip_param { flip_width: false flip_height: true }", x[:, :, ::-1]),
        ("CropCenter", "crop_center_param { crop_size: [0, 0, 1, 2] }", x[..., 1:3, 2:3]),
        ("CReLU", "", np.hstack([x, -x]).clip(0)),
        ("Concat", "concat_param { per_fla_fuse: true }", flat[..., None, None]),
    ]:
        assert_close(run_layer(kind, settings, [x, y][: 1 + (kind == "Concat")]), expected, 0)


def test_batch_norm_in_groups_is_batch_norm_of_each_in_turn():
    x, fraction = spread(6, 2, 3), "moving_average_fraction: 0.5"
    grouped = Case(
        "BatchNorm", f"batch_norm_param {{ {fraction} stats_batch_size: 2 }}", [x]
    ).build()
    plain, parts = Case("BatchNorm", f"batch_norm_param {{ {fraction} }}", [x[:2]]).build(), []
    for part in np.split(x, 3):
        plain.bottoms[0].data[...] = part
        parts += plain.forward()
    assert_close(grouped.forward()[0], np.concatenate(parts), 1e-5)
    for ours, theirs in zip(grouped.weights, plain.weights, strict=True):
        assert_close(ours.data, theirs.data, 1e-5)
    net = parse_net('bn_stats_batch_size: 4 layer { type: "BatchNorm" }')
    assert net.layer[0].batch_norm_param.stats_batch_size == 4
