import pytest

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.prototxt import parse_net, parse_solver, read_net, read_text_message
from recaffe.formats.caffe.schema import bvlc, pb
from tests.support.commands import run

V0 = """name: "old" input: "x" input_dim: [1, 3, 8, 8] force_backward: true
layers { layer { name: "d" type: "data" source: "db" meanfile: "m" batchsize: 4 cropsize: 5
  mirror: true scale: 0.5 rand_skip: 3 } top: "data" top: "label" }
layers { layer { name: "i" type: "images" source: "l" batchsize: 2 shuffle_images: true
  new_height: 3 new_width: 4 rand_skip: 1 } top: "i" }
layers { layer { name: "w" type: "window_data" source: "l" batchsize: 2 det_fg_threshold: 0.1
  det_bg_threshold: 0.2 det_fg_fraction: 0.3 det_context_pad: 4 det_crop_mode: "square" } top: "w" }
layers { layer { name: "h" type: "hdf5_data" source: "l" batchsize: 2 } top: "h" }
layers { layer { name: "pad" type: "padding" pad: 2 } bottom: "data" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 4 kernelsize: 3 stride: 2 group: 2
  biasterm: false weight_filler { type: "xavier" } bias_filler { } blobs_lr: 1 blobs_lr: 2
  weight_decay: 0 } bottom: "padded" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 3 stride: 2 pad: 1 }
  bottom: "c" top: "p" }
layers { layer { name: "n" type: "lrn" local_size: 3 alpha: 0.1 beta: 0.5 k: 2 }
  bottom: "p" top: "n" }
layers { layer { name: "j" type: "concat" concat_dim: 0 } bottom: "n" bottom: "p" top: "j" }
layers { layer { name: "f" type: "innerproduct" num_output: 2 } bottom: "j" top: "f" }
layers { layer { name: "o" type: "dropout" dropout_ratio: 0.25 } bottom: "f" top: "f" }
layers { layer { name: "s" type: "hdf5_output" hdf5_output_param { file_name: "o" } } bottom: "f" }
layers { layer { name: "g" type: "infogain_loss" source: "h" } bottom: "f" bottom: "label" }
layers { layer { name: "l" type: "softmax_loss" } bottom: "f" bottom: "label" }
"""
V1 = """input: "a" input: "b" input_shape { dim: [1, 2] } input_shape { dim: 3 }
layers { name: "d" type: DATA top: "d" include { phase: TRAIN } transform_param { mean_value: 1 }
  data_param { source: "db" scale: 2 mean_file: "m" crop_size: 3 mirror: false } }
layers { name: "w" type: WINDOW_DATA window_data_param { crop_size: 3 context_pad: 1 } }
layers { name: "f" type: INNER_PRODUCT bottom: "d" top: "f" param: "w" blobs_lr: [1, 2]
  weight_decay: [1, 0, 3] blob_share_mode: PERMISSIVE loss_weight: 2 exclude { stage: "s" }
  inner_product_param { num_output: 3 } relu_param { } }
""" + "".join(
    f"layers {{ type: {name} }}\n"
    for name, _ in bvlc.V1LayerParameter.LayerType.items()
    if name not in ("DATA", "IMAGE_DATA", "WINDOW_DATA")  # these are above, with settings
)
V2 = """input: ["a", "b"] input_dim: [1, 2, 3, 4, 5, 6, 7, 8]
layer { type: "BatchNorm" param { lr_mult: 0 } param { name: "v" } param { decay_mult: 1 } }
layer { type: "BatchNorm" param { lr_mult: 0 } }
layer { type: "Data" data_param { scale: 2 } }
"""


def upgraded_by_both(oracle, tool, source, folder, message):
    oracle.tool(tool, source, folder / "theirs")
    run(tool, source, folder / "ours")
    return [read_text_message(folder / name, message()) for name in ("ours", "theirs")]


@pytest.mark.parametrize("text", [V0, V1, V2], ids=["V0", "V1", "V2"])
def test_nets_upgrade_as_in_caffe(oracle, text, tmp_path):
    (tmp_path / "old").write_text(text)
    ours, theirs = upgraded_by_both(
        oracle, "upgrade_net_proto_text", tmp_path / "old", tmp_path, bvlc.NetParameter
    )
    assert ours == theirs
    assert ours.layer[0].type == "Input"


def test_a_solver_upgrades_as_in_caffe(oracle, tmp_path):
    (tmp_path / "old").write_text('net: "n" base_lr: 0.01 solver_type: ADADELTA')
    ours, theirs = upgraded_by_both(
        oracle, "upgrade_solver_proto_text", tmp_path / "old", tmp_path, bvlc.SolverParameter
    )
    assert ours == theirs
    assert ours.type == "AdaDelta"


def test_a_real_v1_model_upgrades_as_in_caffe(oracle, corpus, tmp_path):
    old = corpus / "pl8787+exp_caffe/examples/mnist/lenet_iter_10000"
    oracle.tool("upgrade_net_proto_binary", old, tmp_path / "theirs")
    run("upgrade_net_proto_binary", old, tmp_path / "ours")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize("tool", ["net_proto_text", "net_proto_binary", "solver_proto_text"])
def test_the_upgraders_exit_as_caffes_do(tool, tmp_path):
    bad, out = tmp_path / "bad", tmp_path / "out"
    run(f"upgrade_{tool}", bad, status=1)
    assert "not found" in run(f"upgrade_{tool}", bad, out, status=1).stderr
    bad.write_text("no such field in any message: 1")
    assert str(bad) in run(f"upgrade_{tool}", bad, out, status=2).stderr
    assert not out.exists()


def test_a_file_can_be_upgraded_in_place(tmp_path):
    path = tmp_path / "net"
    path.write_text(V0)
    run("upgrade_net_proto_text", path, path)
    assert "layers" not in path.read_text()
    assert read_net(path) == parse_net(V0)


def test_nets_inside_a_solver_are_upgraded():
    solver = parse_solver(f"train_net_param {{ {V0} }} test_net_param {{ {V1} }}")
    assert (solver.train_net_param, solver.test_net_param[0]) == (parse_net(V0), parse_net(V1))
    assert not solver.HasField("net_param")


def test_c3d_definitions_take_the_later_form():
    source, conv, pool = parse_net(
        """input: "x" input_dim: [1, 3, 16, 8, 8]
        layers { type: CONVOLUTION3D convolution_param { kernel_size: 3 kernel_depth: 2 } }
        layers { type: POOLING3D pooling_param { pool: AVE stride: 2 temporal_stride: 1 } }"""
    ).layer
    assert source.input_param.shape[0].dim == [1, 3, 16, 8, 8]
    assert (conv.type, pool.type) == ("Convolution3D", "Pooling3D")
    assert conv.convolution3d_param == pb.Convolution3DParameter(kernel_size=3, kernel_depth=2)
    assert pool.pooling3d_param == pb.Pooling3DParameter(pool="AVE", stride=2, temporal_stride=1)


def test_settings_that_caffe_would_drop_are_reported(caplog):
    parse_net(V2)
    assert "scale has no effect inside data_param" in caplog.text
    parse_net('layers { layer { name: "r" type: "relu" stride: 2 } }')
    assert "'r' has no use for stride" in caplog.text


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_net, "layer {} layers {}", "mixes `layer`"),
        (parse_net, 'input: "x" input_dim: [1, 2, 3]', "'x' has no complete shape"),
        (parse_net, 'input: ["x", "y"] input_shape { dim: 1 }', "'y' has no complete shape"),
        (parse_net, 'layers { layer { name: "a" type: "cnov" } }', "unknown type 'cnov'"),
        (parse_net, V0.replace('"conv"', '"relu"'), "padding layer 'pad'"),
        (parse_solver, 'type: "SGD" solver_type: SGD', "Keep only `type`"),
    ],
    ids=["mixed", "dims", "shapes", "type", "padding", "solver"],
)
def test_what_cannot_be_upgraded_is_refused(parse, text, expected):
    with pytest.raises(DefinitionError, match=f"^file: .*{expected}"):
        parse(text, "file")
