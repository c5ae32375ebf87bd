"""The data layers, against real Caffe."""

import itertools
import json

import h5py
import numpy as np
import pytest

from recaffe.data import datum
from recaffe.errors import DataError, DefinitionError, FileError, RecaffeError, ShapeError
from recaffe.formats.caffe.blobs import write_blob
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from recaffe.vision.decode import encode
from recaffe.vision.resize import resize
from tests.support.datasets import (
    noise,
    picture,
    write_database,
    write_values,
)
from tests.support.numbers import assert_close

IMAGES = noise(5, 3, 9, 12)
MEAN = noise(1, 3, 9, 12, seed=1).astype(np.float32)
LMDB = 'data_param { source: "db" batch_size: 3 backend: LMDB }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_blob("mean.bp", MEAN, legacy=True)
    return tmp_path


def build(kind, settings, phase=pb.TEST, tops="data label", more="", **options):
    tops = " ".join(f'top: "{top}"' for top in tops.split())
    with open("net.prototxt", "w") as file:
        file.write(f'layer {{ name: "in" type: "{kind}" {tops} {settings} }} {more}')
    return Net("net.prototxt", phase, seed=np.random.SeedSequence(1), **options)


def batches(net, count=1):
    results = []
    for _ in range(count):
        net.forward()
        results.append({name: b.data_memory.copy(b.shape) for name, b in net.blobs.items()})
    return results


def caffes_batches(count):
    net = caffe.Net("net.prototxt", caffe.TEST)  # noqa: F821
    return [{name: top.copy() for name, top in net.forward().items()} for _ in range(count)]


def compare(oracle, net, count=3, levels=None):
    for ours, theirs in zip(batches(net, count), oracle.call(caffes_batches, count), strict=True):
        assert ours.keys() == theirs.keys()
        for name, expected in theirs.items():
            tolerance = levels / np.abs(expected).max() if levels and name == "data" else 1e-6
            assert_close(ours[name], expected, tolerance * 1.001, name)


@pytest.mark.parametrize(
    "transform",
    [
        "",
        "scale: 0.00390625",
        "crop_size: 6 mean_value: 100 scale: 2",
        "mean_value: 1 mean_value: 20 mean_value: 30.5",
        'crop_size: 4 mean_file: "mean.bp" scale: 0.5',
    ],
)
def test_data_transforms(oracle, device, transform):
    write_database("db", IMAGES)
    compare(oracle, build("Data", f"{LMDB} transform_param {{ {transform} }}"))


def test_leveldb_of_floats_without_labels(oracle, device):
    write_database("db", IMAGES / np.float32(7), backend="leveldb")
    settings = 'data_param { source: "db" batch_size: 7 } transform_param { crop_size: 8 }'
    compare(oracle, build("Data", settings, tops="data"))


@pytest.mark.parametrize(("force", "levels"), [("", 0), ("force_color", 0), ("force_gray", 1)])
def test_encoded_records(oracle, force, levels):
    images = [image[: 1 if force and index % 2 else 3] for index, image in enumerate(IMAGES)]
    write_values("db", [datum.pack_file(encode(x, "png"), i) for i, x in enumerate(images)])
    transform = f"transform_param {{ {force}: true }}" if force else ""
    compare(oracle, build("Data", f"{LMDB} {transform}"), levels=levels)


@pytest.mark.parametrize(("batch_size", "transform"), [(1, ""), (2, "crop_size: 6")])
def test_records_of_mixed_sizes(oracle, device, batch_size, transform):
    sizes = [(9, 12), (9, 12), (9, 12), (7, 15), (11, 6)]
    write_database("db", [noise(3, *size, seed=seed) for seed, size in enumerate(sizes)])
    settings = f"{LMDB.replace('3', str(batch_size))} transform_param {{ {transform} }}"
    compare(oracle, build("Data", settings), count=6)


def windows_of(image, side):
    """Every crop of an image, plain and mirrored, by (top, left, flip)."""
    tops, lefts = (range(size - side + 1) for size in image.shape[1:])
    return {
        (y, x, flip): image[:, y : y + side, x : x + side][..., :: -1 if flip else 1]
        for y, x, flip in itertools.product(tops, lefts, (0, 1))
    }


def places_seen(net, images, side, tolerance=1e-4):
    seen = set()
    for batch in batches(net, 12):
        for crop, label in zip(batch["data"], batch["label"], strict=True):
            windows = windows_of(images[int(label)], side).items()
            (place,) = (at for at, window in windows if np.abs(window - crop).max() <= tolerance)
            seen.add(place)
    return seen


@pytest.mark.parametrize(
    ("phase", "corners"), [(pb.TRAIN, (range(2), range(5))), (pb.TEST, ([0], [2]))]
)
def test_the_mean_is_cropped_and_mirrored_with_its_image(device, phase, corners):
    write_database("db", IMAGES)
    transform = 'transform_param { crop_size: 8 mirror: true mean_file: "mean.bp" scale: 2 }'
    net = build("Data", f"{LMDB.replace('3', '16')} {transform}", phase)
    assert places_seen(net, (IMAGES - MEAN) * 2, 8) == set(itertools.product(*corners, (0, 1)))


def test_random_crops_of_mixed_sizes_cover_each_image(device):
    images = [noise(1, 4, 4), noise(1, 3, 7, seed=1), noise(1, 4, 4, seed=2)]
    write_database("db", images)
    settings = f"{LMDB.replace('3', '16')} transform_param {{ crop_size: 3 mirror: true }}"
    seen = places_seen(build("Data", settings, pb.TRAIN), images, 3)
    assert seen == {*windows_of(images[0], 3), *windows_of(images[1], 3)}


@pytest.mark.parametrize("size", [(20, 31), (5, 7), (9, 30), (14, 4)])
@pytest.mark.parametrize("mixed", [False, True])
def test_resizing(device, size, mixed):
    images = [IMAGES[0], noise(3, 6, 6) if mixed else IMAGES[1], IMAGES[2]]
    write_database("db", images)
    transform = f'resize_height: {size[0]} resize_width: {size[1]} mean_file: "mean.bp"'
    (batch,) = batches(build("Data", f"{LMDB} transform_param {{ {transform} }}"))
    expected = np.stack([resize(image, *size) for image in images]) - resize(MEAN, *size)
    assert_close(batch["data"], expected, 1.001 / np.abs(expected).max())
    assert np.abs(batch["data"] - expected).mean() < 0.05  # Only exact halves may round apart.


def test_resizing_comes_before_random_crops(device):
    write_database("db", IMAGES)
    transform = "resize_height: 13 resize_width: 14 crop_size: 12 mirror: true"
    net = build("Data", f"{LMDB.replace('3', '8')} transform_param {{ {transform} }}", pb.TRAIN)
    assert len(places_seen(net, resize(IMAGES, 13, 14), 12, tolerance=1)) == 2 * 3 * 2


def test_a_net_resumes_its_data_and_shares_only_training_data():
    write_database("db", IMAGES)
    settings = 'data_param { source: "db" batch_size: 2 shuffle: true rand_skip: 4 }'
    settings += " transform_param { crop_size: 4 mirror: true }"
    first, second = (build("Data", settings, pb.TRAIN) for _ in range(2))
    batches(first, 3)
    second.seek(json.loads(json.dumps(first.position())))
    np.testing.assert_equal(batches(second, 4), batches(first, 4))
    for phase, expected in ((pb.TRAIN, [1, 3, 0]), (pb.TEST, [0, 1, 2])):
        (batch,) = batches(build("Data", LMDB, phase, rank=1, world=2))
        assert batch["label"].tolist() == expected


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        ("crop_size: 10", DataError, "db, record 0.* is 3x9x12, but the crop of 10x10"),
        ('mean_file: "small.bp"', ShapeError, "small.bp is 3x4x4, but db, record 0.* is 3x9x12"),
        ('mean_file: "absent.bp"', FileError, "absent.bp: mean file not found"),
        ('mean_file: "mean.bp" mean_value: 1', DefinitionError, "not both"),
        ("mean_value: 1 mean_value: 2", DefinitionError, "2 times.*3 channel"),
        ("resize_height: 8", DefinitionError, "both resize_height and resize_width"),
        ("force_color: true force_gray: true", DefinitionError, "not both"),
    ],
)
def test_bad_transforms(transform, error, message):
    write_database("db", IMAGES)
    write_blob("small.bp", np.zeros((1, 3, 4, 4)), legacy=True)
    with pytest.raises(error, match=f"net.prototxt.*'in'.*{message}"):
        build("Data", f"{LMDB} transform_param {{ {transform} }}")


def write_pictures(folder):
    (folder / "root").mkdir()
    for index in range(3):
        picture(30 + index, 40, seed=index).save(f"root/{index}.png")


@pytest.mark.parametrize(
    ("settings", "transform", "levels"),
    [
        ("batch_size: 1", "", 0),
        ("batch_size: 4 is_color: false", "crop_size: 20", 1),
        ("batch_size: 2 new_height: 9 new_width: 12", 'mean_file: "mean.bp"', 1),
    ],
)
def test_image_data(oracle, folder, settings, transform, levels):
    write_pictures(folder)
    (folder / "list").write_text("0.png 5\n1.png 6\n2.png 7\n")
    settings = f'image_data_param {{ source: "list" root_folder: "root/" {settings} }}'
    net = build("ImageData", f"{settings} transform_param {{ {transform} }}")
    compare(oracle, net, levels=levels)


def test_image_data_checks_its_list_at_the_start(folder, caplog):
    write_pictures(folder)
    (folder / "list").write_text("0.png 0\n1.png 0\n8.png 1\n9.png 1\n")
    with pytest.raises(FileError, match=r"list:3: root.8.png: image not found \(2 of 4"):
        build("ImageData", 'image_data_param { source: "list" root_folder: "root" }', pb.TRAIN)
    assert "sorted by class" in caplog.text


HDF5 = 'hdf5_data_param { source: "list" batch_size: 4 }'


def write_hdf5(folder, *files):
    for index, datasets in enumerate(files):
        with h5py.File(f"{index}.h5", "w") as file:
            for name, array in datasets.items():
                file.create_dataset(name, data=array, compression="gzip" if index else None)
    (folder / "list").write_text("".join(f"{index}.h5\r\n" for index in range(len(files))))


def test_hdf5_data(oracle, folder):
    first = {"x": noise(3, 2, 1, 3, 2) / 3, "y": np.arange(3), "z": noise(3, 2)}
    second = {"x": noise(6, 2, 1, 3, 2), "y": np.arange(6.0), "z": noise(6, 2).astype(">f4")}
    write_hdf5(folder, first, second)
    compare(oracle, build("HDF5Data", HDF5, tops="z x y"), count=5)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"data": noise(2, 5), "label": noise(2)}, r"\(3,\) in 0.h5, but \(5,\) in 1.h5"),
        ({"data": noise(2, 3), "labels": noise(2)}, "1.h5 has no dataset 'label', only.*labels"),
        ({"data": noise(2, 3), "label": noise(1, 2)}, r"1.h5.*\(2, 3\).*\(1, 2\)"),
        ({"data": noise(2, 3), "label": [b"cat", b"dog"]}, "'label' is not rows of numbers"),
    ],
)
def test_hdf5_files_are_checked_at_the_start(folder, second, message):
    write_hdf5(folder, {"data": noise(4, 3), "label": noise(4)}, second)
    with pytest.raises(DataError, match=message):
        build("HDF5Data", HDF5)


def test_hdf5_mistakes(folder):
    write_hdf5(folder, {"data": noise(4, 3), "label": noise(4)})
    with pytest.raises(DefinitionError, match="no transform_param"):
        build("HDF5Data", HDF5 + " transform_param { scale: 2 }")
    with pytest.raises(FileError, match="is an HDF5 file, but source names a text file"):
        build("HDF5Data", HDF5.replace("list", "0.h5"))
    (folder / "0.h5").write_bytes((folder / "0.h5").read_bytes()[:900])
    with pytest.raises(FileError, match=r"0\.h5: cannot read it as HDF5"):
        build("HDF5Data", HDF5)


def test_hdf5_output_begins_as_caffes_and_appends(oracle, device, folder):
    def saved():
        with h5py.File("out.h5") as file:
            return {name: file[name][...] for name in file}

    write_hdf5(folder, {"data": noise(12, 3), "label": np.arange(12)})
    output = 'layer { name: "out" type: "HDF5Output" bottom: "data" bottom: "label" '
    output += 'hdf5_output_param { file_name: "out.h5" } }'
    net = build("HDF5Data", HDF5, more=output)
    oracle.call(caffes_batches, 1)
    expected = saved()
    net.forward()
    for name, array in saved().items():
        assert_close(array, expected.pop(name), 0)
    assert not expected
    position = net.position()
    net.forward()
    resumed = build("HDF5Data", HDF5, more=output)
    resumed.seek(position)
    batches(resumed, 2)
    assert saved()["label"].ravel().tolist() == list(range(12))


def test_memory_data(oracle, device):
    def caffes(data, labels):
        net = caffe.Net("net.prototxt", caffe.TEST)  # noqa: F821
        before = net.blobs["label"].data.shape
        net.set_input_arrays(data, labels)
        return before, [{k: v.copy() for k, v in net.forward().items()} for _ in range(3)]

    net = build("MemoryData", "memory_data_param { batch_size: 2 channels: 3 height: 9 width: 12 }")
    data, labels = IMAGES[:4].astype(np.float32), np.arange(4, dtype=np.float32)
    shape, expected = oracle.call(caffes, data, labels)
    assert net.blobs["label"].shape == shape
    with pytest.raises(RecaffeError, match="set_input_arrays"):
        net.forward()
    layer = net.layers[0].layer
    for bad, message in [
        ((data.astype(float), labels), "float32"),
        ((data[..., ::-1], labels), "contiguous"),
        ((data[:, :2].copy(), labels), "rows must be"),
        ((data, labels[:2]), "for 4 rows"),
        ((data[:3], labels[:3]), "multiple of batch size"),
    ]:
        with pytest.raises(RecaffeError, match=message):
            layer.set_arrays(*bad)
    layer.set_arrays(data, labels)
    for ours, theirs in zip(batches(net, 3), expected, strict=True):
        for name in theirs:
            assert_close(ours[name], theirs[name], 0)
    data[2] = 7
    assert (batches(net)[0]["data"][0] == 7).all()


def test_an_in_place_layer_leaves_the_callers_array_alone(device):
    net = build(
        "MemoryData",
        "memory_data_param { batch_size: 1 channels: 1 height: 1 width: 2 }",
        more='layer { name: "relu" type: "ReLU" bottom: "data" top: "data" }',
    )
    data = np.array([[[[-1, 2]]]], np.float32)
    net.layers[0].layer.set_arrays(data, np.zeros(1, np.float32))
    assert batches(net)[0]["data"].ravel().tolist() == [0, 2]
    assert data.ravel().tolist() == [-1, 2]


def window_net(folder, windows, settings="", transform=""):
    picture(30, 40).save("photo.png")
    rows = "".join(f"{row}\n" for row in windows)
    (folder / "windows").write_text(f"# 0\nphoto.png\n3\n30\n40\n{len(windows)}\n{rows}")
    return build(
        "WindowData",
        f'window_data_param {{ source: "windows" batch_size: 7 fg_fraction: 0.4 {settings} }} '
        f"transform_param {{ crop_size: 11 {transform} }}",
    )


@pytest.mark.parametrize(
    ("settings", "transform"),
    [
        ("", ""),
        ("context_pad: 2 cache_images: true", "mean_value: 300 mean_value: 400 mean_value: 500"),
        ('crop_mode: "square" scale: 0.5', 'mean_file: "large.bp"'),
        ('crop_mode: "square" context_pad: 3', "mean_value: 300 scale: 9"),
    ],
)
def test_window_data(oracle, device, folder, settings, transform):
    """With one window of each kind, and one of neither, Caffe's draws leave nothing to chance."""
    write_blob("large.bp", noise(1, 3, 16, 16) + 300.0, legacy=True)
    random = np.random.default_rng(len(settings))
    for _ in range(4):
        x, y = (np.sort(random.integers(limit, size=(2, 2))) for limit in (40, 30))
        boxes = [f"{x[i, 0]} {y[i, 0]} {x[i, 1]} {y[i, 1]}" for i in range(2)]
        windows = [f"4 0.5 {boxes[0]}", f"2 0.1 {boxes[1]}", "3 0.3 0 0 5 5"]
        net = window_net(folder, windows, settings + " bg_threshold: 0.3", transform)
        compare(oracle, net, count=1, levels=1)


def test_mirrored_windows_are_caffes(oracle, folder):
    windows = ["1 1 0 3 14 20", "0 0 25 9 39 29"]
    net = window_net(folder, windows, "context_pad: 3", "mirror: true mean_value: 300")
    ours, theirs = (
        np.unique(np.concatenate([batch["data"] for batch in found]), axis=0)
        for found in (batches(net, 20), oracle.call(caffes_batches, 20))
    )
    assert len(ours) == len(theirs) == 4
    assert all(any(np.abs(crop - real).max() <= 1 for crop in ours) for real in theirs)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 1 5 5 40 9", r"windows:8: the window from \(5, 5\) to \(40, 9\).*photo.png.*40 wide"),
        ("1 1 9 5 5 9", "windows:8: the window from"),
        ("0 1 1 1 5 5", "windows:8: a foreground window has label 0"),
        ("1 1 1 1 5", "windows:8: expected `label overlap"),
        ("1 0.2 1 1 5 5", "no window reaches fg_threshold 0.5"),
    ],
)
def test_bad_windows(folder, row, message):
    with pytest.raises(DataError, match=message):
        window_net(folder, ["0 0 1 1 5 5", row])
