"""IDX, the format of MNIST and Fashion-MNIST, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase

import numpy as np
from numpy.typing import NDArray

from recaffe.errors import FileError
from recaffe.formats.files import PathLike, reading

_RANKS = {"images": 3, "labels": 1}
_BLOCK_BYTES = 1 << 20
_MAX_ITEM_BYTES = 1 << 28


class IdxFile:
    """A file of `kind` "images" (count, height, width) or "labels" (count), one byte a value."""

    def __init__(self, path: PathLike, kind: str) -> None:
        self.path, self.kind = path, kind
        rank = _RANKS[kind]
        self._header_bytes = 4 + 4 * rank
        with self._open() as file:
            head = file.read(64)
        if head[:4] != bytes([0, 0, 8, rank]) or len(head) < self._header_bytes:
            raise FileError(f"{path} is not an IDX file of {kind}: {_diagnose(head, rank)}.")
        self.shape: tuple[int, ...] = struct.unpack_from(f">{rank}I", head, 4)
        self._item_bytes = math.prod(self.shape[1:])
        if 0 in self.shape or self._item_bytes > _MAX_ITEM_BYTES:
            raise FileError(f"{path}: the IDX header gives the unusable shape {self.shape}.")

    def blocks(self) -> Iterator[NDArray[np.uint8]]:
        """The items, about a megabyte at a time."""
        count, step = self.shape[0], max(1, _BLOCK_BYTES // self._item_bytes)
        with self._open() as file:
            file.read(self._header_bytes)
            for start in range(0, count, step):
                wanted = min(step, count - start) * self._item_bytes
                block = file.read(wanted)
                if len(block) < wanted:
                    raise self._wrong_size("truncated", file.tell())
                yield np.frombuffer(block, np.uint8).reshape(-1, *self.shape[1:])
            if file.read(1):  # Reaching the end also checks gzip's checksum.
                raise self._wrong_size("longer than its header says", file.seek(0, 2))

    def read(self) -> NDArray[np.uint8]:
        return np.concatenate(list(self.blocks()))

    def _wrong_size(self, fault: str, actual: int) -> FileError:
        expected = self._header_bytes + math.prod(self.shape)
        return FileError(
            f"{self.path} is {fault}: {self.shape[0]:,} {self.kind} take {expected:,} bytes, "
            f"and it holds {actual:,}. Download it again."
        )

    @contextmanager
    def _open(self) -> Iterator[BufferedIOBase]:
        with reading(self.path, f"file of {self.kind}"), open(self.path, "rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise FileError(
                    f"{self.path} is a truncated or damaged gzip file ({error}). Download it again."
                ) from None


def open_pair(images_path: PathLike, labels_path: PathLike) -> tuple[IdxFile, IdxFile]:
    """A file of images and the file of their labels."""
    images, labels = IdxFile(images_path, "images"), IdxFile(labels_path, "labels")
    if images.shape[0] != labels.shape[0]:
        raise FileError(
            f"{images_path} has {images.shape[0]:,} images but {labels_path} has "
            f"{labels.shape[0]:,} labels. Is one for training and the other for testing?"
        )
    return images, labels


def read_pair(
    images_path: PathLike, labels_path: PathLike
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Images (count, height, width) and labels (count)."""
    images, labels = open_pair(images_path, labels_path)
    return images.read(), labels.read()


def _diagnose(head: bytes, rank: int) -> str:
    if not head:
        return "it is empty. Download it again"
    if head[:4] == bytes([0, 0, 8, rank]):
        return "its header is cut short. Download it again"
    for kind, other_rank in _RANKS.items():
        if head[:4] == bytes([0, 0, 8, other_rank]):
            return f"it holds {kind}. Are the arguments swapped? Images come first, then labels"
    if head[:4] == bytes([rank, 8, 0, 0]):
        return "its header is little-endian. Write it big-endian"
    if head[:2] == b"\0\0" and len(head) > 3 and head[2] in (8, 9, 11, 12, 13, 14):
        return f"it has type {head[2]:#04x} and {head[3]} axes, not 0x08 (bytes) and {rank}"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if text.startswith(b"<"):
        return "it is an HTML page, saved in place of the download. Download it again"
    if re.match(rb"[0-9a-fA-F]{2}[0-9a-fA-F:\s]{10}", text):
        return "it is a hex dump, as some text editors save binary files. Download it again"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`"
    if head.startswith((b"PK\3\4", b"\x1f\x8b")):
        return "it is an archive. Unpack it first"
    return f"it begins {head[:4].hex(' ')}, not 00 00 08 {rank:02x}. Download it again"
