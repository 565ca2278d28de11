"""Collect what the page shows below a leaderboard: its slices and its worst samples."""

import math
from typing import Any

from harness.reporting.grouping import group_by
from harness.reporting.leaderboard.ranking import Leaderboard, LeaderboardRow, average_rows
from harness.reporting.samples import find_worst_samples
from harness.storage.sample_values import decode_sample_values
from harness.storage.schemas import Row

_MAX_SLICES = 20  # per tag


def collect_slices(board: Leaderboard) -> list[dict[str, Any]]:
    """For each tag, return its slices with each entry's [value, low, high, clean value].

    Of more than `_MAX_SLICES`, those are kept in which any entry has the worst values.
    """
    cells: dict[tuple[str, str], dict[int, list[float]]] = {}
    counts: dict[tuple[str, str], int] = {}
    for row in (row for row in board.rows if row.scores and not board.is_certified):
        metric, slices = row.scores[0]["metric"], row.entry.slice_rows
        for key, seeds in slices.get((metric, *board.threat, board.eps), {}).items():
            if row.entry.has_all_seeds(seeds):
                clean = slices.get((metric, "", "", 0), {}).get(key, [])
                bounds = average_rows(seeds, "ci_low"), average_rows(seeds, "ci_high")
                values = [average_rows(seeds), *bounds, average_rows(clean)]
                cells.setdefault(key, {})[row.entry.index] = values
                counts[key] = max(counts.get(key, 0), seeds[0]["n"])

    def get_worst_score(key: tuple[str, str]) -> float:
        scores = (board.sign * values[0] for values in cells[key].values())
        return min((score for score in scores if not math.isnan(score)), default=math.inf)

    tags = []
    for tag, keys in group_by(cells, lambda key: key[0]).items():
        shown = keys if len(keys) <= _MAX_SLICES else sorted(keys, key=get_worst_score)
        columns = [{"name": k[1], "n": counts[k], "cells": cells[k]} for k in shown[:_MAX_SLICES]]
        tags.append({"tag": tag, "count": len(keys), "columns": columns})
    return tags


def collect_worst_samples(board: Leaderboard) -> dict[int, list[tuple[str, float, float]]]:
    """By entry, return the id, value and clean value of the samples with the worst values."""
    samples = {row.entry.index: _list_worst_samples(board, row) for row in board.rows}
    return {index: items for index, items in samples.items() if items}


def _list_worst_samples(board: Leaderboard, row: LeaderboardRow) -> list[tuple[str, float, float]]:
    worst = find_worst_samples(row.scores, board.better)
    if not (worst and (ids := row.entry.variants[0].read_sample_ids())):
        return []
    clean = _average_samples(row.clean, list(worst))
    return [(ids[index], value, clean[index]) for index, value in worst.items()]


def _average_samples(seed_rows: list[Row], indices: list[int]) -> dict[int, float]:
    """Return the mean over the seeds of each sample in `indices`, or NaN if it has no value."""
    seeds = list(filter(None, map(decode_sample_values, seed_rows)))
    values = {i: [float(v) for s in seeds for v in s.values[s.indices == i]] for i in indices}
    return {i: sum(items) / len(items) if items else math.nan for i, items in values.items()}
