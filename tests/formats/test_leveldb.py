"""Our reader and writer of LevelDB's files, against the library itself."""

import importlib.util
import os

import numpy as np
import pytest

from recaffe.errors import FileError
from recaffe.formats.databases import create_database, open_database


@pytest.fixture
def plyvel(require):
    require(importlib.util.find_spec("plyvel"), "plyvel has no wheel for this platform")
    return importlib.import_module("plyvel")


def random_record(random):
    """Keys repeat and share their starts. Values may compress, and may span blocks."""
    size = random.choice([0, 5, 700, 5000, 70_000], p=[0.1, 0.4, 0.4, 0.09, 0.01])
    value = random.bytes(size) if random.integers(2) else random.bytes(1) * size
    return b"%d" % random.integers(400) + b"\0" * random.integers(2), value


def assert_holds(path, expected):
    database = open_database(path)
    assert list(database.items()) == expected
    order = np.random.default_rng(0).integers(len(expected), size=300)
    values = database.read(order)
    assert [values.value(row) for row in range(300)] == [expected[i][1] for i in order]


@pytest.mark.parametrize("compression", [None, "snappy"])
@pytest.mark.parametrize("seed", range(4))
def test_reads_what_the_library_wrote(tmp_path, plyvel, seed, compression):
    """Overwritten and deleted records, in logs and in tables of several levels, with filters."""
    random = np.random.default_rng(seed)
    options = {"write_buffer_size": 1 << 16, "compression": compression, "bloom_filter_bits": seed}
    for session in range(seed + 1):
        with plyvel.DB(str(tmp_path), create_if_missing=True, **options) as library:
            if session == 2:
                library.compact_range(start=b"1", stop=b"3")
            for _ in range(3 + 30 * seed):
                with library.write_batch() as batch:
                    for _ in range(random.integers(1, 12)):
                        batch.put(*random_record(random))
                    batch.delete(random_record(random)[0])
            expected = list(library)
    for table in list(tmp_path.glob("*.ldb"))[::2]:
        table.rename(table.with_suffix(".sst"))
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize("order", [list, sorted])
def test_the_library_reads_and_extends_what_we_wrote(tmp_path, plyvel, order):
    random = np.random.default_rng(0)
    # Keys this long make the manifest span blocks.
    records = order([*(random_record(random) for _ in range(600)), (b"9" * 40_000, b"")])
    with create_database(tmp_path / "db", "leveldb") as writer:
        for index, record in enumerate(records):
            writer.put(*record)
            if index % 100 == 99:
                writer.flush()
    expected = dict(records)
    assert_holds(tmp_path / "db", sorted(expected.items()))
    with plyvel.DB(str(tmp_path / "db"), paranoid_checks=True) as library:
        assert list(library.iterator(verify_checksums=True)) == sorted(expected.items())
        assert {key: library.get(key) for key in expected} == expected
        library.put(records[0][0], b"newer")
        library.compact_range(start=b"0", stop=b"a")
    assert_holds(tmp_path / "db", sorted({**expected, records[0][0]: b"newer"}.items()))


@pytest.fixture
def small(tmp_path, plyvel):
    """A table of the keys a to e, and a log of f and g."""
    for keys in (b"abcde", b"fg"):
        with plyvel.DB(str(tmp_path), create_if_missing=True) as library:
            for key in keys:
                library.put(bytes([key]), bytes([key]) * 40)
    return tmp_path


@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.ldb", "*.log"])
def test_a_changed_byte_is_refused_reported_or_harmless(small, pattern, caplog):
    (file,), expected = small.glob(pattern), list(open_database(small).items())
    whole, refused = file.read_bytes(), 0
    for place in range(len(whole)):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        caplog.clear()
        try:
            assert list(open_database(small).items()) == expected or "left out" in caplog.text
        except FileError as error:
            assert str(small) in str(error)
            refused += 1
    assert refused > len(whole) / 2


def test_a_table_that_is_cut_short_or_absent_is_refused(small):
    (table,) = small.glob("*.ldb")
    os.truncate(table, 60)
    with pytest.raises(FileError, match=r"\.ldb: cannot read this LevelDB: it has 60 of its"):
        open_database(small)
    table.unlink()
    with pytest.raises(FileError, match=r"\.ldb: LevelDB file not found"):
        open_database(small)


def test_a_log_that_is_cut_short_or_absent_is_reported(small, caplog):
    (log,) = small.glob("*.log")
    os.truncate(log, log.stat().st_size - 1)
    assert len(open_database(small)) == 6
    assert "ends inside a write" in caplog.text
    log.unlink()
    assert len(open_database(small)) == 5
    assert f"lacks {log.name}" in caplog.text
