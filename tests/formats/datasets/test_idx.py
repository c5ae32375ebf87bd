import gzip

import pytest

from recaffe.errors import FileError
from recaffe.formats.datasets import idx
from tests.support.datasets import idx_bytes, noise

IMAGES, LABELS = noise(5, 4, 3), noise(5)
GOOD = idx_bytes(IMAGES)


def read(folder, images, labels=None):
    (folder / "images").write_bytes(images)
    (folder / "labels").write_bytes(labels or idx_bytes(LABELS))
    return idx.read_pair(folder / "images", folder / "labels")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_plain_and_gzipped(tmp_path, pack):
    images, labels = read(tmp_path, pack(GOOD), pack(idx_bytes(LABELS)))
    assert images.tolist() == IMAGES.tolist()
    assert labels.tolist() == LABELS.tolist()


DAMAGE = {
    "it is empty": b"",
    "header is cut short": GOOD[:10],
    "arguments swapped": idx_bytes(LABELS),
    "hex dump": GOOD.hex(" ", 2).encode(),
    "HTML page": b"\n<!DOCTYPE html><title>403</title>",
    "little-endian": GOOD[3::-1] + GOOD[4:],
    "type 0x0d": b"\0\0\x0d" + GOOD[3:],
    "begins 01 02 03 04": b"\1\2\3\4" + GOOD[4:],
    "truncated: 5 images take 76 bytes, and it holds 70": GOOD[:70],
    "take 76 bytes, and it holds 60": gzip.compress(GOOD[:60]),
    "longer than its header says.* 79": GOOD + b"abc",
    "damaged gzip": gzip.compress(GOOD)[:-12],
    "damaged gzip.*CRC": gzip.compress(GOOD)[:-8] + bytes(8),
    "unusable shape": GOOD[:8] + b"\xff" * 8,
    "has 4 images but .* has 5 labels": idx_bytes(IMAGES[:4]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, cause):
    with pytest.raises(FileError, match=f"images.*{cause}"):
        read(tmp_path, DAMAGE[cause])
