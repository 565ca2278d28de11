"""Render index.html: one file with its data, style, script and images, which loads nothing else."""

import base64
import hashlib
import html
from importlib.resources import files
from string import Template
from typing import Any

from harness.reporting.figures.svg import render_svg
from harness.reporting.flag_descriptions import collect_flags, describe_flag
from harness.reporting.json_format import format_json
from harness.reporting.leaderboard.breakdowns import collect_slices, collect_worst_samples
from harness.reporting.leaderboard.plots import Plots
from harness.reporting.leaderboard.ranking import Leaderboard, LeaderboardRow
from harness.reporting.requirement_checks import Verdict, format_requirement, format_row_name
from harness.storage.labels import format_cell_name

_MAX_GALLERY_BYTES = 16 * 2**20
_SCRIPT_NAMES = "elements.js", "verdict.js", "table.js", "breakdowns.js", "figures.js", "page.js"


def render_page(
    name: str, json_text: str, boards: list[Leaderboard], plots: list[Plots], verdict: Verdict
) -> str:
    directory = files("harness.reporting.leaderboard") / "templates"
    template, style, *scripts = (
        (directory / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPT_NAMES)
    )
    script = "\n".join(['"use strict";', *scripts])
    drawings = {id(drawing): drawing for items in plots for drawing in items if drawing}
    indices = {key: index for index, key in enumerate(drawings)}  # leaderboards share plots
    assets = {
        "plotIndices": [[indices.get(id(drawing)) for drawing in items] for items in plots],
        "plots": list(map(render_svg, drawings.values())),
        "flags": [
            {row.entry.index: _describe_flags(row) for row in board.rows} for board in boards
        ],
        "galleries": _read_galleries(boards),
        "slices": list(map(collect_slices, boards)),
        "worstSamples": list(map(collect_worst_samples, boards)),
        "verdict": _describe_verdict(verdict),
    }
    return Template(template).substitute(
        title=html.escape(name),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a <, no text can close its script element.
        leaderboard=json_text.replace("<", "\\u003c"),
        assets=format_json(assets).replace("<", "\\u003c"),
    )


def _describe_flags(row: LeaderboardRow) -> dict[str, str]:
    return {flag: describe_flag(flag, r, []) for r in row.scores for flag in collect_flags([r])}


def _describe_verdict(verdict: Verdict) -> dict[str, Any]:
    """Add the texts that the page shows, and keep only the rows that do not meet a requirement."""

    def describe_row(row: Any) -> dict[str, Any]:
        return row | {
            "name": f"{format_row_name(row)} / seed {row['seed']} / {format_cell_name(row)}"
        }

    requirements = [
        result
        | {"text": format_requirement(result["requirement"])}
        | {"rows": [describe_row(row) for row in result["rows"] if row["status"] != "met"]}
        for result in verdict["requirements"]
    ]
    failed_cells = list(map(describe_row, verdict["failed_cells"]))
    return {**verdict, "requirements": requirements, "failed_cells": failed_cells}


def _read_galleries(boards: list[Leaderboard]) -> dict[int, list[dict[str, object]]]:
    """Read the galleries in order of rank until they exceed `_MAX_GALLERY_BYTES`."""
    rows = (pair for board in boards if board.is_headline for pair in enumerate(board.rows))
    galleries, remaining_bytes = {}, _MAX_GALLERY_BYTES
    for entry in dict.fromkeys(row.entry for _, row in sorted(rows, key=lambda pair: pair[0])):
        if remaining_bytes > 0 and (panels := entry.read_gallery()):
            galleries[entry.index] = [p | {"image": _create_data_url(p["image"])} for p in panels]
            remaining_bytes -= sum(len(panel["image"]) + 200 for panel in panels)
    return galleries


def _create_data_url(image: str) -> str:
    return image and f"data:image/{'png' if image.startswith('iVBOR') else 'jpeg'};base64,{image}"
