import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import caffe.io
from caffe.proto import caffe_pb2
from recaffe.errors import FileError, UsageError
from tests.support.numbers import assert_close


def noise(*shape):
    return np.random.default_rng(0).uniform(0, 1, shape).astype(np.float32)


def test_resizing_is_pycaffes(oracle):
    def resize_all(cases):
        import caffe

        return [caffe.io.resize_image(*case) for case in cases]

    rng = np.random.default_rng(1)
    cases = []
    for index in range(180):
        shape = (*rng.integers(1, 40, 2), [1, 3, 4][index % 3])
        image = rng.uniform(10, 250, shape).astype([np.float32, np.float64, np.uint8][index // 60])
        # For other channel counts, SciPy zeroes a last row whose position rounds past the edge.
        size = rng.choice([2, 3, 5, 9, 17, 33], 2) if shape[2] == 4 else rng.integers(1, 40, 2)
        cases.append((image, tuple(map(int, size)), index // 3 % 6))
    cases += [(noise(300, 200, 3), (22, 27), 1), (np.full((4, 4, 3), 7.0), (2, 9), 1)]
    for case, expected in zip(cases, oracle.call(resize_all, cases), strict=True):
        image, size, order = case
        resized = caffe.io.resize_image(*case)
        assert resized.dtype == np.float32
        rounded = image.dtype == np.uint8 and image.shape[2] == 4  # halves may go either way
        what = f"{image.dtype}{image.shape} to {size} at order {order}"
        assert_close(resized, expected, 1.01 / expected.max() if rounded else 1e-5, what)


def test_enlarging_mirrors_the_edge():
    resized = caffe.io.resize_image(np.array([[[0.0], [4.0]]]), (1, 4))
    assert_close(resized.ravel(), [1, 1, 3, 3])


def test_the_transformer_and_oversampling_are_pycaffes(oracle):
    def steps(image, mean):
        import caffe.io

        transformer = caffe.io.Transformer({"data": (1, 3, 6, 7)})
        transformer.set_transpose("data", (2, 0, 1))
        transformer.set_channel_swap("data", (1, 2, 0))
        transformer.set_raw_scale("data", 255)
        transformer.set_mean("data", mean)
        transformer.set_input_scale("data", 0.5)
        blob = transformer.preprocess("data", image)
        crops = caffe.io.oversample([image, -image], (4, 5))
        return blob, transformer.deprocess("data", blob[None]), crops

    for arguments in (noise(11, 9, 3), noise(3)), (noise(6, 7, 3), noise(3, 6, 7)):
        for ours, theirs in zip(steps(*arguments), oracle.call(steps, *arguments), strict=True):
            assert_close(ours, theirs, 1e-5)
            assert ours.dtype == theirs.dtype


def test_a_grey_image_is_left_alone_and_comes_back():
    transformer = caffe.io.Transformer({"data": [1, 1, 4, 5]})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_raw_scale("data", 255)
    image = noise(4, 5, 1)
    assert_close(transformer.deprocess("data", transformer.preprocess("data", image)), image)
    assert_array_equal(image, noise(4, 5, 1))


def test_a_mean_of_another_size_is_resized():
    transformer = caffe.io.Transformer({"data": (1, 3, 4, 5)})
    transformer.set_mean("data", np.ones((3, 9, 9)) * [[[10]], [[20]], [[30]]])
    assert_close(transformer.mean["data"], np.ones((3, 4, 5)) * [[[10]], [[20]], [[30]]])
    for shape in (2,), (1,), (4, 5, 3), (1, 3, 4, 5):
        with pytest.raises(ValueError, match="does not fit input 'data'"):
            transformer.set_mean("data", np.ones(shape))
    with pytest.raises(UsageError, match="not one of the net's inputs: data"):
        transformer.set_raw_scale("image", 2)
    with pytest.raises(UsageError, match="3 channels"):
        transformer.set_channel_swap("data", (1, 0))


def test_messages_are_pycaffes(oracle):
    def convert(floats, pixels):
        import caffe.io

        vector = caffe.io.arraylist_to_blobprotovector_str([floats, floats[0, 0, 0]])
        blob = caffe.io.array_to_blobproto(floats, -floats)
        datums = [caffe.io.array_to_datum(floats), caffe.io.array_to_datum(pixels, 0)]
        arrays = caffe.io.blobprotovector_str_to_arraylist(vector)
        arrays += [caffe.io.blobproto_to_array(blob, True), *map(caffe.io.datum_to_array, datums)]
        return [vector] + [message.SerializeToString() for message in [blob, *datums]], arrays

    arguments = noise(2, 3, 4), (noise(4, 3, 2) * 255).astype(np.uint8).T
    (encoded, arrays), expected = convert(*arguments), oracle.call(convert, *arguments)
    assert encoded == expected[0]
    for ours, theirs in zip(arrays, expected[1], strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_a_legacy_blob_has_four_axes():
    blob = caffe_pb2.BlobProto(num=1, channels=1, height=1, width=2, data=[1, 2])
    assert caffe.io.blobproto_to_array(blob).tolist() == [[[[1, 2]]]]


@pytest.mark.parametrize("name", ["RGB.png", "RGB.jpg", "L.png", "P.png", "RGBA.png"])
def test_images_load_as_in_scikit_image(oracle, name, tmp_path):
    def load(path, grey):
        import skimage.io

        return skimage.img_as_float(skimage.io.imread(path, as_gray=grey))

    mode, path = name.split(".")[0], tmp_path / name
    ramp = np.arange(16 * 12 * 3).reshape(16, 12, 3) // 4 + [0, 40, 90]
    Image.fromarray(ramp.astype(np.uint8)).convert(mode).save(path)
    tolerance = 3 / 255 if name.endswith("jpg") else 1e-6  # JPEG libraries upsample differently
    for color in True, False:
        image = caffe.io.load_image(path, color)
        assert (image.shape, image.dtype) == ((16, 12, 3 if color else 1), np.float32)
        expected = np.atleast_3d(oracle.call(load, path, not color))[..., :3]
        assert_close(image, np.broadcast_to(expected, image.shape), tolerance)
    assert_array_equal(caffe.io.load_image(io.BytesIO(path.read_bytes()), False), image)


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(FileError, match=r"cat\.jpg: image not found"):
        caffe.io.load_image(tmp_path / "cat.jpg")
    with pytest.raises(ValueError, match="5x5 crop does not fit"):
        caffe.io.oversample([noise(4, 9, 3)], (5, 5))
    with pytest.raises(ValueError, match=r"to \(0, 2\)"):
        caffe.io.resize_image(noise(4, 9, 3), (0, 2))
    with pytest.raises(ValueError, match="encoded image"):
        caffe.io.datum_to_array(caffe_pb2.Datum(encoded=True, data=b"\xff\xd8"))
