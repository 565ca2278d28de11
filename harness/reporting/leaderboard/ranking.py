"""Build one leaderboard for each set of samples, metric, threat model and budget."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

from harness.reporting.eligibility import get_blocking_reason
from harness.reporting.flag_descriptions import collect_flags
from harness.reporting.grouping import group_by
from harness.reporting.leaderboard.entries import LeaderboardEntry
from harness.reporting.leaderboard.names import name_datasets, name_entries, name_metrics
from harness.reporting.leaderboard.significance import compare_scores, describe_lead
from harness.reporting.result_tables import add_note
from harness.reporting.runs import ThreatKey
from harness.storage.labels import format_budget, format_eps_label
from harness.storage.schemas import ALL_SEVERITIES, CERTIFIED, MEAN, WORST_CASE, Row
from harness.utils.formatting import format_eps

_NO_THREAT = "", ""


@dataclass
class LeaderboardRow:
    """An entry's results on one leaderboard. Each list has one result row per seed."""

    entry: LeaderboardEntry
    scores: list[Row]  # the mean, or the worst case; if that is incomplete, the tightest bound
    clean: list[Row]
    attacks: dict[str, list[Row]]
    unranked_reason: str
    certified: list[Row]  # empty unless every seed has a value
    rank: int | None = None

    @property
    def value(self) -> float:
        return average_rows(self.scores)

    def to_json(self) -> dict[str, Any]:
        return {
            "entry": self.entry.index,
            "rank": self.rank,
            "value": self.value,
            "ci_low": average_rows(self.scores, "ci_low"),
            "ci_high": average_rows(self.scores, "ci_high"),
            "clean_low": average_rows(self.clean, "ci_low"),
            "clean_high": average_rows(self.clean, "ci_high"),
            "clean": average_rows(self.clean),
            "certified": average_rows(self.certified),
            "certified_low": average_rows(self.certified, "ci_low"),
            "certified_high": average_rows(self.certified, "ci_high"),
            "flags": sorted(collect_flags(self.scores)),
            "unranked_because": self.unranked_reason,
            "attacks": {label: average_rows(rows) for label, rows in self.attacks.items()},
        }


@dataclass
class Leaderboard:
    """The field names are keys of leaderboard.json."""

    dataset: str
    n: int
    metric: str
    unit: str
    better: str
    is_headline: bool
    threat: ThreatKey
    eps: float
    id: str  # the same in every report that has this leaderboard
    is_certified: bool = False  # no entry is attacked at this budget, so certificates are ranked
    is_corruption: bool = False  # the mean over corruptions is ranked
    parent: str = ""  # with `part`, the metric of which this one is a part
    part: str = ""
    lead: str = ""  # a sentence on whether the first entry is significantly better than the second
    rows: list[LeaderboardRow] = field(default_factory=list)

    @property
    def budget_name(self) -> str:
        return format_budget(*self.threat, self.eps)

    @property
    def metric_name(self) -> str:
        return add_note(self.metric, self.unit)

    @property
    def score_name(self) -> str:
        if self.is_corruption:
            return MEAN
        return CERTIFIED if self.is_certified else WORST_CASE if self.eps else "clean"

    @property
    def sign(self) -> int:
        return 1 if self.better == "higher" else -1

    def to_json(self) -> dict[str, Any]:
        labels = {"norm": self.threat[0], "threat": self.threat[1]}
        labels["budget"] = format_eps_label(self.eps)
        fields = {name: value for name, value in vars(self).items() if name != "rows"}
        return fields | labels | {"rows": [row.to_json() for row in self.rows]}


def average_rows(rows: list[Row], key: Literal["value", "ci_low", "ci_high"] = "value") -> float:
    """Average over seeds. The averaged bounds are a conservative interval for the mean."""
    return sum(float(row.get(key, math.nan)) for row in rows) / len(rows) if rows else math.nan


def build_leaderboards(entries: list[LeaderboardEntry]) -> list[Leaderboard]:
    groups = group_by(entries, lambda entry: entry.metadata["samples"]).values()
    return list(chain(*map(_build_dataset_boards, name_datasets(list(groups)), groups)))


def _build_dataset_boards(title: str, entries: list[LeaderboardEntry]) -> Iterator[Leaderboard]:
    metadata = entries[0].metadata
    labels_by_key: dict[str, dict[LeaderboardEntry, str]] = {}  # each entry's label for a metric
    budgets: dict[ThreatKey, set[float]] = {}
    attacked: set[tuple[ThreatKey, float]] = set()
    for entry in entries:
        for label, metric in entry.metrics.items():
            labels_by_key.setdefault(metric["key"], {}).setdefault(entry, label)
        for attack in entry.metadata["attacks"]:
            budgets.setdefault(threat := (attack["norm"], attack["threat"]), set())
            budgets[threat].update(attack["budgets"])
            attacked.update((threat, eps) for eps in attack["budgets"])
        for _, norm, restriction, eps in entry.certified_rows:
            budgets.setdefault((norm, restriction), set()).add(eps)
    corruption_threats = {threat for entry in entries for threat in entry.corruption_threats}
    for threat in corruption_threats:
        budgets[threat].add(ALL_SEVERITIES)
        attacked.add((threat, ALL_SEVERITIES))
    metrics = sorted(labels_by_key.values(), key=lambda m: metadata["headline"] not in m.values())
    names = name_metrics(metrics)
    cells = [(threat, eps) for threat in budgets for eps in sorted(budgets[threat]) if eps]
    missing = {
        (threat, eps): dict(
            _find_missing_attacks(entries, threat, eps, threat in corruption_threats)
        )
        for threat, eps in cells
    }
    for name, labels in zip(names, metrics, strict=True):
        metric = next(entry.metrics[label] for entry, label in labels.items())
        is_measured = any(label in entry.metadata["metrics"] for entry, label in labels.items())
        traits = name, str(metric["unit"]), metric["better"], name == names[0]
        for (threat, eps), reasons in (missing or {(_NO_THREAT, 0): {}}).items():
            board_id = _hash_identity(metadata["samples"], metric["key"], *threat, float(eps))
            board = Leaderboard(title, int(metadata["n"]), *traits, threat, eps, board_id)
            board.is_certified = bool(eps) and (threat, eps) not in attacked
            board.is_corruption = threat in corruption_threats
            board.rows = [_create_row(board, e, labels[e], reasons.get(e, "")) for e in labels]
            if board.is_certified and not any(row.scores for row in board.rows):
                continue
            if not (is_measured or any(row.scores and board.is_corruption for row in board.rows)):
                continue
            _assign_ranks(board)
            _set_part(board)
            board.lead = _describe_lead(board)
            yield board


def _hash_identity(*parts: str | float) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _set_part(board: Leaderboard) -> None:
    if row := next((row.scores[0] for row in board.rows if row.scores), None):
        board.parent = row.get("parent") or row.get("family", "")
        board.part = board.parent and board.metric.removeprefix(f"{board.parent}-")


def _describe_lead(board: Leaderboard) -> str:
    ranked = [row for row in board.rows if row.rank]
    if len(ranked) < 2:
        return ""
    names = name_entries([row.entry for row in board.rows])
    first, second = ranked[:2]
    return describe_lead(names[first.entry], names[second.entry], first.scores, second.scores)


def _find_missing_attacks(
    entries: list[LeaderboardEntry], threat: ThreatKey, max_eps: float, is_corruption: bool
) -> Iterator[tuple[LeaderboardEntry, str]]:
    """Yield each entry that is missing an attack of another entry, with a description."""
    actual = {e: e.variants[0].get_attacks(threat, max_eps, is_corruption) for e in entries}
    expected = {cell: label for attacks in actual.values() for cell, label in attacks.items()}
    for entry, attacks in actual.items():
        if missing := [cell for cell in expected if cell not in attacks]:
            label, eps = expected[missing[0]], missing[0][1]
            has_label = (label, eps) in {(name, cell[1]) for cell, name in attacks.items()}
            suffix = " with other options" if has_label else ""
            suffix += f" and {len(missing) - 1} more" if missing[1:] else ""
            yield entry, f"missing {label} at {format_eps(eps)}{suffix}"


def _create_row(
    board: Leaderboard, entry: LeaderboardEntry, metric: str, unranked_reason: str
) -> LeaderboardRow:
    clean = entry.get_clean_rows(metric)
    certified = entry.certified_rows.get((metric, *board.threat, board.eps), [])
    certified = certified if entry.has_all_seeds(certified) else []
    if board.is_certified:
        reason = _get_unreliability_reason(entry, certified) if certified else "no certificate"
        return LeaderboardRow(entry, certified, clean, {}, reason, certified)
    attacks = dict(entry.rows.get((metric, *board.threat, board.eps), {}))
    scores = attacks.pop(WORST_CASE if board.eps else "none", [])
    if board.is_corruption:
        scores = attacks.pop(MEAN, [])
    if not entry.has_all_seeds(scores):
        errors = [row["error"] for row in [*clean, *scores] if row["status"] != "ok"]
        unranked_reason = errors[0] if errors else unranked_reason or "not finished"
        bounds = [
            rows
            for (label, norm, threat, eps), by_attack in entry.rows.items()
            if label == metric and eps <= board.eps and (norm, threat) in (board.threat, _NO_THREAT)
            for rows in by_attack.values()
            if entry.has_all_seeds(rows) and not math.isnan(average_rows(rows))
        ]
        bounds = [] if board.is_corruption else bounds  # no single cell bounds a mean
        scores = min(bounds, key=lambda rows: board.sign * average_rows(rows), default=[])
    unranked_reason = unranked_reason or _get_unreliability_reason(entry, scores)
    return LeaderboardRow(entry, scores, clean, attacks, str(unranked_reason), certified)


def _get_unreliability_reason(entry: LeaderboardEntry, scores: list[Row]) -> str:
    """Any one seed can prevent the entry from being ranked."""
    if math.isnan(average_rows(scores)):
        return "the metric is undefined on these samples"
    if any(variant.is_partial for variant in entry.variants):
        return "not finished"
    reasons = map(get_blocking_reason, scores, (variant.rows for variant in entry.variants))
    return next(filter(None, reasons), "")


def _assign_ranks(board: Leaderboard) -> None:
    """Sort the rows. A row ties with the first row of the current rank, unless they differ."""

    def get_sort_key(row: LeaderboardRow) -> tuple[bool, float]:
        signed_value = math.inf if math.isnan(row.value) else -board.sign * row.value
        return bool(row.unranked_reason), signed_value

    board.rows.sort(key=get_sort_key)
    leader = None
    for position, row in enumerate(board.rows, 1):
        if not row.unranked_reason:
            if leader is None or compare_scores(leader.scores, row.scores).is_significant:
                leader, row.rank = row, position
            row.rank = leader.rank
