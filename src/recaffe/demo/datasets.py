"""MNIST-style data: the sample that we ship, a user's folder, or a download."""

from __future__ import annotations

import hashlib
import http.client
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from recaffe.errors import FileError
from recaffe.formats.atomic import atomic_file
from recaffe.formats.files import read_bytes

SAMPLE = Path(__file__).with_name("sample")
# The training images and labels, then the test images and labels.
FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_MOST_BYTES = 64 << 20  # The largest file has 26 MB.


class Download(NamedTuple):
    url: str
    # Of the gzipped FILES. MD5 is what the sets are published with.
    checksums: tuple[str, ...]


DOWNLOADS = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
}


def find(folder: Path) -> list[Path]:
    """The FILES in a folder, gzipped or not. Unpackers on Windows turn one dash into a dot."""
    paths = []
    for name in FILES:
        spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
        found = [folder / spelling for spelling in spellings if (folder / spelling).is_file()]
        if not found:
            raise FileError(
                f"{folder / name}: not found, with or without .gz. The folder must hold "
                f"{', '.join(FILES)}."
            )
        paths.append(found[0])
    return paths


def download(source: Download, folder: Path, announce: Callable[[str], None]) -> list[Path]:
    """Fetch those of the FILES that `folder` lacks, and check them all."""
    paths = [folder / f"{name}.gz" for name in FILES]
    for path, checksum in zip(paths, source.checksums, strict=True):
        url = f"{source.url}/{path.name}"
        if path.exists():
            # MNIST and Fashion-MNIST use the same names, so this may be someone's other set.
            if _md5(read_bytes(path, "data file")) != checksum:
                raise FileError(f"{path} is not the file at {url}. Move it, or use another folder.")
            continue
        announce(url)
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                contents = response.read(_MOST_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise FileError(
                f"{url}: cannot download: {error}. Try again, or fetch the files another way and "
                "give their folder to --data."
            ) from None
        if _md5(contents) != checksum:
            raise FileError(
                f"{url}: its checksum is {_md5(contents)}, not {checksum}, so it was not kept. "
                "Try again."
            )
        with atomic_file(path) as staged:
            staged.write_bytes(contents)
    return paths


def _md5(contents: bytes) -> str:
    return hashlib.md5(contents, usedforsecurity=False).hexdigest()
