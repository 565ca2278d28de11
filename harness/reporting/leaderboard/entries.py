"""A leaderboard entry is one model and defense on one set of samples, with all of its seeds."""

from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from statistics import fmean
from typing import Any

from harness.reporting.environments import merge_environments
from harness.reporting.grouping import group_by
from harness.reporting.runs import Run, StoredVariant, ThreatKey
from harness.storage.labels import COMPONENT_KINDS
from harness.storage.schemas import (
    AttackMetadata,
    ComponentMetadata,
    MetricMetadata,
    Row,
    VariantMetadata,
    is_certified_row,
    is_headline_row,
    is_mean_row,
)
from harness.utils.formatting import format_eps


@dataclass(frozen=True, eq=False)
class LeaderboardEntry:
    index: int
    run: Run
    variants: list[StoredVariant]  # one per seed

    @property
    def metadata(self) -> VariantMetadata:
        return self.variants[0].metadata

    @cached_property
    def rows(self) -> dict[tuple[str, str, str, float], dict[str, list[Row]]]:
        """One row per seed, by (metric, norm, threat, eps) and then by attack."""
        rows = (r for variant in self.variants for r in variant.rows if not r.get("is_certificate"))
        groups = group_by(rows, itemgetter("metric", "norm", "threat", "eps"))
        return {key: group_by(group, itemgetter("attack")) for key, group in groups.items()}

    @cached_property
    def certified_rows(self) -> dict[tuple[str, str, str, float], list[Row]]:
        """The certifiers' combined row of each seed, by (metric, norm, threat, eps)."""
        rows = (row for variant in self.variants for row in filter(is_certified_row, variant.rows))
        return group_by(rows, itemgetter("metric", "norm", "threat", "eps"))

    @cached_property
    def slice_rows(self) -> dict[tuple[str, str, str, float], dict[tuple[str, str], list[Row]]]:
        """As `rows`, for the headline rows, and then by (tag, slice)."""
        rows = (row for variant in self.variants for row in variant.slice_rows)
        rows = (row for row in rows if is_headline_row(row))
        groups = group_by(rows, itemgetter("metric", "norm", "threat", "eps"))
        return {key: group_by(group, itemgetter("tag", "slice")) for key, group in groups.items()}

    @cached_property
    def corruption_threats(self) -> set[ThreatKey]:
        rows = (row for variant in self.variants for row in variant.rows)
        return {(row["norm"], row["threat"]) for row in rows if row.get("is_corruption")}

    @cached_property
    def metrics(self) -> dict[str, MetricMetadata]:
        """Those that can be ranked, including the ones that only a mean over corruptions has."""
        metrics = dict(self.metadata["metrics"])
        for row in filter(is_mean_row, self.variants[0].rows):
            if better := row.get("better"):
                label = row["metric"]
                metrics.setdefault(label, {"key": label, "better": better, "unit": row["unit"]})
        return metrics

    def has_all_seeds(self, rows: list[Row]) -> bool:
        return len(rows) == len(self.variants) and all(row["status"] == "ok" for row in rows)

    def get_clean_rows(self, metric: str) -> list[Row]:
        return self.rows.get((metric, "", "", 0), {}).get("none", [])

    @cached_property
    def details(self) -> dict[str, Any]:
        """The entry's item in leaderboard.json."""
        metadata, manifest = self.metadata, self.run.manifest
        components = {kind: self.get_component(kind) for kind in COMPONENT_KINDS}
        credit = next((c["credit"] for c in reversed(components.values()) if c["credit"]), {})
        for kind, items in self._budget_entries.items():
            components |= {
                f"{kind} {i['entry']}": manifest["entries"][kind][i["entry"]] for i in items
            }
        environment = self.variants[0].summary.get("environment") or manifest["environment"]
        environments = [env for variant in self.variants for _, env in variant.read_environments()]
        timings = self.get_clean_rows("latency")
        histories = (variant.summary.get("training", []) for variant in self.variants)
        training_seconds = (sum(stage.get("seconds", 0) for stage in h) for h in histories)
        seeds = [variant.metadata["labels"]["seed"] for variant in self.variants]
        recipes = {"recipes": metadata["recipes"]} if metadata["recipes"] else {}
        return {
            **{kind: str(metadata["labels"][kind]) for kind in COMPONENT_KINDS},
            "run": self.run.name,
            "seeds": seeds,
            "author": str(credit.get("author", "")),
            "paper": str(credit.get("paper", "")),
            "latency": fmean(r["value"] for r in timings) if self.has_all_seeds(timings) else None,
            "training_seconds": fmean(training_seconds) or None,
            "hardware": str(environment["hardware"]),
            "environment": merge_environments([*environments, environment]),
            "options": {name: item["resolved"] for name, item in components.items()} | recipes,
            "versions": {name: item["version"] for name, item in components.items()},
            "grid": self._create_grid(seeds),
        }

    @property
    def _budget_entries(self) -> dict[str, list[AttackMetadata]]:
        return {
            "attack": self.metadata["attacks"],
            "certifier": self.metadata.get("certifiers", []),
        }

    def get_component(self, kind: str) -> ComponentMetadata:
        return self.run.manifest["entries"][kind][self.metadata["entries"][kind]]

    def _create_grid(self, seeds: list[int]) -> dict[str, Any]:
        """Return a grid that reproduces this entry's rows."""
        metadata, entries = self.metadata, self.run.manifest["entries"]
        grid: dict[str, Any] = {"seeds": seeds, "train": self.run.manifest["train"]}
        grid |= {f"{kind}s": [self.get_component(kind)["written"]] for kind in COMPONENT_KINDS}
        for kind, items in self._budget_entries.items():
            grid[f"{kind}s"] = [
                entries[kind][item["entry"]]["written"]
                | {"norm": item["norm"], "eps": list(map(_format_grid_eps, item["budgets"]))}
                for item in items
            ]
        metrics = (entries["metric"].get(name) for name in metadata["metric_entries"])
        grid["metrics"] = [metric["written"] for metric in metrics if metric]
        dependencies = [("model", attack.get("transfer")) for attack in grid["attacks"]]
        dependencies += [("dataset", recipe["dataset"]) for recipe in metadata["recipes"]]
        for kind, label in dict.fromkeys(dependencies):
            if label != metadata["labels"].get(kind) and label in entries[kind]:
                grid[f"{kind}s"].append(entries[kind][label]["written"])
        return {name: value for name, value in grid.items() if value}

    def _allows_gallery(self) -> bool:
        if "is_public" in self.metadata or not self.metadata["has_pictures"]:
            return self.metadata["has_pictures"]
        # Release 0.2.0 recorded no `is_public`, and treated any files in a published layout as
        # public. Those come from a `root` option, or from a function in the user's code.
        options = self.get_component("dataset")["written"]
        is_registered = ":" not in options["use"] and not options["use"].startswith("<live")
        return bool(options.get("pictures")) or (is_registered and not options.get("root"))

    def read_gallery(self) -> list[dict[str, Any]]:
        """Read the gallery panels of the first seed, if they may be published."""
        _, summary, store = self.variants[0]
        key = summary.get("pictures")
        if not (self._allows_gallery() and key and store.has_cell(key)):
            return []
        records = store.read_records(key)
        rows = zip(*(column.tolist() for column in records.values()), strict=True)
        panels = (dict(zip(records, row, strict=True)) for row in rows)
        return [panel | {"budget": format_eps(panel["eps"])} for panel in panels]


def _format_grid_eps(eps: float) -> float | str:
    """Return a fraction such as "8/255" only if it is exact."""
    numerator, _, denominator = format_eps(eps).partition("/")
    return format_eps(eps) if denominator and float(numerator) / 255 == eps else eps


def collect_entries(runs: list[Run]) -> list[LeaderboardEntry]:
    """An entry that has identical cells and values in several runs is listed once."""
    entries: dict[object, LeaderboardEntry] = {}
    for run in runs:
        variants = (v for v in run.variants if "samples" in v.metadata and v.summary)
        for seeds in group_by(variants, _get_entry_key).values():
            entry = LeaderboardEntry(len(entries), run, seeds)
            keys = tuple(cell["key"] for variant in seeds for cell in variant.summary["cells"])
            # Equal keys do not imply equal models: a key does not cover helpers or data files.
            # Only ranked metrics are compared, since timings differ between runs of the same cells.
            rows = (r for v in seeds for r in v.rows if r["metric"] in v.metadata["metrics"])
            values = repr([row.get("value") for row in rows])
            entries.setdefault((entry.metadata["summary"], keys, values), entry)
    return list(entries.values())


def _get_entry_key(variant: StoredVariant) -> tuple[str, ...]:
    return variant.metadata["samples"], *(variant.metadata["labels"][k] for k in COMPONENT_KINDS)
