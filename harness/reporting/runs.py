"""A run and its model variants, as loaded from a store."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import pandas as pd

from harness.storage.schemas import (
    ALL_SEVERITIES,
    Environment,
    Labels,
    Manifest,
    Row,
    Summary,
    VariantMetadata,
)
from harness.storage.store import Store

ThreatKey = tuple[str, str]  # the labels `norm` and `threat`


class StoredVariant(NamedTuple):
    """One dataset, model, defense and seed."""

    metadata: VariantMetadata
    summary: Summary
    store: Store

    @property
    def rows(self) -> list[Row]:
        """The rows over all samples, excluding slices."""
        return [row for row in self.summary.get("rows", []) if "tag" not in row]

    @property
    def slice_rows(self) -> list[Row]:
        return [row for row in self.summary.get("rows", []) if "tag" in row]

    @property
    def unfinished_count(self) -> int:
        return self.metadata["cells"] - len(self.summary.get("cells", []))

    @property
    def is_partial(self) -> bool:
        """Whether the run stopped before it computed the flags, which it does last."""
        has_flags = any("flags" in row or row["status"] != "ok" for row in self.rows)
        return not (self.summary.get("state") or has_flags)

    def read_environments(self) -> list[tuple[Labels, Environment]]:
        """Return each finished cell's labels, with the environment that computed it."""
        labels, default = self.metadata["labels"], self.summary.get("environment") or {}
        read_provenance = self.store.read_provenance
        return [
            (cast(Labels, {**labels, **cell}), read_provenance(key).get("environment") or default)
            for cell in self.summary.get("cells", [])
            if (key := cell["key"])
        ]

    def read_sample_ids(self) -> list[str]:
        """Return the ids of the test samples in their order, or none if no cell is stored."""
        keys = filter(None, (cell["key"] for cell in self.summary.get("cells", [])))
        return next(filter(None, map(self.store.read_sample_ids, keys)), [])

    def get_attacks(
        self, threat: ThreatKey, max_eps: float, is_corruption: bool
    ) -> dict[tuple[str, float], str]:
        """Return the labels of the attacks in the combined row at `max_eps`, by (key, eps)."""
        return {
            (attack["key"], eps): attack["label"]
            for attack in self.metadata.get("attacks", [])
            if (attack["norm"], attack["threat"]) == threat
            for eps in attack["budgets"]
            if eps and (max_eps in (eps, ALL_SEVERITIES) if is_corruption else eps <= max_eps)
        }


@dataclass(frozen=True)
class Run:
    name: str
    manifest: Manifest
    variants: list[StoredVariant]
    unfinished_count: int  # of cells
    rows: pd.DataFrame
    slices: pd.DataFrame
    comparisons: pd.DataFrame
    seed_comparisons: pd.DataFrame
    radii: pd.DataFrame
    training: pd.DataFrame

    @property
    def has_corruptions(self) -> bool:
        return any(row.get("is_corruption") for variant in self.variants for row in variant.rows)

    @property
    def has_certifiers(self) -> bool:
        return any(variant.metadata.get("certifiers") for variant in self.variants)
