"""The primitives of a figure, which each file format renders. The y axis points down."""

import math
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple, cast

from PIL import ImageFont

from harness.utils.formatting import escape_control_characters

FONT_SIZE, MARKER_STROKE = 11, 1.4
UNITS_PER_INCH = 120  # a chart is 3.5 inches wide, as a column of a paper is
Vertices = Sequence[tuple[float, float]]
MARKER_SHAPES: tuple[Vertices, ...] = (
    [(4 * math.cos(n * math.tau / 24), 4 * math.sin(n * math.tau / 24)) for n in range(24)],
    [(-3.5, -3.5), (3.5, -3.5), (3.5, 3.5), (-3.5, 3.5)],
    [(0, -4.5), (4.5, 3.5), (-4.5, 3.5)],
)


class Lines(NamedTuple):
    polylines: Sequence[Vertices]
    width: float = 1
    opacity: float = 1
    dash: float = 0  # the length of each dash and each gap


class Marker(NamedTuple):
    x: float
    y: float
    shape: int  # an index of MARKER_SHAPES
    is_hollow: bool

    @property
    def vertices(self) -> Vertices:
        return [(self.x + x, self.y + y) for x, y in MARKER_SHAPES[self.shape]]


class Text(NamedTuple):
    x: float
    y: float  # of the baseline
    text: str
    anchor: Literal["start", "middle", "end"] = "start"
    is_vertical: bool = False


class Layer(NamedTuple):
    """Texts always have the foreground color."""

    elements: Sequence[Lines | Marker | Text]
    color: str = ""  # as #rrggbb; empty for the foreground color
    key: int | None = None  # with `name`, the series that it shows
    name: str = ""


class Drawing(NamedTuple):
    title: str
    width: int
    height: int
    layers: Sequence[Layer]


def blend_with_white(color: str, opacity: float) -> tuple[int, ...]:
    channels = bytes.fromhex(color[1:] or "000000")
    return tuple(round(255 + opacity * (channel - 255)) for channel in channels)


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load the TrueType font that Pillow bundles, so that a figure is the same on any machine."""
    return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))


def transliterate_text(text: str) -> str:
    """Convert `text` to ASCII, which is what the font covers."""

    def convert_character(char: str) -> str:
        name = unicodedata.name(char, "")
        if name.startswith("GREEK SMALL LETTER"):
            return name.split()[-1].lower()
        return "" if unicodedata.combining(char) else char

    decomposed = unicodedata.normalize("NFKD", escape_control_characters(text))
    return "".join(map(convert_character, decomposed)).encode("ascii", "backslashreplace").decode()
