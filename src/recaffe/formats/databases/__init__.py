"""LMDB and LevelDB, as Caffe uses them: a folder of values in key order."""

from recaffe.errors import DataError, FileError
from recaffe.formats.databases.base import Database, Values
from recaffe.formats.databases.leveldb.reader import LevelDbReader
from recaffe.formats.databases.lmdb_reader import LmdbReader
from recaffe.formats.databases.writers import (
    BACKENDS,
    MAX_KEY_BYTES,
    Writer,
    check_destination,
    create_database,
    detect_backend,
)
from recaffe.formats.files import PathLike, locate

__all__ = [
    "BACKENDS",
    "MAX_KEY_BYTES",
    "Database",
    "Values",
    "Writer",
    "check_destination",
    "create_database",
    "open_database",
]


def open_database(path: PathLike) -> Database:
    """Opens a database that has records. Its files say which kind it is."""
    folder = locate(path, None, "database")
    if folder.name == "data.mdb" and folder.is_file():
        folder = folder.parent
    backend = detect_backend(folder)
    if backend is None:
        raise FileError(
            f"{path} is not a database: an LMDB is a folder that holds data.mdb, and a LevelDB "
            "one that holds CURRENT. Make one with convert_imageset."
        )
    database = LmdbReader(folder) if backend == "lmdb" else LevelDbReader(folder)
    if not len(database):
        raise DataError(f"{path} has no records. Convert the data again, and read that log.")
    return database
