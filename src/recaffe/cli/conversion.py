"""What the converters share."""

import logging
from collections.abc import Iterable

from recaffe.cli.flags import Parser
from recaffe.cli.progress import progress
from recaffe.formats.databases import BACKENDS, create_database
from recaffe.formats.files import PathLike

log = logging.getLogger(__name__)


def add_overwrite_flag(parser: Parser) -> None:
    parser.add_switch("overwrite", "replace an existing database, once the new one is complete")


def add_output_arguments(parser: Parser, backend: str = "lmdb") -> None:
    parser.add_argument("database", metavar="DB", help="the database to create")
    parser.add_argument("--backend", choices=BACKENDS, default=backend, help="its kind")
    add_overwrite_flag(parser)


def add_idx_arguments(parser: Parser) -> None:
    parser.add_argument("images", metavar="IMAGES", help="an IDX file of images, gzipped or not")
    parser.add_argument("labels", metavar="LABELS", help="the IDX file of their labels")


def log_idx_shape(shape: tuple[int, ...]) -> None:
    log.info("A total of %d items.", shape[0])
    log.info("Rows: %d Cols: %d", *shape[1:])


def write_numbered(
    path: PathLike, backend: str, overwrite: bool, records: Iterable[bytes], total: int, digits: int
) -> None:
    """Writes `total` records under their zero-padded numbers."""
    with create_database(path, backend, overwrite) as writer, progress(str(path), total) as advance:
        for index, record in enumerate(records):
            writer.put(b"%0*d" % (digits, index), record)
            advance(1)
    log.info("Processed %d files.", writer.count)
