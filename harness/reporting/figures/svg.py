"""Render a drawing as SVG, which takes its foreground color from the page that embeds it."""

import html

from harness.reporting.figures.drawing import (
    FONT_SIZE,
    MARKER_STROKE,
    Drawing,
    Layer,
    Lines,
    Marker,
    Text,
)
from harness.utils.formatting import escape_control_characters

# `MARKER_SHAPES` as relative paths, which are shorter than their vertices.
_SHAPES = "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0", "m-3.5-3.5h7v7h-7z", "m0-4.5l4.5 8h-9z"


def render_svg(drawing: Drawing) -> str:
    title, width, height, layers = drawing
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica,Arial,sans-serif" '
        f'font-size="{FONT_SIZE}" stroke-width="{MARKER_STROKE}">'
        f"<title>{_escape_xml(title)}</title>{''.join(map(_render_layer, layers))}</svg>\n"
    )


def _render_layer(layer: Layer) -> str:
    color, content = layer.color or "currentColor", "".join(map(_render_element, layer.elements))
    if layer.key is None:
        return f'<g stroke="{color}">{content}</g>'
    title = f"<title>{_escape_xml(layer.name)}</title>"
    return f'<g data-entry="{layer.key}" fill="{color}" stroke="{color}">{title}{content}</g>'


def _render_element(element: Lines | Marker | Text) -> str:
    match element:
        case Marker(x, y, shape, is_hollow):
            return f'<path d="M{x:.1f} {y:.1f}{_SHAPES[shape]}"{' fill="none"' * is_hollow}/>'
        case Lines(polylines, width, opacity, dash):
            path = "".join("M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in p) for p in polylines)
            style = f'stroke-width="{width}" opacity="{opacity}" stroke-dasharray="{dash}"'
            return f'<path d="{path}" fill="none" {style}/>' if path else ""
        case Text(x, y, text, anchor, is_vertical):
            rotation = f' transform="rotate(-90 {x:.1f} {y:.1f})"' * is_vertical
            return (
                f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="currentColor" '
                f'stroke="none"{rotation}>{_escape_xml(text)}</text>'
            )


def _escape_xml(text: str) -> str:
    return html.escape(escape_control_characters(text))
