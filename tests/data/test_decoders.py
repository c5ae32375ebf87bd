"""Pictures that other processes decode are the same, and so are their errors and warnings."""

import numpy as np
import pytest

from recaffe.data import datum, decoders
from recaffe.data.database import DatabaseImages
from recaffe.data.image_list import ListedImages
from recaffe.errors import DataError
from recaffe.formats.databases import create_database
from recaffe.formats.datasets.lists import ImageList
from recaffe.vision.decode import Decoder, encode

PICTURES = np.random.default_rng(0).integers(256, size=(3, 3, 40, 48), dtype=np.uint8)
FILES = [*(encode(x, "png") for x in PICTURES), encode(PICTURES[0], "jpg")[:-300], b"no picture"]


@pytest.fixture(params=["database", "list"])
def images(request, workdir, monkeypatch):
    monkeypatch.setenv("RECAFFE_THREADS", "4")
    monkeypatch.setattr(decoders, "_PICTURES_BEFORE_WORKERS", 1)
    if request.param == "list":
        for number, contents in enumerate(FILES):
            (workdir / f"图{number}").write_bytes(contents)
        (workdir / "list.txt").write_text("".join(f"图{n} {n}\n" for n in range(5)), "utf-8")
        return ListedImages(ImageList(workdir / "list.txt", ""), Decoder())
    with create_database(workdir / "db") as writer:
        for number, contents in enumerate(FILES):
            writer.put(b"%d" % number, datum.pack_file(contents, number))
    return DatabaseImages(workdir / "db")


def test_workers_decode_and_the_caller_reports(images, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.delattr(Decoder, "decode")
        pixels, labels = zip(*images.read(np.arange(3)), strict=True)
    assert np.array_equal(pixels, PICTURES) and labels == (0, 1, 2)

    assert next(images.read(np.array([3])))[0].shape == PICTURES.shape[1:]
    assert "is a truncated JPEG" in caplog.text
    with pytest.raises(DataError, match=r"record 4|list.txt:5"):
        list(images.read(np.array([4])))


def test_the_caller_decodes_when_no_worker_can(images, monkeypatch):
    monkeypatch.setattr(decoders, "_START", "raise SystemExit")
    assert np.array_equal([x for x, _ in images.read(np.arange(3))], PICTURES)
