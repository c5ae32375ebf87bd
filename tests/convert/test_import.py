"""`recaffe import`, and ONNX files as the model of other commands."""

import json
import os

import numpy as np
import onnx
import pytest
from PIL import Image

import caffe
import recaffe
from recaffe.detection import Detector
from recaffe.formats.caffe.prototxt import read_net
from recaffe.formats.onnx.node import OPERATORS
from tests.convert.graphs import graph, noise
from tests.convert.imports import in_caffe
from tests.convert.runtimes import onnx_runtime
from tests.support.commands import run
from tests.support.numbers import assert_close

pytestmark = pytest.mark.usefixtures("on_reference", "workdir")


def classifier():
    model = graph(
        "a = Conv(x, w); b = BatchNormalization(a, s, t, s, v); c = Relu(b); d = HardSwish(c);"
        "e = MaxPool<kernel_shape=[3,3], strides=[2,2]>(d); f = GlobalAveragePool(e);"
        "g = Flatten(f); y = Gemm(g, m)",
        ("N", 3, 8, 8),
        w=(4, 3, 3, 3),
        s=(4,),
        t=(4,),
        v=[1.0, 2, 3, 4],
        m=(4, 5),
    )
    scopes = "stem/stem.0", "stem/stem.1", "stem/act", "stem/act", "池化", "head", "head", "head"
    for node, scope in zip(model.graph.node, scopes, strict=True):
        node.name = f"/{scope}/{node.op_type}"
    return model


def saved(model, name="net.onnx", **settings):
    onnx.save(model, name, **settings)
    return name


def expected(model, x):
    return onnx_runtime(model)({"x": x})[0]


def test_the_layers_are_named_after_modules_and_the_error_is_printed():
    result = run("recaffe", "import", saved(classifier()))
    assert "output y (1, 5)" in result.stdout
    assert 0 <= float(result.stdout.split("against the source:")[1]) < 1e-5
    assert [(layer.name, *layer.top) for layer in read_net("net.prototxt").layer] == [
        *(("x", "x"), ("stem.0", "stem.0"), ("stem.1", "stem.0"), ("stem.1.scale", "stem.0")),
        *(("stem.act.relu", "stem.0"), ("stem.act.hardswish", "stem.act.hardswish")),
        *(("池化", "池化"), ("head.pool", "head.pool"), ("head", "y")),
    ]
    x = noise(2, 3, 8, 8)
    assert_close(recaffe.load("net.prototxt", "net.caffemodel")(x), expected(classifier(), x))


def test_the_newer_exporters_scopes_name_layers_too():
    model = graph("[node_relu_1] a = Relu(x); [node_tanh] y = Tanh(a)")
    scopes = "['', 'layer1', 'layer1.0.act', 'relu_1']"
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    layers = read_net(recaffe.import_onnx(saved(model)).model).layer
    assert [layer.name for layer in layers] == ["x", "layer1.0.act", "tanh1"]


def test_real_caffe_trains_the_weights_but_not_the_rewriting(oracle):
    def gradients(x):
        net = caffe.Net("net.prototxt", caffe.TRAIN, weights="net.caffemodel")
        net.forward(x=x)
        net.backward(y=np.ones((1, 5), "f") * np.arange(5))
        return {name: float(abs(blobs[0].diff).max()) for name, blobs in net.params.items()}

    run("recaffe", "import", saved(classifier()), "--target", "bvlc")
    x = noise(2, 3, 8, 8)
    outputs = oracle.call(in_caffe, "net.prototxt", "net.caffemodel", {"x": x})
    assert_close(outputs["y"], expected(classifier(), x))
    net = read_net("net.prototxt")
    assert [layer.name for layer in net.layer if layer.param and not layer.param[0].lr_mult] == [
        "池化"
    ]
    net.layer[-1].loss_weight.append(1)
    with open("net.prototxt", "w", encoding="utf-8") as file:
        file.write(str(net))
    found = oracle.call(gradients, x[:1])
    assert {name for name in found if found[name]} == {"stem.0", "stem.1.scale", "head"}


@pytest.mark.parametrize(
    ("allowed", "kept"),
    [("HardSwish,round_mode", "round_mode: FLOOR"), ("ReLU6,ceil_mode", "ceil_mode: false")],
)
def test_allowed_layers_and_fields_are_used(allowed, kept):
    run("recaffe", "import", saved(classifier()), "--target=bvlc", "--allow", allowed)
    text = str(read_net("net.prototxt"))
    assert kept in text and f'type: "{allowed.split(",")[0]}"' in text
    assert text.count('type: "Convolution"') == 1


def test_a_wrong_allowance_is_refused():
    name = saved(classifier())
    assert "--target bvlc" in run("recaffe", "import", name, "--allow=Swish", status=1).stderr
    result = run("recaffe", "import", name, "--target=bvlc", "--allow=Upsampel", status=1)
    assert "did you mean 'Upsample'" in result.stderr


def test_every_obstacle_is_named_at_once_and_outputs_end_the_net_before_them():
    model = graph(
        "[first] a = Tanh(x); [wave] b = Cos(a); s = Shape(b); r = Abs(s); q = Mod(r, s);"
        "[own] c = vendor.Magic(b, q); [late] d = Sin(c); [lrn] e = LRN<size=2>(a); y = Add(d, e)"
    )
    message = run("recaffe", "import", saved(model), status=1).stderr
    named = [line.split(":")[0].strip() for line in message.splitlines()[1:-1]]
    assert named == [
        *("'Cos' in node 'wave'", "'vendor.Magic' in node 'own'"),
        *("'Sin' in node 'late'", "'LRN' in node 'lrn'"),
    ]
    assert os.listdir() == ["net.onnx"]
    for end in ("a", "first"):
        assert recaffe.import_onnx("net.onnx", outputs=end).outputs == {"a": (1, 4, 6, 7)}
    assert (
        "did you mean 'first'"
        in run("recaffe", "import", "net.onnx", "--outputs=frist", status=1).stderr
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu<new_in_a_later_opset=1>(x)", "attribute new_in_a_later_opset is not"),
        ("a = RandomNormal<shape=[7]>(); y = Add(x, a)", "draws random numbers"),
        ("a = Cast<to=10>(x); y = Cast<to=1>(a)", "it makes FLOAT16"),
        ("a = ArgMax(x); y = Div(a, a)", "works on whole numbers"),
        ("y = Conv(x, x)", "its weight must be constant"),
        ("a, y = MaxPool<kernel_shape=[2,2]>(x)", "no layer computes its output 'y'"),
        ("y = Softmax<axis=9>(x)", "malformed: there is no axis 9"),
        ("y = Relu(absent)", "no earlier node makes its input 'absent'"),
    ],
)
def test_what_might_be_wrong_is_refused(nodes, message):
    with pytest.raises(recaffe.DefinitionError, match=message):
        recaffe.load(saved(graph(nodes)))


def test_layers_with_no_exact_form_in_caffe_are_all_named():
    name = saved(graph("[act] a = Gelu(x); [curve] y = Erf(a)", opset=20))
    message = run("recaffe", "import", name, "--target", "bvlc", status=1).stderr
    assert "layer 'act' (GELU)" in message and "layer 'curve' (Erf)" in message
    assert os.listdir() == [name]


def test_a_failed_check_names_the_first_layer_that_differs(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", lambda d, n: d.add("ReLU", [n.x], negative_slope=0.1))
    message = run("recaffe", "import", saved(classifier()), status=1).stderr
    assert "The first layer that differs is 'stem.act.relu' (ReLU)" in message
    assert os.listdir() == ["net.onnx"]
    assert "Not checked" in run("recaffe", "import", "net.onnx", "--nocheck").stdout
    assert recaffe.import_onnx("net.onnx", tolerance=10, example=noise(2, 3, 8, 8)).error > 1e-4


def test_free_sizes_stay_free_where_the_layers_allow():
    nodes = 'a = Conv(x, w); y = Resize<mode="linear">(a, , s)'
    model = graph(nodes, ("N", 1, "H", "W"), w=(2, 1, 3, 3), s=[1.0, 1, 2, 2])
    x = noise(2, 1, 5, 9)
    assert_close(recaffe.load(saved(model))(x), expected(model, x))


def test_a_size_that_the_layers_depend_on_is_never_changed_silently():
    model = graph("y = Slice(x, a, b, i)", ("N", 1, "H", "W"), a=[0], b=[-1], i=[3])
    x = noise(2, 1, 5, 230)
    with pytest.raises(recaffe.ShapeError, match="Give the shape when loading"):
        recaffe.load(saved(model))(x)
    assert_close(recaffe.load("net.onnx", shape=x.shape[1:])(x), x[..., :-1])
    result = run("recaffe", "import", "net.onnx", "--shape", "1,1,5,9")
    assert "hold only for (1, 1, 5, 9)" in result.warnings


def test_a_size_that_cannot_be_guessed_is_asked_for():
    name = saved(graph("y = Relu(x)", ("N", "T")))
    assert "--shape x=" in run("recaffe", "import", name, status=1).stderr
    assert recaffe.import_onnx(name, shapes={"x": (2, 3)}).outputs == {"y": (2, 3)}


def test_weights_in_a_file_of_their_own_are_found_or_missed():
    os.mkdir("模型")
    name = saved(
        classifier(), "模型/网.onnx", save_as_external_data=True, size_threshold=0, location="w"
    )
    assert recaffe.import_onnx(name).model == "网.prototxt"
    os.remove("模型/w")
    assert "must lie beside it" in run("recaffe", "import", name, status=1).stderr


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (classifier().SerializeToString()[:-40], "cannot read the model in ONNX"),
        (graph("y = Relu(x)", opset=6).SerializeToString(), "its opset is 6"),
    ],
    ids=["empty", "pointer", "cut", "old"],
)
def test_a_bad_file_is_explained(workdir, contents, message):
    (workdir / "net.onnx").write_bytes(contents)
    assert message in run("recaffe", "summary", "net.onnx", status=1).stderr


def test_onnx_in_the_wrong_place_is_recognised():
    done = recaffe.import_onnx(saved(classifier()))
    assert "`recaffe import`" in run("recaffe", "optimize", done.model, "net.onnx", status=1).stderr
    os.rename("net.onnx", "net.pb")
    assert "the suffix .onnx" in run("recaffe", "summary", "net.pb", status=1).stderr


def test_the_commands_take_onnx_without_weights():
    name, x = saved(classifier()), noise(2, 3, 8, 8)
    assert "stem.act.hardswish" in run("recaffe", "summary", name).stdout
    run("recaffe", "optimize", name, "plain")
    run("recaffe", "export", name, "again.onnx")
    assert_close(recaffe.load("plain.prototxt", "plain.caffemodel")(x), expected(classifier(), x))
    assert_close(recaffe.load("again.onnx")(x), expected(classifier(), x))
    assert_close(caffe.Net(name, caffe.TEST).forward(x=x[:1])["y"], expected(classifier(), x[:1]))

    Image.new("RGB", (8, 8), (9, 9, 9)).save("grey.png")
    lines = run("recaffe", "classify", name, "grey.png", "grey.png", "--scale=1", "--json").stdout
    best = expected(classifier(), np.full((1, 3, 8, 8), 9, np.float32)).argmax()
    assert [json.loads(line)["top"][0]["class"] for line in lines.splitlines()] == [best] * 2


def test_int8_finds_the_calibration_beside_the_model():
    name, x = saved(classifier()), noise(2, 3, 8, 8)
    np.save("x.npy", x)
    run("recaffe", "quantize", name, "--data", "x.npy")
    assert_close(
        recaffe.load(name, device="cpu", precision="int8")(x), expected(classifier(), x), 0.05
    )


def test_a_missing_argument_never_makes_the_weights_an_output():
    done = recaffe.import_onnx(saved(classifier()))
    for model in (done.model, "net.onnx"):
        assert "is required" in run("recaffe", "export", model, done.weights, status=1).stderr
    assert "WEIGHTS is required" in run("recaffe", "optimize", done.model, status=1).stderr


def test_a_pytorch_module_keeps_its_names_its_statistics_and_its_mode(torch):
    nn, x = torch.nn, torch.from_numpy(noise(2, 3, 6, 6))
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Dropout())
    module(x)
    done = recaffe.import_torch(module, x, "net")
    assert module.training and done.error < 1e-5
    layers = [(layer.name, layer.type) for layer in read_net(done.model).layer]
    assert layers[1:5] == [
        ("0", "Convolution"),
        ("1", "BatchNorm"),
        ("1.scale", "Scale"),
        ("2", "Swish"),
    ]
    assert_close(recaffe.load(done.model, done.weights)(x.numpy()), module.eval()(x).detach())


@pytest.mark.parametrize("version", [5, 8])
def test_detect_reads_the_boxes_that_a_yolo_decodes_itself(version):
    rows = np.zeros((9, 6), np.float32)
    rows[:3] = [[4, 2, 4, 2, 0.1, 0.8], [4, 2, 4, 2.2, 0.1, 0.7], [12, 6, 2, 2, 0.6, 0.2]]
    table = np.insert(rows, 4, 0.75, 1) if version == 5 else rows.T
    nodes = "a = ReduceMean(x, axes); b = Squeeze(a, one); c = Mul(b, zero);"
    nodes += "d = Add(c, top); e = Add(c, rest); y = Concat<axis=1>(d, e)"
    constants = {"axes": [1, 2, 3], "one": [1], "zero": 0.0, "top": table[:2], "rest": table[2:]}
    name = saved(graph(nodes, (1, 3, 8, 16), **constants))
    Image.new("RGB", (32, 16)).save("black.png")
    found = Detector(name)("black.png")
    assert_close(found.boxes, [[4, 2, 12, 6], [22, 10, 26, 14]])
    assert_close(found.scores, np.array([0.8, 0.6]) * (0.75 if version == 5 else 1))
    assert found.labels.tolist() == [1, 0]
    assert "2 object(s)" in run("recaffe", "detect", name, "black.png").stderr
