"""recaffe.load."""

import subprocess
import sys

import numpy as np
import pytest

import recaffe
from recaffe.errors import ShapeError, UsageError
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, pool

IMAGES = (
    given("data", 10, 3, 8, 8),
    conv("c", "data"),
    in_place("ReLU", "r", "c"),
    pool("p", "c", "pool: AVE global_pooling: true"),
    fc("f", "p"),
    layer("Softmax", "prob", "f"),
)
PAIR = given("a", 1, 2), given("b", 1, 2), layer("Eltwise", "sum", "a b"), fc("f", "a")


def load(folder, parts, **keywords):
    build(folder, *parts, device="reference").save(folder / "weights")
    return recaffe.load(folder / "net.prototxt", folder / "weights", **keywords)


def test_trained_models_give_caffes_outputs_at_any_size(oracle, corpus, device):
    def forward(model, weights, x):
        net = caffe.Net(model, weights, caffe.TEST)  # noqa: F821
        net.blobs["data"].reshape(*x.shape)
        return net.forward(data=x)

    folder = corpus / "kpzhang93+MTCNN_face_detection_alignment/code/codes/MTCNNv2/model"
    files = folder / "det1.prototxt", folder / "det1.caffemodel"
    model = recaffe.load(*files)
    for shape in [(1, 3, 12, 12), (5, 3, 31, 47)]:
        ours, theirs = model(noise(shape)), oracle.call(forward, *files, noise(shape))
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_close(ours[name], theirs[name])


def test_any_batch_gives_the_same_rows_as_copies(tmp_path, device):
    model, x = load(tmp_path, IMAGES), noise((7, 3, 8, 8))
    whole = model(x)
    kept = whole.copy()
    assert_close(np.concatenate([model(x[:1]), model(data=x[1:])]), whole)
    assert model(x[:0]).shape == (0, 3)
    assert np.array_equal(whole, kept) and whole.flags.owndata
    assert model.device == device


def test_inputs_are_converted_and_left_alone(tmp_path, device):
    model = load(tmp_path, (given("data", 1, 3), in_place("ReLU", "r", "data")))
    x = np.array([[-1, 2], [3, -4], [5, 6]], np.float32)
    for form in (x.T, x.T.astype(np.int8), x.T.tolist(), x.T.astype(">f8")):
        assert model(form).tolist() == [[0, 3, 5], [2, 0, 6]]
    model(x)
    assert x.min() == -4


def test_several_inputs_and_outputs_go_by_name(tmp_path, device):
    model, a, b = load(tmp_path, PAIR), noise((4, 2)), noise((4, 2), 1)
    assert (model.inputs, model.outputs) == (
        {"a": (1, 2), "b": (1, 2)},
        {"f": (1, 3), "sum": (1, 2)},
    )
    for results in (model(a, b), model(a, b=b), model.run(b=b, a=a)):
        assert list(results) == ["f", "sum"]
        assert_close(results["sum"], a + b)


def test_inner_blobs_can_be_the_outputs(tmp_path, device):
    x = noise((10, 3, 8, 8))
    expected = build(tmp_path, *IMAGES).forward(["c", "p"], data=x)
    assert_close(load(tmp_path, IMAGES, outputs="c")(x), expected["c"])
    both = load(tmp_path, IMAGES, outputs=["prob", "p"])(x)
    assert list(both) == ["prob", "p"]
    assert_close(both["p"], expected["p"])


def test_a_definition_with_a_loss_predicts_instead(tmp_path, device):
    training = *IMAGES[:-1], given("label", 10), layer("SoftmaxWithLoss", "loss", "f label")
    x = noise((2, 3, 8, 8))
    assert_close(load(tmp_path, training)(x), load(tmp_path, IMAGES)(x))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ([], UsageError, r"one array for each of \['data'\]"),
        ([noise((1, 3, 8, 8))] * 2, UsageError, "one array for each"),
        ([noise((3, 8, 8))], UsageError, r"x\[None\]"),
        ([noise((1, 8, 8, 3))], UsageError, "channels first"),
        ([noise((1, 2, 8, 8))], ShapeError, "layer 'c'"),
        (["cat.jpg"], UsageError, "read_images"),
    ],
)
def test_a_wrong_input_is_explained_and_harms_nothing(tmp_path, arguments, kind, message):
    model = load(tmp_path, IMAGES, device="reference")
    with pytest.raises(kind, match=message):
        model(*arguments)
    assert model(noise((1, 3, 8, 8))).sum() == pytest.approx(1)


def test_wrong_arguments_are_explained(tmp_path):
    with pytest.raises(UsageError, match="no blob 'prop'; did you mean 'prob'"):
        load(tmp_path, IMAGES, outputs="prop", device="reference")
    with pytest.raises(UsageError, match="give their caffemodel"):
        recaffe.load(tmp_path / "net.prototxt", device="reference")
    with pytest.raises(UsageError, match="give the training definition"):
        load(tmp_path, IMAGES, device="reference").read_images("cat.jpg")


def test_it_describes_itself(tmp_path):
    model = load(tmp_path, IMAGES, outputs="f", device="reference")
    assert repr(model).startswith(
        "<Model 'net.prototxt' (TEST, reference): data (10, 3, 8, 8) -> f "
    )
    assert "Softmax" in model._repr_html_()


def test_the_library_is_quiet_until_logging_is_set_up(tmp_path):
    load(tmp_path, IMAGES, device="reference")
    call = "recaffe.load('net.prototxt', 'weights', device='reference');"
    script = f"import logging, sys, recaffe; {call} print('on', file=sys.stderr);"
    script += f"logging.basicConfig(level='INFO'); {call}"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr.startswith("on\nINFO:recaffe") and not done.stdout
