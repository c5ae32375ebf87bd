import random
import struct

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from recaffe.errors import FileError, ShapeError
from recaffe.formats.caffe import wire
from recaffe.formats.caffe.blobs import blob_to_array, read_blob, write_blob
from recaffe.formats.caffe.prototxt import parse_net
from recaffe.formats.caffe.schema import bvlc, pb
from recaffe.formats.caffe.solver_state import SolverState, read_solver_state, write_solver_state
from recaffe.formats.caffe.weights import read_weights, write_weights

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
SHAPE = pb.BlobProto(shape={"dim": VALUES.shape}).SerializeToString()
EXTRA = {"random": [2**70, 0.1], "positions": {"数据": 7}}
NET = """
layer { name: "x" type: "DummyData" top: "x" top: "y" dummy_data_param {
  shape { dim: [2, 3] } shape { dim: [2, 3] } data_filler { value: 1 } } }
layer { name: "全连接" type: "InnerProduct" bottom: "x" top: "a" param { name: "shared" }
  inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "b" type: "InnerProduct" bottom: "a" top: "b" param { name: "shared" }
  inner_product_param { num_output: 3 } }
layer { name: "scalar" type: "Scale" bottom: "b" top: "c" scale_param { num_axes: 0 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "c" bottom: "y" top: "loss" }
"""
both_formats = pytest.mark.parametrize("hdf5", [False, True], ids=["binary", "HDF5"])


def field(number, *contents):
    return b"".join(wire.sized(number, list(contents)))


def model(blob):
    return field(100, field(1, b"fc"), field(2, b"InnerProduct"), field(7, blob))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def save_small(path, hdf5=False):
    layers = [(pb.LayerParameter(name=name), [VALUES, VALUES[0]], None) for name in "ab"]
    write_weights(path, "net", layers, hdf5)


@pytest.mark.parametrize(
    "blob",
    [
        SHAPE + field(5, VALUES.tobytes()),
        field(5, VALUES[0].tobytes()) + SHAPE + field(5, VALUES[1].tobytes()),
        SHAPE + b"".join(b"\x2d" + struct.pack("<f", value) for value in VALUES.flat),
        SHAPE + field(8, VALUES.astype("<f8").tobytes()),
        SHAPE + b"\x50\x01" + field(12, VALUES.tobytes()),
        SHAPE + b"\x50\x02" + field(12, VALUES.astype("<f2").tobytes()),
        SHAPE + field(11, VALUES.astype("<f2").tobytes()) + field(12, bytes(12)) + b"\x68\x01",
        SHAPE + field(5, VALUES.tobytes()) + field(6, bytes(24)) + field(1, b"stray") + b"\x40\x07",
    ],
    ids=["packed", "split", "unpacked", "double", "raw", "raw half", "OpenCL half", "strays"],
)
def test_every_encoding_of_a_blob(blob, path):
    path.write_bytes(model(blob))
    (stored,) = read_weights(path)[0].blobs
    assert_array_equal(stored.data, VALUES, strict=True)
    assert not stored.legacy
    assert stored.data.flags.aligned and stored.data.flags.writeable


def test_c3d_blobs_have_five_axes(path):
    path.write_bytes(
        model(b"\x08\x01\x10\x01\x18\x01\x20\x02\x28\x03" + field(6, VALUES.tobytes()))
    )
    assert_array_equal(read_weights(path)[0].blobs[0].data, VALUES.reshape(1, 1, 1, 2, 3))


@pytest.mark.parametrize(
    "layer",
    [
        lambda blobs: {"name": "fc", "type": "INNER_PRODUCT", "blobs": blobs},
        lambda blobs: {"layer": {"name": "fc", "type": "innerproduct", "blobs": blobs}},
    ],
    ids=["V1", "V0"],
)
def test_old_models(layer, path):
    blob = {"num": 1, "channels": 1, "height": 2, "width": 3, "data": VALUES.ravel().tolist()}
    path.write_bytes(bvlc.NetParameter(layers=[layer([blob])]).SerializeToString())
    (stored,) = read_weights(path)
    assert (stored.name, stored.type, stored.blobs[0].legacy) == ("fc", "InnerProduct", True)
    assert_array_equal(stored.blobs[0].data, VALUES[None, None])


def test_settings_that_collide_with_bvlcs_are_not_read(path):
    path.write_bytes(field(100, field(1, b"fc"), field(148, b"\xff\xff")))
    assert [layer.name for layer in read_weights(path)] == ["fc"]


def test_the_corpus_reads_as_the_protobuf_library_reads_it(corpus):
    paths = list(corpus.rglob("*.caffemodel"))
    assert len(paths) >= 9
    for path in paths:
        expected = pb.NetParameter.FromString(path.read_bytes()).layer
        for ours, theirs in zip(read_weights(path), expected, strict=True):
            assert (ours.name, ours.type) == (theirs.name, theirs.type)
            for blob, proto in zip(ours.blobs, theirs.blobs, strict=True):
                halves = np.frombuffer(proto.raw_data, "<f2")  # one model is NVCaffe's
                assert_array_equal(blob.data.ravel(), np.array(proto.data or halves, np.float32))


def test_only_bvlcs_fields_are_written(path):
    layer = parse_net(
        'layer { name: "c" engine: "MKL" permute_param { order: 1 } blobs { data: 9 }'
        " convolution_param { num_output: 2 engine: MKLDNN relu: true } }"
    ).layer[0]
    write_weights(path, "net", [(layer, [VALUES.T], [-VALUES.T])])
    values = VALUES.T.ravel()
    blob = {"shape": {"dim": [3, 2]}, "data": values.tolist(), "diff": (-values).tolist()}
    plain = {"name": "c", "convolution_param": {"num_output": 2}, "blobs": [blob]}
    written = bvlc.NetParameter.FromString(path.read_bytes())
    assert written.SerializeToString() == (
        bvlc.NetParameter(name="net", layer=[plain]).SerializeToString()
    )


@both_formats
def test_random_models_round_trip(hdf5, path):
    rng = np.random.default_rng(0)
    names = ["conv1", "conv1/bn", "inception/3x3", "卷积", "0"]
    arrays = {
        name: [rng.normal(size=rng.integers(0, 4, rng.integers(0, 6))) for _ in range(12)]
        for name in names
    }
    layers = [(pb.LayerParameter(name=name), arrays[name], arrays[name]) for name in names]
    write_weights(path, "net", layers, hdf5)
    stored = {layer.name: layer.blobs for layer in read_weights(path)}
    assert stored.keys() == arrays.keys()
    for name in names:
        for blob, array in zip(stored[name], arrays[name], strict=True):
            assert_array_equal(blob.data, np.asarray(array, np.float32), strict=True)


@pytest.mark.parametrize("names", [["a", "a"], [""], ["/a"], ["a", "a/0"]])
def test_names_that_hdf5_cannot_hold_are_refused(names, path):
    with pytest.raises(FileError, match="Rename the layer"):
        write_weights(path, "", [(pb.LayerParameter(name=n), [VALUES], None) for n in names], True)
    assert not path.exists()


@both_formats
def test_real_caffe_and_we_resume_from_each_other(oracle, hdf5, tmp_path, monkeypatch):
    def train(solver_file, state, steps):
        import caffe

        solver = caffe.get_solver(solver_file)
        if state:
            solver.restore(state)
        solver.step(steps)
        solver.snapshot()
        return {name: [blob.data for blob in blobs] for name, blobs in solver.net.params.items()}

    monkeypatch.chdir(tmp_path)
    ending = ".h5" * hdf5
    (tmp_path / "solver").write_bytes(
        f"""net_param {{ {NET} }} type: "Adam" base_lr: 0.1 momentum: 0.9 snapshot_prefix: "real"
        lr_policy: "multistep" stepvalue: 1 gamma: 0.5 snapshot_diff: true random_seed: 1
        snapshot_format: {"HDF5" if hdf5 else "BINARYPROTO"}""".encode()
    )
    trained = oracle.call(train, "solver", None, 3)
    state = read_solver_state(f"real_iter_3.solverstate{ending}")
    assert (state.iteration, state.current_step, state.extra) == (3, 1, {})
    assert state.learned_net == f"real_iter_3.caffemodel{ending}"
    assert [array.shape for array in state.history] == [(3, 3), (3,), (3,), ()] * 2
    stored = {layer.name: layer for layer in read_weights(state.learned_net) if layer.blobs}
    assert stored.keys() == trained.keys()
    assert stored["b"].positions == ([1] if hdf5 else None)
    for name, layer in stored.items():
        for position, blob in zip(layer.positions or range(9), layer.blobs, strict=False):
            assert_array_equal(blob.data, trained[name][position], strict=True)

    state.learned_net, state.extra = f"我们.caffemodel{ending}", EXTRA
    layers = [(layer, trained.get(layer.name, []), None) for layer in parse_net(NET).layer]
    write_weights(state.learned_net, "net", layers, hdf5)
    write_solver_state(f"ours.solverstate{ending}", state, hdf5)
    from_ours = oracle.call(train, "solver", f"ours.solverstate{ending}", 2)
    np.testing.assert_equal(from_ours, oracle.call(train, "solver", None, 5))


@both_formats
def test_a_solver_state_round_trips_and_holds_no_time(hdf5, path):
    history = [np.full(2, index, np.float32) for index in range(12)]
    state = SolverState(7, "快照/w.caffemodel", 2, history, EXTRA)
    write_solver_state(path, state, hdf5)
    np.testing.assert_equal(vars(read_solver_state(path)), vars(state))
    if hdf5:
        with h5py.File(path) as file:
            assert h5py.h5g.get_objinfo(file.id, b"history/0").mtime == 0


def test_extra_state_from_a_later_release_is_set_aside(path, caplog):
    extra = b'{"version": 2, "extra": {"a": 1}}'
    path.write_bytes(pb.SolverState(iter=1, learned_net="w", extra=extra).SerializeToString())
    assert read_solver_state(path).extra == {}
    assert "newer recaffe" in caplog.text
    path.write_bytes(pb.SolverState(iter=1, learned_net="w", extra=b"{").SerializeToString())
    with pytest.raises(FileError, match="damaged"):
        read_solver_state(path)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_binaryproto_is_what_the_library_would_write(legacy, path):
    write_blob(path, VALUES, legacy)
    sizes = {"num": 1, "channels": 1, "height": 2, "width": 3}
    proto = bvlc.BlobProto(data=VALUES.flat, **(sizes if legacy else {"shape": {"dim": [2, 3]}}))
    assert path.read_bytes() == proto.SerializeToString()
    for array in read_blob(path), blob_to_array(proto):
        assert_array_equal(array, VALUES[None, None] if legacy else VALUES, strict=True)
    with pytest.raises(ShapeError):
        write_blob(path, np.zeros((1,) * 5), legacy=True)


@both_formats
def test_one_kind_of_file_given_for_another(hdf5, path):
    save_small(path, hdf5)
    with pytest.raises(FileError, match=r"this is a weights file.*--weights"):
        read_solver_state(path)
    with pytest.raises(FileError, match="HDF5 file" if hdf5 else "this is a weights file"):
        read_blob(path)
    write_solver_state(path, SolverState(0, "w", 0, [VALUES]), hdf5)
    with pytest.raises(FileError, match=r"this is a solver state.*--snapshot"):
        read_weights(path)
    write_blob(path, VALUES, legacy=hdf5)
    with pytest.raises(FileError, match="this is a binaryproto"):
        read_weights(path)


@pytest.mark.parametrize("read", [read_weights, read_solver_state, read_blob])
@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (None, "not found"),
        (b"", "it is empty"),
        (NET.encode(), "it is text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04\x14\x00", "archive"),
        (bytes(100), "damaged"),
    ],
    ids=["missing", "empty", "text", "LFS", "HTML", "zip", "zeros"],
)
def test_other_files_are_named_for_what_they_are(read, contents, expected, path):
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(FileError, match=expected):
        read(path)


def test_a_blob_must_fill_its_shape(path):
    path.write_bytes(model(SHAPE + field(5, bytes(20))))
    with pytest.raises(FileError, match=r"layer 'fc', a blob of shape \(2, 3\) holds 5 values"):
        read_weights(path)


def test_every_cut_is_reported_except_between_layers(path):
    save_small(path)
    whole, accepted = path.read_bytes(), []
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        try:
            accepted.append([layer.name for layer in read_weights(path)])
        except FileError as error:
            assert "truncated" in str(error) or "no layers" in str(error)
    assert accepted == [["a"]]


@both_formats
def test_a_cut_state_is_reported(hdf5, path):
    write_solver_state(path, SolverState(1, "w", 0, [VALUES]), hdf5)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FileError, match="truncated"):
        read_solver_state(path)


def test_damage_raises_nothing_but_our_error(path):
    save_small(path)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            read_weights(path)
        except FileError:
            refused += 1
    assert refused > 300
