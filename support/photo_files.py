"""Which files are photos, and decoding one."""

import math
import warnings
from contextlib import suppress
from pathlib import Path

from PIL import Image

from support.errors import InputError

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

FORMATS = ("JPEG", "JPEG2000", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF", "HEIF")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
SUFFIXES |= {".heic", ".heif", ".avif"}  # Without a decoder, these get an error.
SUFFIXES -= {".pfm"}  # It holds depths, not a photo.
MAX_PIXELS = 80_000_000  # once decoded
Image.MAX_IMAGE_PIXELS = 250_000_000  # Pillow refuses a header that claims twice this.


def decode(path: str | Path, at_least: float | None = None) -> Image.Image:
    """The file's pixels. A JPEG is reduced as far as leaves its sides `at_least` that long."""
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of large photos, and of odd tags in them.
        is_heic = file.peek(12)[4:].startswith((b"ftyphe", b"ftypmif1", b"ftypmsf1"))
        try:
            image = Image.open(file)  # This reads the header alone.
            if at_least:
                image.draft(None, (math.ceil(at_least), math.ceil(at_least)))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            return image
        except Image.DecompressionBombError:
            problem = f"has more than {MAX_PIXELS:,} pixels. Shrink or remove it."
        except Exception:  # What a broken file raises depends on its format, and where it broke.
            problem = "is empty, cut short or in a format that can't be read. Replace or remove it."
    if is_heic and "HEIF" not in Image.OPEN:
        problem = "is a HEIC photo, which needs: pip install pillow-heif"
    raise InputError(f"{path} {problem}")
