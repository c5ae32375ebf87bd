import random

import pytest

from recaffe.errors import DefinitionError, FileError
from recaffe.formats.caffe import prototxt
from recaffe.formats.caffe.prototxt import (
    parse_net,
    read_net,
    read_solver,
    read_text_message,
    to_text,
)
from recaffe.formats.caffe.schema import pb

NET = """name: "网络"  # 注释
layer {
  name: "数据#1" type: "Data" top: "data"
  # a comment with "one quote, a { and C:\\windows
  data_param { source: "data/训练" batch_size: 4 shuffle: true }
  transform_param { scale: 0.5 resize_height: 8 resize_width: 8 }
}
"""


@pytest.mark.parametrize(
    "contents",
    [
        NET.encode("utf-8-sig"),
        NET.encode("utf-16"),
        NET.encode("gbk"),
        NET.replace("\n", "\r\n").encode(),
        NET.replace("\n", "\r").encode(),
        NET.replace("  ", "\t").replace("\n", "\n\n").encode(),
        NET.encode().replace("注释".encode(), "注释".encode("gbk")),
    ],
    ids=["BOM", "UTF-16", "GBK", "CRLF", "CR", "tabs", "GBK comment in UTF-8"],
)
def test_files_as_people_save_them(contents, tmp_path):
    (tmp_path / "net").write_bytes(contents)
    net = read_net(tmp_path / "net")
    assert net == parse_net(NET)
    assert (net.name, net.layer[0].name) == ("网络", "数据#1")


def test_text_round_trips():
    net = parse_net(NET)
    net.layer[0].python_param.param_str = "{'a':\t\"\\d\"}\n"
    assert parse_net(to_text(net)) == net


def test_caffes_own_escapes_are_not_windows_paths():
    net = parse_net(r'layer { data_param { source: "\350\256\255/a\\b" } }')
    assert net.layer[0].data_param.source == "训/a\\b"


@pytest.mark.parametrize(
    ("line", "at", "advice"),
    [
        ("name: “conv1”", "“", 'Replace it with "'),
        ('name: "conv1”', "”", 'Replace it with "'),
        ('name："conv1"', "：", "Replace it with :"),
        ('name:\u00a0"conv1"', "\u00a0", "NO-BREAK SPACE is not allowed here. Replace it with a"),
        ('\u200bname: "conv1"', "\u200b", "invisible"),
        ('name: "a" 卷积', "卷", "only inside quotes"),
        ('name: "a" // first', "//", "Replace it with #"),
        ('name: "a', '"', "no closing"),
        (r'data_param { source: "D:\data\mnist" }', '"', '"D:/data/mnist"'),
        (r'data_param { source: "data\train" }', '"', '"data/train"'),
        (r'data_param { source: "data\2017" }', '"', '"data/2017"'),
        (r'image_data_param { root_folder: "D:\" }', '"', '"D:/"'),
        (r'python_param { param_str: "D:\data" }', '"', "unknown escape"),
        ("convolution_param { kernal_size: 3 }", "kernal", "Did you mean `kernel_size`?"),
        ("num_output: 3", "num", "belongs inside convolution_param"),
        ("blobs_lr: 1", "blobs", "lr_mult"),
        ("frobnicate_all {}", "frob", "fork"),
        ('name: "a" name: "b"', 'name: "b"', "`name` is set twice"),
        ("relu_param {} relu_param { }", "relu_param { }", "`relu_param` is set twice"),
        ("pooling_param { pool: AVG }", "AVG", "Did you mean AVE?"),
        ('pooling_param { pool: "MAX" }', '"', "MAX, without quotes"),
        ("type: CONVOLUTION", "CONV", 'type: "Convolution"'),
        ("data_param { batch_size: 1.5 }", "1.5", "a whole number is expected"),
        ("data_param { batch_size: -1 }", "-1", "out of range"),
        ("relu_param { negative_slope: 0,1 }", "1", "decimals as 0.5"),
        ("relu_param { negative_slope = 1 }", "=", 'Expected ":"'),
    ],
)
def test_a_mistake_is_shown_with_its_place_and_its_fix(line, at, advice):
    with pytest.raises(DefinitionError) as raised:
        parse_net(f"# net\nlayer {{\n{line}\n}}\n", "net.prototxt")
    heading, shown, caret = str(raised.value).split("\n")
    assert heading.startswith(f"net.prototxt:3:{line.index(at) + 1}: ")
    assert advice in heading
    assert shown[4:].isprintable() and len(shown[4:]) == len(line)
    assert caret.index("^") == 4 + line.index(at)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('layer {\n  name: "a"\nlayer {\n}\n', ":1:7: this { is never closed"),
        ("layer { }\n}", ":2:1: this } closes nothing"),
        ("base_lr: 0.1", "looks like a solver"),
        ("layer { clip_param { min: 0 } }", r"required.*layer\[0\].clip_param.max"),
        ("layer { moe_param { gating_net {" * 2000, "deeper than the limit of 64"),
        ("\n\x05LeNet\x12\x00", "not text"),
    ],
    ids=["unclosed", "unopened", "solver", "required", "deep", "binary"],
)
def test_mistakes_of_structure(text, expected):
    with pytest.raises(DefinitionError, match=expected):
        parse_net(text)


def test_size_is_limited(tmp_path):
    (tmp_path / "net").write_bytes(b"\n")
    with pytest.raises(DefinitionError, match="net definition is empty"):
        read_net(tmp_path / "net")
    (tmp_path / "net").write_bytes(b" " * (prototxt.MAX_BYTES + 1))
    with pytest.raises(FileError, match="limit of 16 MiB"):
        read_net(tmp_path / "net")


def test_any_slip_of_the_hand_parses_or_is_explained():
    rng = random.Random(0)
    refused = 0
    for _ in range(1500):
        at = rng.randrange(len(NET))
        slip = rng.choice(["", *"{}[]<>:;,\"'\\#\n-.0e“é", "\\u", "\\777", "\\377", "9" * 30])
        text = NET[:at] + slip + NET[at + rng.choice([0, 1, 1, 1, 999]) :]
        try:
            parse_net(text, "net")
        except DefinitionError as error:
            refused += 1
            assert str(error).startswith("net:")
    assert 500 < refused < 1500


def test_every_definition_in_the_corpus_parses(corpus):
    paths = [*corpus.rglob("*.prototxt"), *corpus.rglob("*.pt")]
    assert len(paths) > 100
    for path in paths:
        if "labelmap" in path.name:
            assert read_text_message(path, pb.LabelMap()).item
        elif b"base_lr" in path.read_bytes():
            assert read_solver(path).HasField("base_lr")
        else:
            net = read_net(path)
            assert net.layer and not net.layers and not net.input
            assert all(layer.type for layer in net.layer), path


@pytest.mark.parametrize("read", [read_net, read_solver])
@pytest.mark.parametrize("limit", [8, prototxt.MAX_BYTES])
@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (pb.NetParameter(name="n", layer=[{"name": "fc"}]), "this is a weights file.*their order"),
        (pb.SolverState(iter=5, learned_net="a.caffemodel"), "this is a solver state"),
        (b"\n\n<!DOCTYPE html>\n<html lang='en'>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["weights", "state", "page", "pointer"],
)
def test_a_file_of_another_kind_is_named(tmp_path, monkeypatch, read, limit, contents, expected):
    monkeypatch.setattr(prototxt, "MAX_BYTES", limit)
    path = tmp_path / "given"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.SerializeToString())
    with pytest.raises(FileError, match=expected):
        read(path)
