"""Render a drawing as a PNG with a palette, at the 600 dpi that journals ask of line art."""

import io
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from PIL import Image, ImageDraw

from harness.reporting.figures.drawing import (
    FONT_SIZE,
    MARKER_STROKE,
    UNITS_PER_INCH,
    Drawing,
    Lines,
    Marker,
    Text,
    Vertices,
    blend_with_white,
    load_font,
    transliterate_text,
)

_SCALE = 5
_LINE_HEIGHT, _BASELINE = 14 * _SCALE, 11 * _SCALE


def render_png(drawing: Drawing) -> bytes:
    image = Image.new("P", (_SCALE * drawing.width, _SCALE * drawing.height), (255, 255, 255))
    canvas, file = ImageDraw.Draw(image), io.BytesIO()
    for layer in drawing.layers:
        for element in layer.elements:
            _render_element(canvas, element, layer.color)
    image.save(file, "PNG", compress_level=3, dpi=(_SCALE * UNITS_PER_INCH,) * 2)
    return file.getvalue()


def _render_element(
    canvas: ImageDraw.ImageDraw, element: Lines | Marker | Text, color: str
) -> None:
    match element:
        case Marker():
            vertices, rgb = _scale_vertices(element.vertices), blend_with_white(color, 1)
            if not element.is_hollow:
                canvas.polygon(vertices, rgb)
            canvas.line([*vertices, *vertices[:2]], rgb, round(_SCALE * MARKER_STROKE), "curve")
        case Lines(polylines, width, opacity, dash):
            rgb = blend_with_white(color, opacity)
            for polyline in polylines:
                for segment in _split_dashes(polyline, dash) if dash else [polyline]:
                    canvas.line(_scale_vertices(segment), rgb, round(_SCALE * width), "curve")
        case Text(x, y, text, anchor, is_vertical):
            mask = _render_text(transliterate_text(text))
            shift = mask.width * {"start": 0, "middle": 0.5, "end": 1}[anchor]
            left, top = _SCALE * x - shift, _SCALE * y - _BASELINE
            if is_vertical:
                left, top = _SCALE * x - _BASELINE, _SCALE * y + shift - mask.width
                mask = mask.transpose(Image.Transpose.ROTATE_90)
            canvas.bitmap((round(left), round(top)), mask, (0, 0, 0))


@lru_cache(256)
def _render_text(text: str) -> Image.Image:
    font = load_font(_SCALE * FONT_SIZE)
    mask = Image.new("1", (math.ceil(font.getlength(text, "1")) + 1, _LINE_HEIGHT))
    ImageDraw.Draw(mask).text((0, _BASELINE), text, 1, font, "ls")
    return mask


def _scale_vertices(vertices: Vertices) -> Vertices:
    return [(_SCALE * x, _SCALE * y) for x, y in vertices]


def _split_dashes(polyline: Vertices, dash: float) -> Iterator[Vertices]:
    for (x0, y0), (x1, y1) in pairwise(polyline):
        count = 2 * round(math.hypot(x1 - x0, y1 - y0) / (2 * dash)) + 1
        points = [
            (x0 + (x1 - x0) * n / count, y0 + (y1 - y0) * n / count) for n in range(count + 1)
        ]
        yield from zip(points[::2], points[1::2], strict=True)
