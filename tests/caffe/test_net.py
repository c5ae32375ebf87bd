"""pycaffe's names, and Net's structure, calls and mistakes."""

import base64
import copy
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from bs4 import BeautifulSoup

import caffe
from recaffe.errors import DefinitionError, FileError, RecaffeError, ShapeError, UsageError
from tests.support.numbers import assert_close
from tests.support.pycaffe import build, conv, fc, given, in_place, layer, noise, write

NAMES = {
    "caffe": """Net Layer SGDSolver NesterovSolver AdaGradSolver RMSPropSolver AdaDeltaSolver
        AdamSolver get_solver NCCL Timer TRAIN TEST set_mode_cpu set_mode_gpu set_device
        set_random_seed init_log log layer_type_list solver_count set_solver_count solver_rank
        set_solver_rank set_multiprocess has_nccl __version__ Classifier Detector io layers params
        NetSpec to_proto proto""",
    "net": """blobs params layers layer_dict inputs outputs top_names bottom_names blob_loss_weights
        forward backward forward_all forward_backward_all reshape clear_param_diffs copy_from
        share_with save save_hdf5 load_hdf5 set_input_arrays before_forward after_forward
        before_backward after_backward _layer_names _blob_names _forward _backward""",
    "net.blobs['data']": "data diff shape count num channels height width reshape",
    "net.layers[1]": "type blobs setup reshape",
    "net.layers[1].blobs": "add_blob",
    "solver": """net test_nets iter step solve restore snapshot share_weights add_callback param
        apply_update lr""",
    "caffe.Timer": "start stop ms",
    "caffe.io": """blobproto_to_array array_to_blobproto arraylist_to_blobprotovector_str
        blobprotovector_str_to_arraylist array_to_datum datum_to_array load_image resize_image
        oversample Transformer""",
    "caffe.draw": """get_pooling_types_dict get_edge_label get_layer_label get_layer_lr_mult
        choose_color_by_layertype get_pydot_graph draw_net draw_net_to_file""",
    "caffe.Classifier": "predict",
    "caffe.Detector": "detect_windows detect_selective_search crop configure_crop",
    "caffe.coord_map": """coord_map coord_map_from_to crop compose inverse conv_params crop_params
        UndefinedMapException AxisMismatchException""",
    "caffe.proto": "caffe_pb2",
}
BRANCHED = (
    given("data", 2, 3, 4, 4),
    conv("c", "data"),
    in_place("ReLU", "r", "c"),
    fc("a", "c", settings="loss_weight: 0.5"),
    fc("b", "c"),
    layer("Eltwise", "sum", "a b"),
    layer("Softmax", "prob", "sum"),
)
SMALL = "force_backward: true\n", given("data", 4, 5), fc("f", "data"), layer("TanH", "t", "f")


def test_every_name_is_there(tmp_path, device):
    path = write(tmp_path, *BRANCHED).as_posix()
    settings = write(tmp_path, f'net: "{path}" base_lr: 1 lr_policy: "fixed"', name="solver")
    scope = {"caffe": caffe, "net": caffe.Net(path, 1), "solver": caffe.get_solver(settings)}
    for owner, names in NAMES.items():
        assert [name for name in names.split() if not hasattr(eval(owner, scope), name)] == []
    assert set(NAMES["caffe"].split()) <= set(dir(caffe))


def test_real_caffe_has_no_public_name_or_layer_that_we_lack(oracle, tmp_path):
    def names(path):
        net = caffe.Net(str(path), caffe.TEST)
        owners = caffe, net, net.blobs["data"], net.layers[1], caffe.SGDSolver, caffe.NetSpec
        public = [{n for n in dir(owner) if not n.startswith("_")} for owner in owners]
        return [*public, set(caffe.layer_type_list())]

    path = write(tmp_path, *BRANCHED)
    lacking = [
        theirs - ours for theirs, ours in zip(oracle.call(names, path), names(path), strict=True)
    ]
    # Submodules load on first use, and a solver's nets are set on the instance.
    assert all(hasattr(caffe, name) for name in lacking[0])
    assert set().union(*lacking[1:]) <= {"net", "test_nets"}


def test_the_private_names_that_scripts_use_are_caffes(oracle, tmp_path):
    def private(path):
        from caffe._caffe import Blob, Net

        net = Net(str(path).encode(), caffe.TEST)
        layers = range(len(net.layers))
        return [
            [list(ids) for ids in (net._inputs, net._outputs, net._blob_loss_weights)],
            [[list(net._bottom_ids(i)), list(net._top_ids(i))] for i in layers],
            [isinstance(net._blobs[i], Blob) and net._blobs[i].count for i in net._outputs],
        ]

    path = write(tmp_path, *BRANCHED)
    assert private(path) == oracle.call(private, path)


def test_paths_may_be_bytes(tmp_path):
    first = build(tmp_path, *SMALL, device="reference")
    definition, weights = os.fsencode(first._net.origin), os.fsencode(tmp_path / "weights")
    first.save(weights)
    second = caffe.Net(definition, weights, caffe.TEST, device="reference")
    assert np.array_equal(second.params["f"][0].data, first.params["f"][0].data)


def test_the_structure_is_caffes(oracle, tmp_path):
    def structure(path):
        net = caffe.Net(str(path), caffe.TRAIN)
        return {
            "layers": [(n, each.type, len(each.blobs)) for n, each in net.layer_dict.items()],
            "names": [list(net._layer_names), list(net._blob_names), net.inputs, net.outputs],
            "wires": [(list(net.bottom_names[n]), list(net.top_names[n])) for n in net.layer_dict],
            "blobs": [
                (n, tuple(b.shape), b.count, b.num, b.channels, b.height, b.width)
                for n, b in net.blobs.items()
            ],
            "params": [(n, [tuple(b.shape) for b in blobs]) for n, blobs in net.params.items()],
            "weights": list(net.blob_loss_weights.items()),
        }

    path = write(tmp_path, *BRANCHED)
    assert structure(path) == oracle.call(structure, path)


def test_the_calls_return_what_caffes_do(oracle, tmp_path, device):
    def calls(path, weights, x, g):
        net = caffe.Net(str(path), str(weights), caffe.TEST)
        results = []
        for call in (
            lambda: net.forward(blobs=["f"], data=x[:4]),
            lambda: net.forward(start="f", end="f"),
            lambda: net.forward(data=x[:4, :1]),
            lambda: net.backward(diffs=["f"], t=g[:4]),
            lambda: net.backward(start="t", end="t"),
            lambda: net.forward_all(blobs=["f"], data=x),
            lambda: {"loss": np.array(net._forward(0, 2))},
        ):
            results.append({name: array.copy() for name, array in call().items()})
        return results

    build(tmp_path, *SMALL).save(tmp_path / "weights")
    arguments = tmp_path / "net.prototxt", tmp_path / "weights", noise((10, 5)), noise((10, 3), 1)
    for ours, theirs in zip(calls(*arguments), oracle.call(calls, *arguments), strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_close(ours[name], theirs[name], what=name)


def test_forward_backward_all_drops_its_padding(tmp_path, device):
    net, x, g = build(tmp_path, *SMALL), noise((10, 5)), noise((10, 3), 1)
    weights, biases = (blob.data for blob in net.params["f"])
    data, diffs = net.forward_backward_all(data=x, t=g)
    y = np.tanh(x @ weights.T + biases)
    assert_close(data["t"], y)
    assert_close(diffs["data"], (g * (1 - y * y)) @ weights)


def test_levels_and_stages_select_layers(tmp_path):
    parts = (
        given("data", 1, 2),
        fc("deep", "data", settings="include { min_level: 2 }"),
        fc("staged", "data", settings='include { stage: "val" }'),
    )
    assert list(build(tmp_path, *parts).params) == []
    assert list(build(tmp_path, *parts, level=2).params) == ["deep"]
    assert list(build(tmp_path, *parts, stages=["val"]).params) == ["staged"]


@pytest.mark.parametrize(("save", "load"), [("save", "copy_from"), ("save_hdf5", "load_hdf5")])
def test_weights_go_through_real_caffe_and_back(oracle, tmp_path, save, load):
    def double(path, file, save, load):
        net = caffe.Net(path, caffe.TEST)
        getattr(net, load)(file)
        net.params["c"][0].data[...] *= 2
        getattr(net, save)(file)

    net, file = build(tmp_path, *BRANCHED), tmp_path / "权重 file"
    before = net.params["c"][0].data.copy()
    getattr(net, save)(file)
    oracle.call(double, tmp_path / "net.prototxt", file, save, load)
    getattr(net, load)(file)
    assert np.array_equal(net.params["c"][0].data, 2 * before)


def test_share_with_is_live_in_both_directions(tmp_path, device):
    first, second, x = build(tmp_path, *SMALL), build(tmp_path, *SMALL), noise((4, 5))
    second.forward(data=x)
    second.share_with(first)
    for editor, reader, value in ((first, second, 0.25), (second, first, -0.5)):
        editor.params["f"][0].data[...] = 0
        editor.params["f"][1].data[...] = value
        assert_close(reader.forward(data=x)["t"], np.full((4, 3), np.tanh(value)))


def test_callbacks_come_around_each_layer_and_may_edit(tmp_path, device):
    net, events = build(tmp_path, *SMALL), []
    for event in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, event)(lambda index, event=event: events.append(f"{event[0]}{index}"))
    net.after_forward(lambda index: net.blobs["f"].data.fill(1) if index == 1 else None)
    assert_close(net.forward()["t"], np.full((4, 3), np.tanh(1)))
    net.backward()
    assert " ".join(events) == "b0 a0 b1 a1 b2 a2 b2 a2 b1 a1 b0 a0"


def test_set_input_arrays_feeds_whole_batches(tmp_path, device):
    settings = "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 3 }"
    net = build(tmp_path, layer("MemoryData", "memory", "", "data label", settings))
    data = noise((4, 1, 1, 3))
    net.set_input_arrays(data, np.arange(4, dtype=np.float32))
    assert [net.forward()["label"].ravel().tolist() for _ in "abc"] == [[0, 1], [2, 3], [0, 1]]
    with pytest.raises(RuntimeError, match="multiple of batch size"):
        net.set_input_arrays(data[:3], np.zeros(3, np.float32))


def test_a_net_remembers_its_device_and_can_move(tmp_path, device, monkeypatch):
    net = build(tmp_path, *BRANCHED)
    expected = net.forward(data=noise((2, 3, 4, 4)))["prob"].copy()
    monkeypatch.setenv("RECAFFE_DEVICE", "reference")
    caffe.set_mode_cpu()
    assert net.device == device
    inner = net.to("reference").blobs["sum"].data
    assert_close(np.exp(inner) / np.exp(inner).sum(1, keepdims=True), expected)
    assert_close(net.to(device).forward()["prob"], expected)


def test_the_seed_decides_the_fillers(tmp_path):
    def weights(seed):
        caffe.set_random_seed(seed)
        return caffe.Net(write(tmp_path, *SMALL), caffe.TRAIN).params["f"][0].data

    assert np.array_equal(weights(1), weights(1))
    assert not np.array_equal(weights(1), weights(2))


def test_the_timer_stops_when_read(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([1.0, 1.25]).__next__)
    timer = caffe.Timer()
    timer.start()
    readings = timer.ms, timer.ms
    monkeypatch.undo()
    assert readings == (250, 250)


def test_import_caffe_loads_nothing_heavy_and_logs_as_glog():
    script = (
        "import sys, caffe; caffe.log('hello');"
        "print(*{'numpy', 'google.protobuf', 'llvmlite', 'h5py', 'PIL', 'rich'} & {*sys.modules})"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert set(done.stdout.split()) <= {"numpy"}
    assert done.stderr.startswith("I") and done.stderr.endswith("] hello\n")


def test_repr_says_what_goes_in_and_out(tmp_path, device):
    assert repr(build(tmp_path, 'name: "tiny"', *SMALL)) == (
        f"<Net 'tiny' (TEST, {device}): data (4, 5) -> t (4, 3); 3 layers, 18 weights>"
    )


def test_a_notebook_shows_names_as_text(tmp_path, monkeypatch):
    name = "<script>alert(1)</script>"
    net = build(tmp_path, f'name: "{name}"', given("data", 1, 2), fc(name, "data"))
    monkeypatch.setattr("shutil.which", lambda program: None)
    page = BeautifulSoup(net._repr_html_(), "html.parser")
    assert not page.find("script") and not page.find("img")
    assert [cell.text for cell in page.find_all("td")][-4::3] == [name, "(3, 2), (3,)"]
    assert "Graphviz" in page.text


def test_a_notebook_draws_the_net(tmp_path, require):
    require(shutil.which("dot"), "Graphviz is not installed")
    source = BeautifulSoup(build(tmp_path, *BRANCHED)._repr_html_(), "html.parser").img["src"]
    drawing = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
    assert {"prob", "(Eltwise)"} <= {text.strip() for text in drawing.itertext()}


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda net: net.forward(start="nope"), ValueError, "no layer 'nope'"),
        (lambda net: net.forward(f=noise((4, 3))), UsageError, r"inputs are \['data'\]"),
        (lambda net: net.forward(data=noise((3, 5))), UsageError, "reshape the blob first"),
        (lambda net: net.forward(data=noise((4, 6))), ValueError, r"\(4, ?6\)"),
        (lambda net: net.forward(data=noise((4, 6))), ShapeError, r"data .* blob is \(4, 5\)"),
        (lambda net: net.backward(t=noise((4, 4))), ShapeError, r"t is given as \(4, 4\)"),
        (lambda net: net.forward(noise((4, 5))), UsageError, r"as in \(data=array\)"),
        (lambda net: net.backward(["date"]), UsageError, "did you mean 'data'\\?$"),
        (lambda net: net.forward(end="ff"), UsageError, "did you mean 'f'"),
        (lambda net: caffe.Net(net._net.origin, 1, "file"), UsageError, "weights=file"),
        (copy.deepcopy, TypeError, "cannot be pickled or copied"),
        (lambda net: net.forward(["tt"]), KeyError, "tt"),
        (lambda net: net.backward(f=noise((4, 3))), UsageError, r"outputs are \['t'\]"),
        (lambda net: net.copy_from("gone.caffemodel"), FileError, "gone.caffemodel.*not found"),
        (lambda net: net.blobs["data"].reshape(-1, 5), ShapeError, "sizes are 0 or more"),
        (lambda net: net.blobs["data"].reshape(1 << 20, 1 << 20), ShapeError, "GiB"),
        (lambda net: net._forward(0, 9), UsageError, "not among"),
        (lambda net: net.set_input_arrays(noise(1), noise(1)), UsageError, "MemoryData"),
        (lambda net: net.to("tpu"), RecaffeError, "no device called"),
        (lambda net: caffe.Net("gone.prototxt", 1), RuntimeError, "gone.prototxt.*not found"),
        (lambda net: caffe.get_solver("gone.prototxt"), RuntimeError, "gone.prototxt.*not found"),
        (lambda net: caffe.Net(net._net.origin, "TEST"), UsageError, "caffe.TEST"),
        (lambda net: caffe.Net(net._net.origin, "weights"), UsageError, "caffe.TEST"),
    ],
)
def test_a_mistake_is_explained_and_harms_nothing(tmp_path, mistake, kind, message):
    net = build(tmp_path, *SMALL, device="reference")
    expected = net.forward(data=noise((4, 5)))["t"].copy()
    with pytest.raises(kind, match=message):
        mistake(net)
    assert np.array_equal(net.forward()["t"], expected)


def test_a_net_survives_a_size_that_it_cannot_take(tmp_path, device):
    net = build(tmp_path, *SMALL)
    expected = net.forward(data=noise((4, 5)))["t"].copy()
    net.blobs["data"].reshape(4, 6)
    with pytest.raises(ShapeError, match=r"net\.prototxt: layer 'f'"):
        net.forward()
    net.blobs["data"].reshape(4, 5)
    assert np.array_equal(net.forward(data=noise((4, 5)))["t"], expected)


def test_legacy_sizes_refuse_five_axes(tmp_path):
    with pytest.raises(DefinitionError, match="use shape"):
        build(tmp_path, given("data", 1, 1, 2, 2, 2)).blobs["data"].height  # noqa: B018


def test_layers_of_one_name_get_their_own_weights(tmp_path, caplog):
    twin = fc("twin", "data").replace('top: "twin"', 'top: "other"')
    net = build(tmp_path, given("data", 1, 2), fc("twin", "data"), twin)
    assert "2 layers are called 'twin'" in caplog.text
    net.save(tmp_path / "weights")
    again = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=tmp_path / "weights")
    for ours, theirs in zip(net.layers[-2:], again.layers[-2:], strict=True):
        assert np.array_equal(ours.blobs[0].data, theirs.blobs[0].data)


def test_loading_reports_what_did_not_match(tmp_path, caplog):
    weights = tmp_path / "weights"
    build(tmp_path, given("data", 1, 2), fc("a", "data")).save(weights)
    build(tmp_path, given("data", 1, 2), fc("a", "data"), fc("new", "a"), weights=weights)
    assert "no weights for 'new'" in caplog.text
    with pytest.raises(FileError, match="the net has 'b' and the file has 'a'"):
        build(tmp_path, given("data", 1, 2), fc("b", "data"), weights=weights)
    with pytest.raises(ShapeError, match=r"\(3, 2\) in the file but \(4, 2\).*rename"):
        build(tmp_path, given("data", 1, 2), fc("a", "data", 4), weights=weights)


def test_weights_of_zero_are_warned_of_unless_loaded(tmp_path, caplog):
    bare = layer("InnerProduct", "f", "data", None, "inner_product_param { num_output: 3 }")
    build(tmp_path, given("data", 1, 2), fc("f", "data")).save(tmp_path / "weights")
    keywords = {"device": "reference"}
    build(tmp_path, given("data", 1, 2), bare, weights=tmp_path / "weights", **keywords).forward()
    assert "weight_filler" not in caplog.text
    build(tmp_path, given("data", 1, 2), bare, **keywords).forward()
    assert "weight_filler" in caplog.text


def test_a_solver_class_that_contradicts_its_file_warns(tmp_path, caplog):
    path = write(tmp_path, *BRANCHED).as_posix()
    text = f'net: "{path}" base_lr: 1 lr_policy: "fixed" type: "Adam" momentum: 0.9'
    settings = write(tmp_path, text, name="solver")
    assert type(caffe.get_solver(settings)) is caffe.AdamSolver
    assert "asks for Adam" not in caplog.text
    assert caffe.SGDSolver(settings).param.type == "SGD"
    assert "asks for Adam" in caplog.text


def test_a_test_net_shares_weights_before_any_test(tmp_path, device):
    path = write(tmp_path, *BRANCHED).as_posix()
    text = f'net: "{path}" base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 9'
    solver, x = caffe.get_solver(write(tmp_path, text, name="solver")), noise((2, 3, 4, 4))
    assert_close(solver.test_nets[0].forward(data=x)["prob"], solver.net.forward(data=x)["prob"])
