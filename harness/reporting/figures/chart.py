"""Lay out a small chart, for the HTML page and for papers.

A plotting library would take longer to import than a short run takes, and a report may have
hundreds of charts.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness.reporting.figures.drawing import (
    MARKER_SHAPES,
    MARKER_STROKE,
    Drawing,
    Layer,
    Lines,
    Marker,
    Text,
    Vertices,
)

# The Okabe-Ito palette, which color-blind readers can distinguish.
_COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31"
_GRAY = "#9aa0a6"
STYLE_COUNT = len(_COLORS) * len(MARKER_SHAPES)
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 58, 404, 12, 232
_LEGEND_TOP, _LINE_HEIGHT, _MAX_NAME_LENGTH, _MIN_TICK_SPACING = 286, 15, 58, 36

Coordinate = tuple[float, float, float]  # a value, and the bounds of its interval or NaNs
Point = tuple[Coordinate, Coordinate]
_Scale = Callable[[float], float]  # maps a value to a coordinate of the drawing


class Series(NamedTuple):
    key: int
    name: str
    style: int | None  # None is gray, and omitted from the legend
    points: list[Point]
    is_bound: bool = False  # rendered hollow and dotted
    is_certified: bool = False  # rendered with long dashes and the next marker shape


class Axis(NamedTuple):
    title: str
    is_log: bool = False
    format_tick: Callable[[float], str] = "{:g}".format
    ticks: Sequence[float] = ()
    min_relative_span: float = 0  # of a linear axis, as a fraction of its largest value


def create_chart(
    series: list[Series], x: Axis, y: Axis, fronts: Sequence[Vertices] = ()
) -> Drawing | None:
    """Return None if there is no finite point. Each of `fronts` is a dashed line."""
    series = [
        item._replace(points=[p for p in item.points if math.isfinite(p[0][0] + p[1][0])])
        for item in series
    ]
    if not (points := [point for item in series for point in item.points]):
        return None
    x_scale, x_ticks = _create_scale(x, [point[0] for point in points], _LEFT, _RIGHT)
    y_scale, y_ticks = _create_scale(y, [point[1] for point in points], _BOTTOM, _TOP)
    grid: list[Vertices] = [[(x_scale(tick), _TOP), (x_scale(tick), _BOTTOM)] for tick in x_ticks]
    grid += [[(_LEFT, y_scale(tick)), (_RIGHT, y_scale(tick))] for tick in y_ticks]
    frame: list[Lines | Text] = [
        Lines(grid, opacity=0.12),
        Lines([[(_LEFT, _TOP), (_LEFT, _BOTTOM), (_RIGHT, _BOTTOM)]]),
        *(Text(x_scale(tick), _BOTTOM + 16, x.format_tick(tick), "middle") for tick in x_ticks),
        *(Text(_LEFT - 6, y_scale(tick) + 4, y.format_tick(tick), "end") for tick in y_ticks),
        Text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, x.title, "middle"),
        Text(13, (_TOP + _BOTTOM) / 2, y.title, "middle", is_vertical=True),
        Lines([[(x_scale(a), y_scale(b)) for a, b in front] for front in fronts], dash=4),
    ]
    legend = [item for item in series if item.style is not None and item.points]
    layers = [Layer(frame), *(_plot_intervals(item, x_scale, y_scale) for item in reversed(legend))]
    layers += (_plot_series(item, x_scale, y_scale) for item in reversed(series))
    for index, item in enumerate(legend):
        baseline = _LEGEND_TOP + index * _LINE_HEIGHT
        name = item.name[:_MAX_NAME_LENGTH] + ("…" if len(item.name) > _MAX_NAME_LENGTH else "")
        elements = _create_marker(item, _LEFT, baseline - 4), Text(_LEFT + 12, baseline, name)
        layers.append(_create_layer(item, elements))
    height = _LEGEND_TOP - 8 + len(legend) * _LINE_HEIGHT
    return Drawing(f"{y.title} against {x.title}", _WIDTH, height, layers)


def _create_scale(
    axis: Axis, coordinates: list[Coordinate], start: int, end: int
) -> tuple[_Scale, list[float]]:
    """Return the scale that maps `coordinates` to the range `start` to `end`, and the ticks."""
    transform: _Scale = math.log10 if axis.is_log else float
    floor = 0 if axis.is_log else -math.inf
    values = [
        value for coordinate in coordinates for value in coordinate if floor < value < math.inf
    ]
    low, high = transform(smallest := min(values)), transform(max(values))
    padding = 0 if axis.is_log else max(0, axis.min_relative_span * high - (high - low)) / 2
    low, high = low - padding, high + padding
    margin = 0.05 * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1)
    low, high = low - margin, high + margin

    def get_pixel(value: float) -> float:
        value = value if value > floor else smallest
        return start + (end - start) * (transform(value) - low) / (high - low)

    if axis.is_log:
        digits = (1, 2, 5) if high - low < 3 else (1,)
        default = [n * 10.0**p for p in range(math.floor(low), math.ceil(high)) for n in digits]
    else:
        unit = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(n * unit for n in (1, 2, 5, 10) if (high - low) / (n * unit) <= 6)
        default = [n * step for n in range(int(low / step), int(high / step) + 1)]
    ticks: list[float] = []
    for tick in axis.ticks or default:
        spacing = abs(get_pixel(tick) - get_pixel(ticks[-1])) if ticks else math.inf
        if low <= transform(tick) <= high and spacing > _MIN_TICK_SPACING:
            ticks.append(tick)
    return get_pixel, ticks


def _plot_intervals(series: Series, x_scale: _Scale, y_scale: _Scale) -> Layer:
    bars = [[(x[0], y[1]), (x[0], y[2])] for x, y in series.points if math.isfinite(sum(y))]
    bars += [[(x[1], y[0]), (x[2], y[0])] for x, y in series.points if math.isfinite(sum(x))]
    scaled_bars = [[(x_scale(x), y_scale(y)) for x, y in bar] for bar in bars]
    return _create_layer(series, [Lines(scaled_bars, MARKER_STROKE, opacity=0.45)])


def _plot_series(series: Series, x_scale: _Scale, y_scale: _Scale) -> Layer:
    centers = [(x_scale(x[0]), y_scale(y[0])) for x, y in series.points]
    elements: list[Lines | Marker] = []
    if len(centers) > 1:
        dash = 7 if series.is_certified else 2.5 * series.is_bound
        elements.append(Lines([centers], MARKER_STROKE, dash=dash))
    if series.style is not None or len(centers) == 1:
        elements += (_create_marker(series, x, y) for x, y in centers)
    return _create_layer(series, elements)


def _create_marker(series: Series, x: float, y: float) -> Marker:
    shape = ((series.style or 0) // len(_COLORS) + series.is_certified) % len(MARKER_SHAPES)
    return Marker(x, y, shape, series.is_bound)


def _create_layer(series: Series, elements: Sequence[Lines | Marker | Text]) -> Layer:
    color = _GRAY if series.style is None else _COLORS[series.style % len(_COLORS)]
    return Layer(elements, color, series.key, series.name)
