"""What every source promises, shown on each kind."""

import gc
import json
import multiprocessing
import threading

import h5py
import numpy as np
import pytest
from PIL import Image

from recaffe.data import datum
from recaffe.data.database import DatabaseImages
from recaffe.data.hdf5 import Hdf5Loader
from recaffe.data.image_list import ListedImages
from recaffe.data.images import Geometry, ImageLoader
from recaffe.data.source import Source
from recaffe.data.window_crops import WindowLoader, WindowSettings
from recaffe.errors import DataError
from recaffe.formats.datasets.lists import ImageList
from recaffe.formats.datasets.window_file import read_windows
from recaffe.vision.decode import Decoder, encode
from tests.support.datasets import BACKENDS, noise, write_database, write_values

COUNT = 11
IMAGES = noise(COUNT, 3, 8, 9)
RANDOM = Geometry(crop=(5, 5), random_crop=True, mirror=True)
IN_EPOCHS = [*BACKENDS, "floats", "encoded", "list", "hdf5"]


def open_loader(kind, folder, shuffle=True):
    """COUNT records, labelled by their positions."""
    if kind == "hdf5":
        for name, rows in (("a.h5", slice(0, 4)), ("b.h5", slice(4, None))):
            with h5py.File(folder / name, "w") as file:
                file["data"], file["label"] = IMAGES[rows], np.arange(COUNT)[rows]
        (folder / "list").write_text(f"{folder}/a.h5\n{folder}/b.h5\n")
        return Hdf5Loader(folder / "list", ["data", "label"], shuffle)
    if kind in ("list", "windows"):
        for index, image in enumerate(IMAGES):
            Image.fromarray(image[::-1].transpose(1, 2, 0)).save(folder / f"{index}.bmp")
        line = "{0}.bmp {0}\n" if kind == "list" else "# {0}\n{0}.bmp\n3 8 9\n1\n{0} {1} 1 1 6 6\n"
        (folder / "list").write_text("".join(line.format(i, i % 2) for i in range(COUNT)))
        if kind == "windows":
            return WindowLoader(read_windows(folder / "list", str(folder)), WindowSettings(4))
        images = ListedImages(ImageList(folder / "list", str(folder)), Decoder())
    elif kind == "encoded":
        values = (datum.pack_file(encode(image, "png"), i) for i, image in enumerate(IMAGES))
        images = DatabaseImages(write_values(folder / "db", values))
    else:
        arrays = IMAGES.astype(np.float32) if kind == "floats" else IMAGES
        backend = "leveldb" if kind == "leveldb" else "lmdb"
        images = DatabaseImages(write_database(folder / "db", arrays, backend=backend))
    return ImageLoader(images, RANDOM, shuffle)


@pytest.fixture(params=[*IN_EPOCHS, "windows"])
def loader(request, tmp_path, monkeypatch):
    monkeypatch.setenv("RECAFFE_THREADS", "3")
    return open_loader(request.param, tmp_path)


def take(source, batches):
    return [[array.tolist() for array in next(source)] for _ in range(batches)]


def labels(source, batches):
    return np.concatenate([next(source)[1] for _ in range(batches)]).astype(int)


def test_batches_have_the_promised_layout(loader):
    source = Source(loader, 4, seed=1)
    assert [(array.shape, array.dtype.name) for array in next(source)] == loader.layout(4)
    assert len(source) == COUNT


def test_a_resumed_source_continues_exactly(loader):
    unbroken = take(Source(loader, 4, seed=1, rand_skip=50), 9)
    first = Source(loader, 4, seed=1, rand_skip=50)
    assert take(first, 2) == unbroken[:2]
    second = Source(loader, 4, seed=2)
    assert take(second, 2) != unbroken[:2]
    second.position = json.loads(json.dumps(first.position))
    assert take(second, 7) == unbroken[2:]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
def test_a_forked_child_continues_where_its_parent_was(loader):
    source = Source(loader, 4, seed=1)
    next(source)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sender.send(take(source, 300)[-2:]), daemon=True
    )
    child.start()
    assert receiver.poll(60)
    assert receiver.recv() == take(source, 300)[-2:]
    child.join(60)
    assert child.exitcode == 0


def test_threads_end_with_the_source(loader):
    before = set(threading.enumerate())
    source = Source(loader, 4, seed=1)
    next(source)
    # The list also holds threads that are still starting, which cannot be joined.
    started = {thread for thread in threading.enumerate() if thread.is_alive()} - before
    assert bool(started) == bool(loader.schedule(4).ahead)
    del source
    gc.collect(0)
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("kind", IN_EPOCHS)
def test_records_come_in_order_and_wrap_within_a_batch(kind, tmp_path):
    source = Source(open_loader(kind, tmp_path, shuffle=False), 4, seed=1)
    for start in range(0, 28, 4):
        images, found = next(source)[:2]
        assert found.tolist() == [index % COUNT for index in range(start, start + 4)]
        assert (images == IMAGES[found.astype(int)]).all()


@pytest.mark.parametrize("kind", IN_EPOCHS)
def test_each_epoch_is_a_new_permutation(kind, tmp_path):
    source = Source(open_loader(kind, tmp_path), 4, seed=1)
    images, found = map(np.concatenate, zip(*(next(source)[:2] for _ in range(11)), strict=True))
    assert (images == IMAGES[found.astype(int)]).all()
    epochs = found.reshape(4, COUNT)
    assert (np.sort(epochs) == np.arange(COUNT)).all()
    assert len(np.unique(epochs, axis=0)) == 4


@pytest.mark.parametrize("kind", ["lmdb", "encoded", "hdf5"])
def test_ranks_share_one_stream_whatever_their_number(kind, tmp_path):
    loader = open_loader(kind, tmp_path)
    whole = Source(loader, 6, seed=1)
    pair = [Source(loader, 3, seed=1, rank=rank, world=2) for rank in range(2)]
    trio = [Source(loader, 2, seed=9, rank=rank, world=3) for rank in range(3)]
    for sources in (pair, trio):
        for source in sources:
            source.position = whole.position
        for _ in range(3):
            expected = next(whole)
            for rank, source in enumerate(sources):
                for share, array in zip(next(source), expected, strict=True):
                    assert (share == array[rank :: len(sources)]).all()
        assert sources[-1].position == whole.position


def test_rand_skip_starts_anywhere_below_it(tmp_path):
    loader = open_loader("lmdb", tmp_path, shuffle=False)
    assert {labels(Source(loader, 1, seed, rand_skip=3), 1)[0] for seed in range(30)} == {0, 1, 2}


def test_placements_are_uniform(tmp_path):
    placements = next(Source(open_loader("lmdb", tmp_path), 8000, seed=1))[2]
    _, counts = np.unique(placements, axis=0, return_counts=True)
    assert placements.max(axis=0).tolist() == [3, 4, 1]
    assert len(counts) == 4 * 5 * 2
    assert 140 < counts.min() <= counts.max() < 260


@pytest.mark.parametrize(
    ("encoded", "bad", "cause"),
    [
        (False, b"\xff\xff", "not a Datum"),
        (
            False,
            datum.pack_array(IMAGES[0]).replace(b"\x08\x03", b"\x08\x04", 1),
            "216 bytes.*4x8x9",
        ),
        (False, datum.pack_array(IMAGES[0, :, :7]), "is 3x7x9, but its batch began with 3x8x9"),
        (True, datum.pack_file(b"text", 0), "not a JPEG"),
        (True, datum.pack_file(encode(IMAGES[0, :1], "png"), 0), "is 1x8x9.*force_color"),
    ],
    ids=range(5),
)
def test_a_bad_record_raises_when_its_batch_is_reached(tmp_path, encoded, bad, cause):
    good = (
        datum.pack_file(encode(IMAGES[0], "png"), 7) if encoded else datum.pack_array(IMAGES[0], 7)
    )
    images = DatabaseImages(write_values(tmp_path / "db", [good] * 5 + [bad] + [good] * 2))
    source = Source(ImageLoader(images, Geometry()), 2, seed=1)
    assert labels(source, 2).tolist() == [7] * 4
    with pytest.raises(DataError, match=rf"db, record 5 \(key '00000005'\).*{cause}"):
        next(source)
    assert labels(source, 1).tolist() == [7] * 2
