"""From class folders to a model that needs no more flags, and scoring it."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import recaffe
from recaffe.formats import timm
from recaffe.formats.model_file import ImageSettings
from recaffe.formats.readers import read_model
from recaffe.runtime.nets import open_trained
from recaffe.runtime.preparation import preparation_of
from recaffe.workflows.finetune.surgery import adapted
from tests.support.commands import run
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, pool

CLASSES = 'a "blue" one', "green", "红色"
SMALL = {"model": "small", "size": 16, "epochs": 4, "batch": 8}


@pytest.fixture
def photos(workdir):
    """Ten noisy pictures of each colour, of several sizes."""
    random = np.random.default_rng(0)
    for channel, name in zip((2, 1, 0), CLASSES, strict=True):
        Path("photos", name).mkdir(parents=True)
        for number in range(10):
            pixels = random.integers(120, size=(20 + number, 26, 3), dtype=np.uint8)
            pixels[..., channel] += 120
            Image.fromarray(pixels).save(Path("photos", name, f"{number}.png"))
    return Path("photos")


def test_one_command_gives_a_model_that_needs_no_flags(photos, oracle):
    (photos / "green/broken.jpg").write_text("not a picture")
    done = run(
        "recaffe", "finetune", photos, "--model=small", "--size=16", "--epochs=4", "--batch=8"
    )
    assert "1 file(s) could not be read" in done.stdout and "broken.jpg" in done.stdout
    assert "held out is 1.000" in done.stdout
    (photos / "green/broken.jpg").unlink()
    files = "photos_model/deploy.prototxt", "photos_model/model.caffemodel"
    lines = run("recaffe", "classify", *files, photos, "--json").stdout.splitlines()
    rows = [json.loads(line) for line in lines]
    assert [row["top"][0]["label"] for row in rows] == [name for name in CLASSES for _ in range(10)]

    photo, model = photos / "green/0.png", recaffe.load(*files)
    assert_close(recaffe.load("photos_model/train_val.prototxt", files[1])(photo), model(photo))
    recaffe.export_onnx(*files, "net.onnx")
    plain = recaffe.optimize(*files, "plain")
    for other in (recaffe.load("net.onnx"), recaffe.load(plain.model, plain.weights)):
        assert other.labels == list(CLASSES)
        assert_close(other(photo), model(photo))

    solver = Path("photos_model/solver.prototxt")
    solver.write_text(solver.read_text().replace("max_iter: 12", "max_iter: 15"))
    (state,) = Path("photos_model").glob("*.solverstate")
    assert (
        "accuracy = 1"
        in oracle.tool("caffe", "train", "-solver", solver, "-snapshot", state).stderr
    )


def test_an_interrupted_run_goes_on_to_the_same_weights(photos):
    whole = recaffe.finetune(photos, "whole", **SMALL)

    def interrupt(line):
        if line.startswith("Epoch 2"):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        recaffe.finetune(photos, "parts", report=interrupt, **SMALL)
    with pytest.raises(recaffe.UsageError, match="other epochs"):
        recaffe.finetune(photos, "parts", **SMALL | {"epochs": 5})
    news = []
    parts = recaffe.finetune(photos, "parts", report=news.append, **SMALL)
    # The iteration that was beginning is finished first.
    assert news[0] == "Going on from iteration 7."
    ours, theirs = (recaffe.load(*done[:2])(photos / "green/0.png") for done in (parts, whole))
    assert np.array_equal(ours, theirs)
    assert recaffe.finetune(photos, "parts", report=pytest.fail, **SMALL) == parts
    (photos / "green/0.png").unlink()
    with pytest.raises(recaffe.UsageError, match="other photos"):
        recaffe.finetune(photos, "parts", **SMALL)


@pytest.mark.parametrize("first", [conv("c", "data"), layer("TanH", "c", "data")])
def test_channel_order_and_deviations_move_into_the_first_weights(workdir, first):
    parts = given("data", 1, 3, 8, 8), first, fc("f", "c"), layer("Softmax", "prob", "f")
    build(workdir, *parts, device="reference").save("weights")
    settings = {"rgb": True, "mean": [120, 110, 100], "std": [50, 60, 70]}
    image = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    expected = recaffe.load("net.prototxt", "weights", outputs="c", **settings)(image)
    file = read_model("net.prototxt")
    preparation = preparation_of(file, ImageSettings(**settings), (1, 3, 8, 8))
    new = adapted(open_trained(file, "weights"), preparation, 5, 0, is_trained=True)
    net = build(workdir, parts[0], *(f"layer {{ {step.definition} }}" for step in new.steps))
    for step in new.steps:
        for blob, array in zip(net.params.get(step.definition.name, ()), step.weights, strict=True):
            blob.data[...] = array
    x = (image - np.array(new.mean)).transpose(2, 0, 1)[None] * new.scale
    results = net.forward(["c"], data=x)
    assert_close(results["c"], expected)
    assert results["f"].shape == (1, 5) and new.head == "f_new"


def test_a_local_model_with_batch_statistics_and_a_convolution_for_a_head(photos):
    normal = (
        in_place("BatchNorm", "n", "c"),
        in_place("Scale", "s", "c", "scale_param { bias_term: true }"),
    )
    head = conv("h", "c", 7, 1), pool("p", "h", "pool: AVE global_pooling: true")
    net = build(Path(), given("data", 1, 3, 10, 12), conv("c", "data", 8), *normal, *head)
    for blob in net.params["n"][1:]:
        blob.data[...] = 1
    net.save("weights")
    start = {"model": "net.prototxt", "weights": "weights", "epochs": 5, "batch": 8, "rate": 0.003}
    with pytest.raises(recaffe.UsageError, match="does not say how its images were prepared"):
        recaffe.finetune(photos, "out", **start)
    done = recaffe.finetune(photos, "out", mean=100, scale=0.02, **start)
    assert recaffe.evaluate(recaffe.load(done.model, done.weights), photos).accuracy == 1


def test_mistakes_are_named_and_harm_nothing(photos):
    Path("taken").mkdir()
    Path("taken/notes").write_text("mine")
    with pytest.raises(recaffe.UsageError, match="not an empty folder"):
        recaffe.finetune(photos, "taken", **SMALL)
    assert os.listdir("taken") == ["notes"]
    with pytest.raises(recaffe.FileError, match="Give each class a folder"):
        recaffe.finetune(photos / "green", **SMALL)
    with pytest.raises(recaffe.UsageError, match="only plain ResNets"):
        recaffe.finetune(photos, model="timm/vit_tiny")
    for number in range(1, 10):
        (photos / f"green/{number}.png").unlink()
    with pytest.raises(recaffe.DataError, match="'green' has one photo"):
        recaffe.finetune(photos, **SMALL)


@pytest.mark.parametrize(("is_deep", "side"), [(False, 32), (True, 30)])
def test_timms_arrays_give_pytorchs_numbers_in_real_caffe(workdir, torch, oracle, is_deep, side):
    """Two stages of basic blocks, or of bottlenecks with groups."""
    nn = torch.nn
    torch.manual_seed(0)

    class Block(nn.Module):
        def __init__(self, stride):
            super().__init__()
            shapes = [(8, 4, 1, 1, 1), (4, 4, 3, stride, 2), (4, 8, 1, 1, 1)]
            shapes = shapes if is_deep else [(8, 8, 3, stride, 1), (8, 8, 3, 1, 1)]
            for n, (a, b, k, s, g) in enumerate(shapes, 1):
                self.add_module(f"conv{n}", nn.Conv2d(a, b, k, s, k // 2, groups=g, bias=False))
                self.add_module(f"bn{n}", nn.BatchNorm2d(b))
            self.steps = list(self.children())
            self.downsample = nn.Identity()
            if stride > 1:
                self.downsample = nn.Sequential(
                    nn.Conv2d(8, 8, 1, 2, bias=False), nn.BatchNorm2d(8)
                )

        def forward(self, x):
            y = x
            for n, step in enumerate(self.steps):
                y = step(y.relu() if n and n % 2 == 0 else y)
            return (y + self.downsample(x)).relu()

    net = nn.Sequential()
    stem = {
        "conv1": nn.Conv2d(3, 8, 7, 2, 3, bias=False),
        "bn1": nn.BatchNorm2d(8),
        "act": nn.ReLU(),
    }
    body = {"pool": nn.MaxPool2d(3, 2, 1), "layer1": nn.Sequential(Block(1), Block(1))}
    end = {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(8, 5)}
    for name, module in (stem | body | {"layer2": nn.Sequential(Block(2))} | end).items():
        net.add_module(name, module)
    x = noise((1, 3, side, side))
    with torch.no_grad():
        net(torch.from_numpy(x) * 3 + 1)
        expected = net.eval()(torch.from_numpy(x)).softmax(1).numpy()
    config = {"input_size": [3, side, side], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.5}
    file = timm.resnet({k: v.numpy() for k, v in net.state_dict().items()}, config, "timm/tiny")
    Path("net.prototxt").write_text(file.as_prototxt())
    open_trained(file, None).save_weights("weights")

    def forward(model, weights, x):
        return caffe.Net(model, weights, caffe.TEST).forward(data=x)["prob"]  # noqa: F821

    assert_close(oracle.call(forward, workdir / "net.prototxt", workdir / "weights", x), expected)
    assert read_model("net.prototxt").metadata["size"] == 2 * side


def test_evaluate_reads_folders_lists_and_databases(photos):
    done = recaffe.finetune(photos, **SMALL)
    model = recaffe.load(done.model, done.weights)
    shutil.move(photos / "红色/0.png", photos / "green/stray.png")
    (photos / "green/empty.png").touch()
    files = sorted(photos.rglob("*.png"))
    lines = [f"{file.relative_to(photos)} {CLASSES.index(file.parent.name)}\n" for file in files]
    (photos / "list.txt").write_text("\ufeff" + "".join(lines), "utf-8", newline="\r\n")
    recaffe.convert_imageset(photos, photos / "list.txt", "db", encoded=True)
    for data, unreadable in ((photos, 1), (photos / "list.txt", 1), ("db", 0)):
        result = recaffe.evaluate(model, data)
        assert result.confusion.tolist() == [[10, 0, 0], [0, 10, 1], [0, 0, 9]]
        assert result.accuracy == 29 / 30 and len(result.unreadable) == unreadable
        assert result.precision.tolist() == [1, 1, 0.9]
        assert result.recall.tolist() == [1, 10 / 11, 1]
        ((image, label, answer, _),) = result.worst()
        assert "stray.png" in image and (label, answer) == ("green", "红色")

    recaffe.quantize(done.model, done.weights, photos / CLASSES[0])
    flags = "--precision=float32,int8", "--confusion=c.png", "--device=cpu"
    text = run("recaffe", "evaluate", done.model, done.weights, photos, *flags).stdout
    assert "Accuracy in float32: 96.67% of 30 images" in text and "of the answers the same" in text
    assert "stray.png: green, taken for 红色" in text and "90.9%" in text
    assert len(Image.open("c.png").getcolors(1 << 16)) > 3

    (photos / "green").rename(photos / "yellow")
    with pytest.raises(recaffe.DataError, match="yellow: the model has no such class"):
        recaffe.evaluate(model, photos)
