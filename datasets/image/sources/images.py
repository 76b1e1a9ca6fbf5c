"""Check and convert an image once, so that every library and decoder gets the same pixels from it."""

import io
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from loaderbench.datasets.image.record import ImageFormat

# A file with one of these suffixes must be an image. Any other is one if it starts like one.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)
SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL)
# Not all that Pillow knows: some of its readers start other programs.
READERS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
QUALITY = 95
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_BIT_DEPTH = 24  # its offset in the file
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the metadata, and can fail on malformed entries.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImage(Exception):
    """The message says what is wrong with the file."""


class TooLarge(BadImage):
    pass


class Settled(NamedTuple):
    encoded: bytes
    format: ImageFormat
    width: int
    height: int
    converted: bool
    orientation: int  # the EXIF orientation that was applied; 1 is none
    has_spare_bits: bool = False  # its values need fewer bits than the 16 in which they are stored


def encode(image: Image.Image, format: ImageFormat, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def settle(encoded: bytes, max_pixels: int, convert: bool = True) -> Settled:
    """An upright JPEG or PNG of 8-bit RGB or grey keeps its bytes. Anything else is converted to one.

    Without `convert` the image is only checked: no bytes come back, and `converted` says whether it would have been.
    """
    if not encoded:
        raise BadImage("the file is empty")
    pillows_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # ours takes its place
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata, which no loader reads
            try:
                return _settle(encoded, max_pixels, convert)
            except ValueError:  # Pillow refuses a PNG whose profile or text unpacks to more than a megabyte
                if not (convert and encoded.startswith(PNG_SIGNATURE)):
                    raise
                return _settle(_without_metadata(encoded), max_pixels, convert)._replace(converted=True)
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("not an image in a format that can be read") from None
    except Exception as error:  # a damaged file can raise nearly anything in Pillow's parsers
        raise BadImage(str(error) or type(error).__name__) from None
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit


def _open(encoded: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(encoded), formats=[reader for reader in READERS if reader in Image.OPEN])


def _without_metadata(png: bytes) -> bytes:
    kept, at = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while at < len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4])  # its length, type and checksum take four bytes each
        if png[at + 4 : at + 8] not in (b"iCCP", b"zTXt", b"iTXt", b"tEXt"):
            kept.append(png[at:end])
        at = end
    return b"".join(kept)


def _settle(encoded: bytes, max_pixels: int, convert: bool) -> Settled:
    image = _open(encoded)
    width, height = image.size
    if width * height > max_pixels:
        raise TooLarge(f"{width}x{height} pixels are more than the limit of {max_pixels:,} (dataset.max_pixels)")
    is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    if not is_jpeg:
        image.load()  # first, because a PNG's EXIF may follow its pixels, and a TIFF turns itself
    orientation = _orientation(image)
    if orientation == 1 and image.mode in ("RGB", "L") and (is_jpeg or _is_plain_png(image, encoded)):
        image.draft(None, (1, 1))  # a JPEG is still read to its end, but several times faster
        image.load()
        return Settled(encoded if convert else b"", "jpeg" if is_jpeg else "png", width, height, False, 1)

    image.load()
    if not convert:
        return Settled(b"", "jpeg" if is_jpeg else "png", *image.size, True, 1)
    upright, has_spare_bits = _eight_bits(image if orientation == 1 else image.transpose(TURNS[orientation]))
    upright.info = {}
    if is_jpeg:  # as a PNG, a photograph would be several times larger and slower to decode than the user's own
        subsampling = max(0, JpegImagePlugin.get_sampling(image))
        encoded = encode(upright, "jpeg", quality=QUALITY, subsampling=subsampling)
    else:
        encoded = encode(upright, "png")
    return Settled(encoded, "jpeg" if is_jpeg else "png", *upright.size, True, orientation, has_spare_bits)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, OSError):
        return 1
    return int(orientation) if orientation is not None and orientation in TURNS else 1


def _is_plain_png(image: Image.Image, encoded: bytes) -> bool:
    # Pillow calls 16-bit colour "RGB" too, and forgives bad checksums that other decoders refuse.
    if image.format != "PNG" or encoded[PNG_BIT_DEPTH] != 8 or {"transparency", "loop"} & image.info.keys():
        return False
    try:
        _open(encoded).verify()
    except (SyntaxError, OSError):
        return False
    return True


def _eight_bits(image: Image.Image) -> tuple[Image.Image, bool]:
    """Also whether it had spare bits. Sensors store 10, 12 or 14 bits in 16, which would come out almost black."""
    if not image.mode.startswith(("I", "F")):
        return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"), False
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)  # `convert` would clip them at 255
    brightest = float(values.max())
    whites = [1] if image.mode == "F" else [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
    white = next((white for white in whites if brightest <= white), brightest)
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8)), white in whites[:-1]
