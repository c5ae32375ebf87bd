"""Writes a new LevelDB straight into tables, so that no record is written twice."""

from pathlib import Path

from recaffe.formats.databases.leveldb import manifest, table
from recaffe.formats.databases.leveldb.coding import stored_key


class LevelDbWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tables: list[manifest.Table] = []
        self._largest: bytes | None = None

    def add_table(self, records: list[table.Pair]) -> None:
        """Write the records as one sorted table.

        Of records with one key, the last stands, here and among tables.
        """
        if not records:
            return
        # The table's number serves as the sequence number of all its entries.
        number, ordered = self._next_number(), sorted(dict(records).items())
        with open(self._folder / f"{number:06}.ldb", "wb") as file:
            table.write(file, ((stored_key(key, number), value) for key, value in ordered))
            size = file.tell()
        smallest, largest = ordered[0][0], ordered[-1][0]
        # Keys that come in order, as the converters' do, leave LevelDB nothing to compact.
        level = manifest.LAST_LEVEL if self._largest is None or smallest > self._largest else 0
        self._largest = max(largest, self._largest or b"")
        bounds = stored_key(smallest, number), stored_key(largest, number)
        self._tables.append(manifest.Table(level, number, size, *bounds))

    def write_manifest(self) -> None:
        number = self._next_number()
        manifest.write(self._folder, self._tables, next_file=number, last_sequence=number)

    def _next_number(self) -> int:
        return manifest.FIRST_TABLE + len(self._tables)
