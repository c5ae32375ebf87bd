import os
import shutil
from xml.etree import ElementTree

import pytest
from google.protobuf import text_format

from caffe import draw
from caffe.proto import caffe_pb2
from tests.support import references
from tests.support.commands import run

NET = """name: "small"
layer { name: "train" type: "Data" top: "data" include { phase: TRAIN }
  data_param { batch_size: 8 } }
layer { name: "test" type: "Input" top: "data" exclude { phase: TRAIN } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "c" param { lr_mult: 2 }
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layer { name: "relu" type: "ReLU" bottom: "c" top: "c" }
layer { name: "fc" type: "InnerProduct" bottom: "c" top: "f" inner_product_param { num_output: 2 } }
"""


@pytest.fixture
def dot(require, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{references.ORACLE / 'bin'}")
    require(shutil.which("dot"), "no Graphviz: install graphviz")


def texts(svg):
    return sorted(node.text for node in ElementTree.fromstring(svg).findall(".//{*}text"))


@pytest.mark.parametrize("phase", ["ALL", "TRAIN", "TEST"])
def test_the_graph_is_pycaffes(oracle, phase):
    def edges(text, phase):
        from google.protobuf import text_format

        from caffe import draw
        from caffe.proto import caffe_pb2

        net = text_format.Parse(text, caffe_pb2.NetParameter())
        graph = draw.get_pydot_graph(net, "LR", phase=getattr(caffe_pb2, phase, None))
        nodes = {
            node.get_name(): (
                (node.get("label") or node.get_name()).strip('"'),
                node.get("fillcolor"),
            )
            for node in graph.get_nodes()
        }
        return {
            (
                nodes[e.get_source()],
                nodes[e.get_destination()][0],
                (e.get("label") or "").strip('"'),
            )
            for e in graph.get_edges()
        }

    def without_blob_colours(found):
        return {(a if "(" in a[0] else a[0], b, label) for a, b, label in found}

    theirs = oracle.call(edges, NET, phase)
    assert without_blob_colours(edges(NET, phase)) == without_blob_colours(theirs)


def test_labels_show_every_axis_and_the_multipliers():
    layer = caffe_pb2.LayerParameter(name="p", type="Pooling")
    layer.pooling_param.kernel_h, layer.pooling_param.kernel_w = 2, 3
    assert (
        draw.get_layer_label(layer, "TB") == '"p (Pooling MAX) kernel size: 2x3 stride: 1 pad: 0"'
    )
    conv = text_format.Parse(NET, caffe_pb2.NetParameter()).layer[2]
    assert draw.get_layer_label(conv, "LR", display_lrm=True).endswith('\\nlr mult: 2.0, 1.0"')
    with pytest.raises(ValueError, match="no weight and bias"):
        draw.get_layer_lr_mult(layer)


def test_names_that_look_like_markup_stay_text(dot):
    names = ["<b>x</b>", "a|{b}", 'a" color="red', "a:b", "node", "\\N\\n", "end\\", "&lt;", "卷积"]
    net = caffe_pb2.NetParameter(name='<x> "\\')
    for name in names:
        net.layer.add(name=name, type="T", top=[name])
    assert texts(draw.draw_net(net, "LR", "svg")) == sorted(names * 2 + ["(T)"] * len(names))


def test_the_command_draws(dot, tmp_path):
    net, image = tmp_path / "net", tmp_path / "new" / "net.svg"
    net.write_text(NET)
    assert run("draw_net", net, image, "--phase", "TEST", "--rankdir=TB").stdout == (
        f"Drawing net to {image}\n"
    )
    assert "test (Input)" in texts(image.read_bytes())
    assert "train" not in image.read_text()
    assert "'jpgg'" in run("draw_net", net, tmp_path / "net.jpgg", status=1).stderr
    assert not (tmp_path / "net.jpgg").exists()


def test_without_graphviz_there_is_still_raw_text(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    net = tmp_path / "net"
    net.write_text('layers { name: "old" type: RELU }')
    assert "Install Graphviz" in run("draw_net", net, tmp_path / "a.png", status=1).stderr
    run("draw_net", net, tmp_path / "a.raw")
    assert "old\\n(ReLU)" in (tmp_path / "a.raw").read_text()
