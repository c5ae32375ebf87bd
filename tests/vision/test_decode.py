import contextlib
import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from recaffe.errors import DataError
from recaffe.vision.decode import ENCODINGS, Decoder, encode, read_image
from recaffe.vision.resize import resize
from tests.support.datasets import noise, picture, planes


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(picture(), kind, exif=exif)


def difference(actual, opencv):
    expected = np.atleast_3d(opencv).transpose(2, 0, 1)
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).max()


def netpbm(kind, maxval):
    values = np.random.default_rng(0).integers(maxval + 1, size=9 * 7 * (1 if kind % 3 else 3))
    body = values.astype("u1" if maxval < 256 else ">u2").tobytes()
    text = " ".join(map(str, values)).encode() + b"\n"
    return b"P%d\n# A comment\n7 9\n%d\n" % (kind, maxval) + (text if kind < 4 else body)


def bmp_of_16_bits(*masks):
    start, pixels = 54 + 4 * len(masks), noise(9, 8, 2).tobytes()
    head = struct.pack("<2sIIIIiiHHI20x", b"BM", 0, 0, start, 40, 8, 9, 1, 16, len(masks))
    return head + struct.pack(f"<{len(masks)}I", *masks) + pixels


RGBA = Image.fromarray(noise(9, 7, 4))
DEEP = noise(9, 7, 3).astype(np.uint16) * 250
FILES = {
    "jpeg": saved(picture(), "JPEG"),
    "progressive": saved(picture(), "JPEG", progressive=True),
    "grey jpeg": saved(picture().convert("L"), "JPEG"),
    "cmyk": saved(Image.frombytes("CMYK", (7, 9), RGBA.tobytes()), "JPEG"),
    "png": saved(picture(), "PNG"),
    "alpha": saved(RGBA, "PNG"),
    "grey and alpha": saved(RGBA.convert("LA"), "PNG"),
    "palette": saved(picture().convert("P"), "PNG"),
    "clear palette": saved(RGBA.convert("P"), "PNG"),
    "one bit": saved(picture().convert("1"), "PNG"),
    "16-bit grey": cv2.imencode(".png", DEEP[..., 0])[1].tobytes(),
    "16-bit colour": cv2.imencode(".png", DEEP)[1].tobytes(),
    "16-bit tiff": cv2.imencode(".tiff", DEEP[..., 0])[1].tobytes(),
    "webp": saved(picture(), "WEBP", lossless=True),
    "bmp": saved(picture(), "BMP"),
    "ppm": saved(picture(), "PPM"),
    "tiff": saved(picture(), "TIFF"),
    "grey png": saved(picture().convert("L"), "PNG"),
    "tiff with alpha": saved(RGBA, "TIFF"),
    "cmyk tiff": saved(Image.frombytes("CMYK", (7, 9), RGBA.tobytes()), "TIFF"),
    "555 bmp": bmp_of_16_bits(),
    "565 bmp": bmp_of_16_bits(0xF800, 0x7E0, 0x1F),
    **{
        f"P{kind} to {maxval}": netpbm(kind, maxval)
        for kind in (2, 3, 5, 6)
        for maxval in (1, 20, 255, 1023, 65535)
    },
    "turned tiff": turned(3, "TIFF"),
    "turned png": turned(6, "PNG"),
    **{f"exif {orientation}": turned(orientation) for orientation in range(1, 9)},
}


@pytest.mark.parametrize("kind", FILES)
def test_pixels_are_opencvs(kind):
    contents = np.frombuffer(FILES[kind], np.uint8)
    colour, grey = (Decoder(channels).decode(FILES[kind], kind) for channels in (3, 1))
    assert difference(colour, cv2.imdecode(contents, cv2.IMREAD_COLOR)) == 0
    assert difference(grey, cv2.imdecode(contents, cv2.IMREAD_GRAYSCALE)) <= 1


@pytest.mark.parametrize("kind", ["jpeg", "grey jpeg", "alpha", "grey and alpha", "clear palette"])
def test_stored_channels_are_opencvs(kind):
    expected = cv2.imdecode(np.frombuffer(FILES[kind], np.uint8), cv2.IMREAD_UNCHANGED)
    assert difference(Decoder(None).decode(FILES[kind], kind), expected) == 0


@pytest.mark.parametrize("channels", [1, 3, None])
def test_exif_and_16_bits_have_one_policy(channels, caplog):
    decoder = Decoder(channels)
    assert decoder.decode(turned(6), "turned").shape[1:] == (32, 24)
    deep = saved(Image.fromarray(np.full((2, 2), 4000, np.uint16)), "PNG")
    for name in ("first.png", "second.png"):
        assert (decoder.decode(deep, name) == 15).all()
    assert [message[:21] for message in caplog.messages] == ["first.png has 16 bits"]


def test_a_truncated_jpeg_is_kept_and_named(tmp_path, caplog):
    whole = saved(Image.fromarray(noise(64, 64, 3)), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) * 2 // 3])
    assert difference(read_image(tmp_path / "cut.jpg"), cv2.imread(str(tmp_path / "cut.jpg"))) == 0
    assert "cut.jpg is a truncated JPEG" in caplog.text


def declaring(side):
    header = b"IHDR" + struct.pack(">II", side, side) + FILES["png"][24:29]
    return FILES["png"][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES["png"][33:]


BAD = {
    "is empty": b"",
    "is a GIF": saved(picture(), "GIF"),
    "not a JPEG": b"<html>",
    "damaged": FILES["png"][:200],
    "floating-point": saved(picture().convert("F"), "TIFF"),
    "limit of 150,000,000 pixels": declaring(100_000),
    "beyond the limit": declaring(12_500),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_named(tmp_path, cause):
    (tmp_path / "bad.jpg").write_bytes(BAD[cause])
    with pytest.raises(DataError, match=rf"bad\.jpg: .*{cause}"):
        read_image(tmp_path / "bad.jpg")


@pytest.mark.filterwarnings("ignore")
def test_random_damage_raises_only_our_error():
    random, refused = np.random.default_rng(0), 0
    for contents in FILES.values():
        for _ in range(20):
            damaged = bytearray(contents)
            damaged[random.integers(min(len(contents), 160))] = random.integers(256)
            try:
                Decoder(None).decode(bytes(damaged[: random.choice([300, 10**6])]), "x")
            except DataError:
                refused += 1
    assert refused > 50


def test_resizing_is_within_one_level_of_opencv():
    random = np.random.default_rng(0)
    for trial, (*source, height, width) in enumerate(
        [
            (1, 1, 5, 5),
            (8, 8, 4, 4),
            (9, 9, 1, 1),
            (375, 500, 256, 256),
            *random.integers(1, 90, (100, 4)).tolist(),
        ]
    ):
        image = noise(*source, 3, seed=trial)
        expected = cv2.resize(image, (width, height))
        assert difference(resize(image.transpose(2, 0, 1), height, width), expected) <= 1
        floats = image.astype(np.float32)
        expected = cv2.resize(floats, (width, height))
        assert difference(resize(floats.transpose(2, 0, 1), height, width), expected) < 0.01


@pytest.mark.parametrize("extension", ENCODINGS)
def test_opencv_reads_what_we_encode(extension):
    contents = np.frombuffer(encode(planes(picture(64, 64)), extension), np.uint8)
    loss = 16 if ENCODINGS[extension][0] == "JPEG" else 0
    assert difference(planes(picture(64, 64)), cv2.imdecode(contents, cv2.IMREAD_COLOR)) <= loss


def test_a_png_cut_anywhere_is_refused_or_whole():
    whole = Decoder().decode(FILES["png"], "png")
    for end in range(len(FILES["png"])):
        with contextlib.suppress(DataError):
            assert np.array_equal(Decoder().decode(FILES["png"][:end], "png"), whole)


@pytest.mark.parametrize("kind", ["P2 to 20", "P5 to 20", "P6 to 1023"])
def test_a_netpbm_file_cut_short_is_refused(kind):
    with pytest.raises(DataError, match="damaged"):
        Decoder().decode(FILES[kind][:-20], kind)


@pytest.mark.parametrize("size", [None, (5, 9)])
@pytest.mark.parametrize("channels", [None, 1, 3])
def test_thumbnails_decoded_together_are_as_each_alone(channels, size):
    # OpenCV and Pillow choose different filters, and these are too many for one zlib block.
    files = [saved(picture(80, 90, seed), "PNG") for seed in range(4)]
    files += [cv2.imencode(".png", noise(80, 90, 3))[1].tobytes(), filtered_png(4)]
    files += [filtered_png(2), filtered_png(3), saved(picture().convert("L"), "PNG")]
    files += [saved(picture(1, 1), "PNG")]
    others = [b"", saved(picture(), "JPEG"), saved(picture(200, 200), "PNG"), files[0][:-99]]
    decoder = Decoder(channels, size)
    found = decoder.decode_thumbnails([*files, *others, filtered_png(1, rows=3)])
    assert sorted(found) == list(range(len(files)))
    for number, contents in enumerate(files):
        alone = decoder.decode_fully(contents, "")
        assert np.array_equal(found[number].pixels, alone.pixels)
        assert found[number][1:] == alone[1:]


def test_a_thumbnail_with_an_unknown_filter_is_left_to_be_explained():
    assert not Decoder().decode_thumbnails([filtered_png(1), filtered_png(9)])
    with pytest.raises(DataError, match="damaged"):
        Decoder().decode(filtered_png(9), "")


def filtered_png(kind, rows=4):
    """An RGB file of 4x4 that holds `rows` rows, each with this filter, the first included."""
    stream = zlib.compress(b"".join(bytes([kind, *row]) for row in noise(rows, 12, seed=kind)))
    chunks = [b"IHDR" + struct.pack(">IIBB3x", 4, 4, 8, 2), b"IDAT" + stream, b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
