import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from loaderbench.datasets.image.sources.images import BadImage, TooLarge, encode, settle
from sources import distance
from tiny import picture

PICTURE = picture(1, 48, 32)
LIMIT = 10**6


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def assert_plain(settled):
    image = Image.open(io.BytesIO(settled.encoded))
    assert (image.format.lower(), image.size) == (settled.format, (settled.width, settled.height))
    assert image.mode in ("RGB", "L")
    assert "transparency" not in image.info
    assert not image.getexif()


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "jpeg", {}),
        ("L", "jpeg", {}),
        ("RGB", "jpeg", {"progressive": True}),
        ("RGB", "jpeg", {"exif": exif(1)}),
        ("RGB", "jpeg", {"exif": b"Exif\0\0nonsense"}),
        ("RGB", "png", {}),
        ("L", "png", {}),
    ],
)
def test_ordinary_files_keep_their_bytes(mode, format, options):
    encoded = encode(PICTURE.convert(mode), format, **options)
    assert settle(encoded, LIMIT) == (encoded, format, 48, 32, False, 1, False)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("P", "png", {}),
        ("P", "png", {"transparency": bytes(range(256))}),
        ("RGB", "png", {"transparency": (0, 0, 0)}),
        ("RGB", "png", {"save_all": True, "append_images": [picture(2, 48, 32)]}),
        ("RGBA", "png", {}),
        ("LA", "png", {}),
        ("1", "png", {}),
        ("RGB", "webp", {"lossless": True}),
        ("RGB", "bmp", {}),
        ("P", "gif", {"save_all": True, "append_images": [picture(2, 48, 32)]}),
        ("RGB", "tiff", {}),
        ("CMYK", "tiff", {}),
    ],
)
def test_other_kinds_become_the_same_picture_without_loss(mode, format, options):
    image = PICTURE.convert(mode)
    settled = settle(encode(image, format, **options), LIMIT)
    assert_plain(settled)
    assert (settled.format, settled.converted) == ("png", True)
    assert distance(settled.encoded, image) == 0


def test_a_cmyk_jpeg_stays_a_jpeg():
    settled = settle(encode(PICTURE.convert("CMYK"), "jpeg", quality=100), LIMIT)
    assert_plain(settled)
    assert settled.format == "jpeg"
    assert distance(settled.encoded, PICTURE) < 2


@pytest.mark.parametrize(
    ("format", "kind", "white"), [("png", "<u2", 65535), ("tiff", ">u2", 65535), ("tiff", "f4", 1)]
)
def test_deep_grey_is_rescaled_not_clipped(format, kind, white):
    grey = PICTURE.convert("L")
    deep = Image.fromarray((np.asarray(grey, float) * (white / 255)).astype(kind))
    assert distance(settle(encode(deep, format), LIMIT).encoded, grey) == 0


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_fewer_bits_stored_in_sixteen_get_the_whole_range_of_grey(bits):
    ramp = np.arange(256).reshape(16, 16)
    settled = settle(encode(Image.fromarray(np.rint(ramp * (2**bits - 1) / 255).astype("<u2")), "tiff"), LIMIT)
    assert np.array_equal(Image.open(io.BytesIO(settled.encoded)), ramp)
    assert settled.has_spare_bits


def test_sixteen_bit_colour_is_converted_though_pillow_calls_it_rgb():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.asarray(PICTURE, int) * 257)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 48, 32, 16, 2, 0, 0, 0))
    settled = settle(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""), LIMIT)
    assert settled.converted
    assert distance(settled.encoded, PICTURE) == 0


@pytest.mark.parametrize("format", ["jpeg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_applied_and_removed(format, orientation):
    options = {"jpeg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(format, {})
    settled = settle(encode(PICTURE, format, exif=exif(orientation), **options), LIMIT)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encode(PICTURE, "png", exif=exif(orientation)))))
    assert_plain(settled)
    assert distance(settled.encoded, upright) < 2


def test_a_png_without_its_last_chunk_is_written_again():
    settled = settle(encode(PICTURE, "png")[:-12], LIMIT)
    assert settled.converted
    assert distance(settled.encoded, PICTURE) == 0


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "bmp", "gif", "tiff"])
def test_truncated_files_are_bad(format):
    encoded = encode(picture(1, 200, 200), format)
    with pytest.raises(BadImage):
        settle(encoded[: len(encoded) * 3 // 4], LIMIT)


def test_postscript_is_never_handed_to_its_interpreter():
    with pytest.raises(BadImage, match="not an image"):
        settle(encode(PICTURE, "eps"), LIMIT)


def test_the_limit_on_pixels_is_ours_and_not_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    encoded = encode(PICTURE, "jpeg")
    assert settle(encoded, 48 * 32).encoded == encoded
    with pytest.raises(TooLarge):
        settle(encoded, 48 * 32 - 1)
    assert Image.MAX_IMAGE_PIXELS == 10
