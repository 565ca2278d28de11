"""Plot each leaderboard's scores against the budget, the clean score and the latency."""

import itertools
import math
import re
from typing import NamedTuple

from harness.reporting.figures.chart import STYLE_COUNT, Axis, Coordinate, Series, create_chart
from harness.reporting.figures.drawing import Drawing
from harness.reporting.figures.pdf import render_pdf
from harness.reporting.figures.png import render_png
from harness.reporting.figures.svg import render_svg
from harness.reporting.grouping import group_by
from harness.reporting.leaderboard.entries import LeaderboardEntry
from harness.reporting.leaderboard.names import name_entries
from harness.reporting.leaderboard.ranking import Leaderboard, average_rows
from harness.storage.labels import format_threat
from harness.storage.schemas import Row
from harness.utils.formatting import format_eps

_LOG_SCALE_RATIO = 30  # an axis is logarithmic if max / min exceeds this
_MIN_LATENCY_SPAN = 0.5  # timings vary between runs by more than their intervals show
_Templates = dict[LeaderboardEntry, Series]  # each entry's name and style, without points
_Front = list[tuple[float, float]]


class Plots(NamedTuple):
    """Each is None if there is no data. Leaderboards that differ only in eps share `budget`."""

    budget: Drawing | None
    clean: Drawing | None
    latency: Drawing | None


def create_plots(all_boards: list[Leaderboard]) -> list[Plots]:
    plots: list[Plots] = []
    for _, group in itertools.groupby(all_boards, lambda b: (b.dataset, b.metric, b.threat)):
        boards = list(group)
        templates = _assign_styles([row.entry for row in boards[len(boards) // 2].rows])
        budget_boards = [board for board in boards if board.eps > 0]
        curves = _plot_budgets(budget_boards, templates) if budget_boards else None
        for board in boards:
            plots += [Plots(curves, _plot_clean(board, templates), _plot_latency(board, templates))]
    return plots


def render_figure_files(boards: list[Leaderboard], plots: list[Plots]) -> dict[str, str | bytes]:
    """Return the distinct plots of each dataset's headline metric, by file name."""
    drawings: dict[str, Drawing] = {}
    for board, board_plots in zip(boards, plots, strict=True):
        for kind, drawing in board_plots._asdict().items() if board.is_headline else ():
            is_one_severity = board.is_corruption and board.eps > 0  # only the page has its plots
            if drawing and not is_one_severity and drawing not in drawings.values():
                scope = format_threat(*board.threat) if kind == "budget" else board.budget_name
                name = re.sub(r"[^a-z0-9._]+", "-", f"{board.dataset:.60}_{scope}_{kind}".lower())
                name = name.replace("-_", "_").lstrip(".-")
                drawings[f"{name}-{len(drawings)}" if name in drawings else name] = drawing
    files: dict[str, str | bytes] = {}
    for name, drawing in drawings.items():
        files[f"{name}.svg"] = render_svg(drawing)
        files |= {f"{name}.pdf": render_pdf(drawing), f"{name}.png": render_png(drawing)}
    return files


def _assign_styles(entries: list[LeaderboardEntry]) -> _Templates:
    """The best entries get a distinct style each, the same in every plot of a threat model."""
    best = sorted(entries[:STYLE_COUNT], key=lambda entry: entry.index)
    styles = {entry: style for style, entry in enumerate(best)}
    names = name_entries(entries)
    return {entry: Series(entry.index, names[entry], styles.get(entry), []) for entry in entries}


def _get_coordinate(rows: list[Row]) -> Coordinate:
    return average_rows(rows), average_rows(rows, "ci_low"), average_rows(rows, "ci_high")


def _create_score_axis(board: Leaderboard) -> Axis:
    return Axis(f"{board.score_name} {board.metric_name}")


def _plot_budgets(boards: list[Leaderboard], templates: _Templates) -> Drawing | None:
    budgets = [board.eps for board in boards]
    is_log = budgets[-1] / budgets[0] > _LOG_SCALE_RATIO
    rows_by_entry = group_by((row for board in boards for row in board.rows), lambda row: row.entry)
    series = []
    for entry, template in templates.items():
        rows = rows_by_entry[entry]
        scores = [] if is_log else [(0.0, rows[0].clean)]
        scores += [(eps, row.scores) for eps, row in zip(budgets, rows, strict=True) if row.attacks]
        points = [((eps, math.nan, math.nan), _get_coordinate(seeds)) for eps, seeds in scores]
        is_bound = not all(
            row.rank for row, board in zip(rows, boards, strict=True) if not board.is_certified
        )
        series.append(template._replace(points=points, is_bound=is_bound))
        pairs = zip(budgets, rows, strict=True)
        if points := [
            ((eps, math.nan, math.nan), _get_coordinate(r.certified))
            for eps, r in pairs
            if r.certified
        ]:
            series.append(
                template._replace(
                    name=f"{template.name}, certified", points=points, is_certified=True
                )
            )
    ticks = budgets if is_log else [0, *budgets]
    x_name = "severity" if boards[0].is_corruption else "budget"
    x_axis = Axis(f"{x_name} ({format_threat(*boards[0].threat)})", is_log, format_eps, ticks)
    has_certificates = any(item.is_certified for item in series)
    y_axis = Axis(boards[0].metric_name) if has_certificates else _create_score_axis(boards[0])
    return create_chart(series, x_axis, y_axis)


def _plot_scatter(
    board: Leaderboard,
    templates: _Templates,
    xs: list[Coordinate],
    x_axis: Axis,
    fronts: list[_Front],
) -> Drawing | None:
    series = [
        templates[row.entry]._replace(
            points=[(x, _get_coordinate(row.scores))], is_bound=not row.rank
        )
        for x, row in zip(xs, board.rows, strict=True)
    ]
    return create_chart(series, x_axis, _create_score_axis(board), fronts) if series[1:] else None


def _plot_clean(board: Leaderboard, templates: _Templates) -> Drawing | None:
    xs = [_get_coordinate(row.clean) for row in board.rows]
    x_axis = Axis(f"clean {board.metric_name}")
    return _plot_scatter(board, templates, xs, x_axis, []) if board.eps else None


def _plot_latency(board: Leaderboard, templates: _Templates) -> Drawing | None:
    """Latencies are not comparable across hardware, so each hardware has its own Pareto front."""
    timings = (
        r.entry.get_clean_rows("latency") if r.entry.details["latency"] else [] for r in board.rows
    )
    xs = list(map(_get_coordinate, timings))
    timed = [(x, row) for (x, _, _), row in zip(xs, board.rows, strict=True) if x > 0]
    if not timed:
        return None
    timed.sort(key=lambda pair: pair[0])
    fronts: dict[str, _Front] = {}
    for x, row in timed:
        if row.rank and math.isfinite(row.value):
            front = fronts.setdefault(row.entry.details["hardware"], [(x, row.value)])
            if board.sign * row.value > board.sign * front[-1][1]:
                front += [(x, front[-1][1]), (x, row.value)]
    fastest, slowest = timed[0][0], timed[-1][0]
    title = "latency (ms)" + (f", on {len(fronts)} kinds of hardware" if len(fronts) > 1 else "")
    x_axis = Axis(title, slowest / fastest > _LOG_SCALE_RATIO, min_relative_span=_MIN_LATENCY_SPAN)
    lines = [[*front, (slowest, front[-1][1])] for front in fronts.values()]
    return _plot_scatter(board, templates, xs, x_axis, lines)
