import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness import BadInput, read_image
from harness_classification.datasets.preprocessing import ImageDecoder
from harness_classification.datasets.small_png import decode_small_png


def encode_png(mode, width, height, **options):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "png", **options)
    return file.getvalue()


@given(st.sampled_from(["RGB", "L", "RGBA", "P", "1"]), st.integers(1, 40), st.integers(1, 40))
def test_pixels_equal_those_of_the_general_reader(mode, width, height):
    content = encode_png(mode, width, height)
    expected = np.asarray(read_image(io.BytesIO(content), "RGB")).transpose(2, 0, 1)
    assert (ImageDecoder().decode(content, "image") == expected).all()
    assert (decode_small_png(content, "RGB") is not None) == (mode == "RGB")


@pytest.mark.parametrize("index", [19, 41])
def test_a_damaged_header_or_stream_is_an_error(index):
    content = bytearray(encode_png("RGB", 8, 8))
    content[index] ^= 0x0F
    with pytest.raises(BadInput, match="damaged"):
        ImageDecoder().decode(bytes(content), "image")
