"""Passes a small PNG straight to Pillow's decoder, since `Image.open` takes as long as decoding."""

import struct
import zlib

from PIL import Image

MAX_BYTES = 2**16
_MAX_SIDE = 256
_PREFIX, _SUFFIX = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">16xII5sII4s")  # up to the content of the second chunk
_FORMATS = {"RGB": b"\x08\x02\0\0\0", "L": b"\x08\0\0\0\0"}  # 8 bits, not interlaced


def decode_small_png(content: bytes, mode: str) -> Image.Image | None:
    """Return None unless `content` is an intact PNG in `mode` with only one data chunk."""
    if not (content.startswith(_PREFIX) and content.endswith(_SUFFIX, _HEADER.size)):
        return None
    width, height, pixel_format, checksum, length, name = _HEADER.unpack_from(content)
    expected = _FORMATS[mode], zlib.crc32(content[12:29]), len(content) - _HEADER.size - 16, b"IDAT"
    if (pixel_format, checksum, length, name) != expected:
        return None
    if not 0 < min(width, height) <= max(width, height) <= _MAX_SIDE:
        return None
    try:
        return Image.frombytes(mode, (width, height), content[_HEADER.size :], "zip", mode)
    except ValueError:
        return None
