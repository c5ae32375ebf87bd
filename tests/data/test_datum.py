import numpy as np
import pytest

from recaffe.data import datum
from recaffe.formats.caffe.schema import pb
from recaffe.formats.databases import open_database
from tests.support.datasets import noise, write_values

IMAGE = noise(2, 3, 4)


def record(**fields):
    fields = {"channels": 2, "height": 3, "width": 4, "data": IMAGE.tobytes()} | fields
    return pb.Datum(**fields).SerializeToString()


def unpack(folder, values):
    database = open_database(write_values(folder / "db", values))
    return datum.RawLayout(IMAGE.shape).unpack(database.read(np.arange(len(values))))


def test_raw_records_unpack_together_whatever_their_tails(tmp_path):
    labels = [None, 0, 1, 127, 128, 999, 20_000, 2**24]
    values = [record(label=label, encoded=flag) for flag in (None, False) for label in labels]
    images, found = unpack(tmp_path, values)
    assert found.tolist() == [label or 0 for label in labels] * 2
    assert (images == IMAGE).all()


@pytest.mark.parametrize(
    "odd",
    [
        record(label=-1),
        record(encoded=True),
        record(height=4, width=3),
        record(float_data=[1]),
        record() + pb.Datum(channels=1).SerializeToString(),
        record()[:-1],
        record() + b"\xff",
    ],
    ids=range(7),
)
def test_any_other_record_is_left_to_the_parser(tmp_path, odd):
    assert unpack(tmp_path, [record(), odd]) is None
