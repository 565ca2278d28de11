"""Render a drawing as a one-page vector PDF, with its font embedded as publishers require."""

import zlib
from functools import cache
from itertools import accumulate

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

_SCALE = 72 / UNITS_PER_INCH
_GLYPH_UNITS, _CHARACTER_CODES = 1000, range(32, 127)


def render_pdf(drawing: Drawing) -> bytes:
    width, height = _SCALE * drawing.width, _SCALE * drawing.height
    commands = [f"{_SCALE} 0 0 {-_SCALE} 0 {height:.2f} cm"]
    commands += (
        _render_element(e, layer.color) for layer in drawing.layers for e in layer.elements
    )
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 %.2f %.2f] /Contents 4 0 R "
        b"/Resources << /Font << /F 5 0 R >> >> >>" % (width, height),
        _create_stream("\n".join(commands).encode()),
        *_create_font_objects(),
    ]
    chunks = [b"%PDF-1.4\n%\xff\xff\xff\xff\n"]
    chunks += (b"%d 0 obj\n%b\nendobj\n" % item for item in enumerate(objects, 1))
    *offsets, table_offset = accumulate(map(len, chunks))
    size = len(objects) + 1
    chunks.append(b"xref\n0 %d\n0000000000 65535 f \n" % size)
    chunks += (b"%010d 00000 n \n" % offset for offset in offsets)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n"
    return b"".join(chunks) + trailer % (size, table_offset)


def _render_element(element: Lines | Marker | Text, color: str) -> str:
    match element:
        case Marker():
            rgb, paint = _format_color(color, 1), "s" if element.is_hollow else "b"
            path = _format_path(element.vertices)
            return f"{rgb} RG {rgb} rg {MARKER_STROKE} w [] 0 d {path} {paint}"
        case Lines(polylines, width, opacity, dash):
            style = f"{_format_color(color, opacity)} RG {width} w [{dash or ''}] 0 d"
            return f"{style} {' '.join(map(_format_path, polylines))} S" if polylines else ""
        case Text(x, y, text, anchor, is_vertical):
            codes = transliterate_text(text).encode()
            length = FONT_SIZE * sum(_get_widths()[code] for code in codes) / _GLYPH_UNITS
            shift = -length * {"start": 0, "middle": 0.5, "end": 1}[anchor]
            matrix = f"{'0 -1 -1 0' if is_vertical else '1 0 0 -1'} {x:.2f} {y:.2f}"
            return f"0 g BT /F {FONT_SIZE} Tf {matrix} Tm {shift:.2f} 0 Td <{codes.hex()}> Tj ET"


def _format_color(color: str, opacity: float) -> str:
    return " ".join(f"{channel / 255:.3f}" for channel in blend_with_white(color, opacity))


def _format_path(vertices: Vertices) -> str:
    return " ".join(f"{x:.2f} {y:.2f} {'l' if n else 'm'}" for n, (x, y) in enumerate(vertices))


def _create_stream(content: bytes, entries: bytes = b"") -> bytes:
    compressed = zlib.compress(content)
    header = b"<< /Length %d /Filter /FlateDecode %b >>" % (len(compressed), entries)
    return b"%b\nstream\n%b\nendstream" % (header, compressed)


@cache
def _get_widths() -> dict[int, int]:
    return {code: round(load_font(_GLYPH_UNITS).getlength(chr(code))) for code in _CHARACTER_CODES}


@cache
def _create_font_objects() -> tuple[bytes, ...]:
    """Return objects 5 to 7: the font, its descriptor and its file."""
    font = load_font(_GLYPH_UNITS)
    name, (ascent, descent) = "".join(map(str, font.getname())).replace(" ", ""), font.getmetrics()
    dictionary = (
        f"<< /Type /Font /Subtype /TrueType /BaseFont /{name} /Encoding /WinAnsiEncoding "
        f"/FirstChar {_CHARACTER_CODES[0]} /LastChar {_CHARACTER_CODES[-1]} "
        f"/Widths [{' '.join(map(str, _get_widths().values()))}] /FontDescriptor 6 0 R >>"
    )
    descriptor = (
        f"<< /Type /FontDescriptor /FontName /{name} /Flags 32 /ItalicAngle 0 /StemV 80 "
        f"/FontBBox [0 {-descent} {_GLYPH_UNITS} {ascent}] /Ascent {ascent} /Descent {-descent} "
        f"/CapHeight {ascent} /FontFile2 7 0 R >>"
    )
    file = _create_stream(font.font_bytes, b"/Length1 %d" % len(font.font_bytes))
    return dictionary.encode(), descriptor.encode(), file
