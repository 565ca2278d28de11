"""Convert leaderboards to text tables and to one data frame."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from harness.reporting.leaderboard.ranking import Leaderboard, LeaderboardRow
from harness.reporting.result_tables import format_sample_count
from harness.reporting.table import Table, TableCell
from harness.reporting.table_values import summarize_seeds
from harness.storage.schemas import Row

_COLUMNS = [
    *("dataset", "n", "metric", "unit", "norm", "threat", "eps", "model", "defense", "author"),
    *("paper", "run", "latency", "training_seconds", "hardware", "rank", "value", "ci_low"),
    *("ci_high", "clean", "clean_low", "clean_high", "flags", "unranked_because"),
    *("certified", "certified_low", "certified_high"),
]


def create_leaderboard_tables(
    boards: list[Leaderboard], shows_run: bool, has_prose: bool
) -> Iterator[Table]:
    """Omit the columns that are empty for all entries, and the leaderboards without any value.

    has_prose: whether to add the reason why an entry is unranked, and the sentence on the lead.
    """
    for board in (board for board in boards if any(row.scores for row in board.rows)):
        rows = [_format_row(board, row) for row in board.rows]
        is_shown = {"run": shows_run, "unranked because": has_prose}
        header = [n for n in rows[0] if is_shown.get(n, True) and any(row[n] for row in rows)]
        title = f"{board.dataset}: {board.metric_name}, {board.budget_name}"
        body = [[row[name] for name in header] for row in rows]
        label_count = len({"rank", "model", "defense", "author", "run"}.intersection(header))
        title += format_sample_count(board.n)
        yield Table(title, header, body, label_count, board.lead if has_prose else "")


def _format_row(board: Leaderboard, row: LeaderboardRow) -> dict[str, TableCell]:
    details, seconds = row.entry.details, row.entry.details["training_seconds"]
    prefix = (
        ("≤ " if board.sign > 0 else "≥ ")
        if row.unranked_reason and not board.is_corruption
        else ""
    )
    # Ranked entries have the same attacks, whatever their labels are.
    scores: list[Row] = [r | {"attacks": "", "better": board.better} for r in row.scores]
    clean: list[Row] = [r | {"flags": "", "better": board.better} for r in row.clean]
    certified: list[Row] = [r | {"better": board.better} for r in row.certified]
    score_name = "mean" if board.is_corruption else "worst case"
    is_attacked = board.eps and not board.is_certified
    return {
        "rank": str(row.rank or "-"),
        **{name: details[name] for name in ("model", "defense", "author", "run")},
        score_name: summarize_seeds(scores, bool(row.rank), prefix) if is_attacked else "",
        "certified": summarize_seeds(certified, bool(row.rank)) if certified else "",
        "clean": summarize_seeds(clean, bool(row.rank)),
        "latency (ms)": f"{details['latency']:.4g}" if details["latency"] else "",
        "training (s)": f"{seconds:.0f}" if seconds else "",
        "unranked because": row.unranked_reason,
    }


def create_leaderboard_frame(document: dict[str, Any]) -> pd.DataFrame:
    """Flatten the content of leaderboard.json."""
    rows = [
        document["entries"][row["entry"]] | board | row | {"flags": " ".join(row["flags"])}
        for board in document["boards"]
        for row in board["rows"]
    ]
    dtypes = {"rank": "Int64", "latency": float, "training_seconds": float}
    return pd.DataFrame(rows, columns=_COLUMNS).astype(dtypes)
