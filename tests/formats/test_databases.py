import os

import lmdb
import numpy as np
import pytest

from recaffe.errors import DataError, FileError, RecaffeError
from recaffe.formats.databases import create_database, open_database
from tests.support.datasets import BACKENDS, write_values

backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize(
    "version", [0, 1] if int(lmdb.__version__.split(".")[0]) >= 3 else [None], ids="lmdb{}".format
)
@pytest.mark.parametrize("seed", range(4))
def test_reads_what_the_lmdb_library_reads(tmp_path, seed, version):
    """Random keys, values on both sides of a page, deletions and several transactions."""
    random = np.random.default_rng(seed)
    options = {} if version is None else {"lib_version": version}
    with lmdb.open(str(tmp_path), map_size=1 << 28, sync=False, **options) as environment:
        for _ in range(seed + 1):
            with environment.begin(write=True) as transaction:
                for _ in range([1, 40, 1000, 2000][seed]):
                    size = random.choice([0, 7, 800, 2000, 9000]) + random.integers(60)
                    transaction.put(random.bytes(random.integers(1, 200)), random.bytes(size))
                for key in list(transaction.cursor().iternext(values=False))[1::5]:
                    transaction.delete(key)
        with environment.begin() as transaction:
            expected = list(transaction.cursor())
        database = open_database(tmp_path)  # While the library, too, has it open.
    assert len(database) == len(expected)
    assert database.value(0) == expected[0][1]
    order = random.permutation(len(expected))
    values = database.read(order)
    assert [values.value(row) for row in range(len(order))] == [expected[i][1] for i in order]
    assert [database.key(i) for i in order[:200]] == [expected[i][0] for i in order[:200]]


@backends
def test_keys_come_back_sorted_from_any_number_of_readers(tmp_path, backend):
    records = [(b"b", b"2"), (b"c", b""), (b"a", b"1")]
    with create_database(tmp_path / "new" / "数据", backend) as writer:
        for record in records:
            writer.put(*record)
    before = {file: file.read_bytes() for file in (tmp_path / "new" / "数据").iterdir()}
    readers = [open_database(tmp_path / "new" / "数据") for _ in range(2)]
    for reader in readers:
        assert reader.backend == backend
        assert list(reader.items()) == sorted(records)
    assert {file: file.read_bytes() for file in (tmp_path / "new" / "数据").iterdir()} == before


def test_the_map_grows(tmp_path):
    write_values(tmp_path / "db", (bytes([i]) * (1 << 20) for i in range(40)))
    with lmdb.open(str(tmp_path / "db"), readonly=True) as environment, environment.begin() as txn:
        assert [value[-1] for _, value in txn.cursor()] == list(range(40))


def test_an_lmdb_that_caffe_opened_as_leveldb_is_still_an_lmdb(tmp_path):
    path = write_values(tmp_path / "db", [b"x"])
    for name in ("LOCK", "LOG"):
        (path / name).touch()
    assert open_database(path).backend == "lmdb"


@backends
def test_an_empty_database_says_so(tmp_path, backend):
    with pytest.raises(DataError, match="db has no records"):
        open_database(write_values(tmp_path / "db", [], backend))


def test_what_is_not_a_database(tmp_path):
    with pytest.raises(FileError, match="absent: database not found"):
        open_database(tmp_path / "absent")
    with pytest.raises(FileError, match="is not a database"):
        open_database(tmp_path)


@pytest.mark.parametrize("size", [0, 10, 5000, 8192, 50_000])
def test_a_truncated_lmdb_is_refused(tmp_path, size):
    path = write_values(tmp_path / "db", [bytes(800)] * 100)
    os.truncate(path / "data.mdb", size)
    with pytest.raises(FileError, match=r"data\.mdb is truncated or damaged"):
        open_database(path)


def test_damage_anywhere_in_an_lmdb_raises_only_our_errors(tmp_path):
    file = write_values(tmp_path / "db", [bytes(300)] * 30 + [bytes(5000)] * 3) / "data.mdb"
    whole, random, refused = file.read_bytes(), np.random.default_rng(0), 0
    pages = [start for start in range(0, len(whole), 4096) if any(whole[start : start + 4096])]
    for trial in range(400):
        place = random.choice(pages[:5]) + random.choice([0, 3900]) + random.integers(190)
        (tmp_path / str(trial)).mkdir()
        damaged = whole[:place] + random.bytes(4) + whole[place + 4 :]
        (tmp_path / str(trial) / "data.mdb").write_bytes(damaged)
        try:
            database = open_database(tmp_path / str(trial))
            database.describe(0)
            database.read(np.arange(min(len(database), 100)))
        except RecaffeError:
            refused += 1
    assert refused >= 10
