"""Finds LMDB's records by number, in its mapped file.

The lmdb package writes our databases but cannot serve here. It refuses to open a database twice
in a process, and pycaffe scripts routinely hold open the one that their net reads. It also finds
records only by key and one at a time, where shuffling, resuming and fast batches need many at
once by number. The layouts below are MDB_meta, MDB_page and MDB_node of LMDB's mdb.c.
"""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recaffe.errors import FileError
from recaffe.formats.databases.base import Database, Indices, Values
from recaffe.formats.files import reading

_MAGIC = 0xBEEFC0DE
_BRANCH, _LEAF = 1, 2
_ON_OVERFLOW_PAGES = 1
_NODE_HEADER = 8
_LEAVES_COUNTED_AT_ONCE = 256


class _Version(NamedTuple):
    number: int
    page_header: int  # It ends with the page's kind and the two ends of its free space.
    page_base: int  # What offsets within a page count from.
    key_alignment: int


_VERSIONS = (_Version(1, 16, 0, 1), _Version(3, 24, 24, 2))  # LMDB 0.9 and 1.0


class _Meta(NamedTuple):
    magic: int
    version: int
    page_size: int
    flags: int
    depth: int
    branch_pages: int
    leaf_pages: int
    overflow_pages: int
    entries: int
    root: int
    transaction: int


_META = struct.Struct("<II16x I44x 4xHHQQQQQ 8xQ")


class LmdbReader(Database):
    backend = "lmdb"

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path / "data.mdb", "database"), open(path / "data.mdb", "rb") as file:
            if not file.read(1):
                raise self._damaged("it is empty")
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(mapping, np.uint8)
        self._version, self._meta = self._newest_meta(mapping)
        meta = self._meta
        least = (2 + meta.branch_pages + meta.leaf_pages + meta.overflow_pages) * meta.page_size
        if len(mapping) < least:
            raise self._damaged(f"it has {len(mapping):,} bytes and needs at least {least:,}")
        if meta.flags:
            raise FileError(f"{path}: this LMDB has duplicate or integer keys; Caffe's never do.")
        self._leaves = self._find_leaves() if meta.entries else np.zeros(0, np.int64)
        # The number of each leaf's first record. Leaves lie all over the file, so they are
        # counted only as far as they are read, and training starts at once from a slow disk.
        self._firsts = np.zeros(1, np.int64)

    def __len__(self) -> int:
        return self._meta.entries

    def key(self, index: int) -> bytes:
        node = self._nodes(np.array([index], np.int64))
        start = int(node[0]) + _NODE_HEADER
        return self._bytes[start : start + int(self._integers(node + 6, 2)[0])].tobytes()

    def read(self, indices: Indices) -> Values:
        nodes = self._nodes(indices)
        header = self._integers(nodes, 8)
        sizes, flags, key_sizes = header & 0xFFFFFFFF, header >> 32 & 0xFFFF, header >> 48 & 0xFFFF
        if (flags > _ON_OVERFLOW_PAGES).any():
            raise FileError(f"{self.path}: this LMDB holds named databases; Caffe's never do.")
        starts = nodes + _NODE_HEADER + key_sizes + key_sizes % self._version.key_alignment
        large = flags == _ON_OVERFLOW_PAGES
        if large.any():
            pages = self._integers(starts[large], 8)
            starts[large] = pages * self._meta.page_size + self._version.page_header
        self._check_inside(starts, sizes)
        return Values(self._bytes, starts, starts + sizes)

    def _newest_meta(self, mapping: mmap.mmap) -> tuple[_Version, _Meta]:
        for version in _VERSIONS:
            try:
                first = _Meta(*_META.unpack_from(mapping, version.page_header))
                second = _Meta(*_META.unpack_from(mapping, first.page_size + version.page_header))
            except struct.error:
                continue
            if first[:3] == second[:3] == (_MAGIC, version.number, max(first.page_size, 256)):
                return version, max(first, second, key=lambda meta: meta.transaction)
        raise self._damaged("it does not begin as a 64-bit LMDB does")

    def _find_leaves(self) -> Indices:
        """Where the leaf pages are, in key order."""
        meta = self._meta
        if meta.root * meta.page_size >= len(self._bytes) or meta.depth > 32:
            raise self._damaged("its root page is missing")
        pages = np.array([meta.root * meta.page_size], np.int64)
        for _ in range(meta.depth - 1):
            counts = self._node_counts(pages, _BRANCH)
            if not 0 < counts.sum() <= meta.leaf_pages:
                raise self._damaged("its tree has the wrong number of pages")
            slots = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            nodes = self._node_at(np.repeat(pages, counts), slots)
            pages = (self._integers(nodes, 8) & (2**48 - 1)) * meta.page_size
        return pages

    def _nodes(self, indices: Indices) -> Indices:
        firsts, last = self._firsts, indices.max()
        if indices.min() < 0 or last >= len(self):
            raise IndexError(f"{self.path} has {len(self)} records")
        while firsts[-1] <= last:
            counted = len(firsts) - 1
            leaves = self._leaves[counted : counted + max(_LEAVES_COUNTED_AT_ONCE, counted // 8)]
            if not len(leaves):
                raise self._damaged(f"it holds {firsts[-1]:,} of its {len(self):,} records")
            firsts = np.append(firsts, firsts[-1] + np.cumsum(self._node_counts(leaves, _LEAF)))
            self._firsts = firsts  # Threads may race here: each stores a true prefix.
        leaf = np.searchsorted(firsts, indices, side="right") - 1
        return self._node_at(self._leaves[leaf], indices - firsts[leaf])

    def _node_counts(self, pages: Indices, kind: int) -> Indices:
        header, base = self._version.page_header, self._version.page_base
        counts = (self._integers(pages + header - 4, 2) + base - header) // 2
        if not (self._integers(pages + header - 6, 2) & kind).all() or counts.min() < 0:
            raise self._damaged("a page of its tree is overwritten")
        return counts

    def _node_at(self, pages: Indices, slots: Indices) -> Indices:
        offsets = self._integers(pages + self._version.page_header + 2 * slots, 2)
        return pages + self._version.page_base + offsets

    def _integers(self, offsets: Indices, size: int) -> Indices:
        """The little-endian integers of `size` bytes at `offsets`, which need no alignment."""
        self._check_inside(offsets, size)
        shape = (len(self._bytes) - size + 1,)
        everywhere = np.ndarray(shape, f"<u{size}", self._bytes, strides=(1,))
        return everywhere[offsets].astype(np.int64)

    def _check_inside(self, offsets: Indices, sizes: Indices | int) -> None:
        if offsets.min() < 0 or (offsets > len(self._bytes) - sizes).any():
            raise self._damaged("it points beyond its own end")

    def _damaged(self, cause: str) -> FileError:
        return FileError(
            f"{self.path / 'data.mdb'} is truncated or damaged: {cause}. Copy or convert it again."
        )
