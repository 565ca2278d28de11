"""Load runs from their stores, and convert their rows to data frames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from harness.errors import BadInput, add_error_context
from harness.reporting.comparisons import compare_defenses, compare_defenses_across_seeds
from harness.reporting.requirement_checks import Verdict, compute_verdict
from harness.reporting.runs import Run, StoredVariant
from harness.storage.schemas import Row
from harness.storage.store import Store

COLUMNS = [
    *("dataset", "model", "defense", "attack", "norm", "eps", "seed", "metric"),
    *("value", "ci_low", "ci_high", "n", "status", "unit", "threat", "flags", "error", "remark"),
    *("caveat", "family"),
]
_TRAINING_COLUMNS = [
    *("dataset", "model", "defense", "seed", "stage", "epoch", "loss", "validation", "seconds"),
    *("precision", "hardware"),
]
_DTYPES = {"eps": float, "value": float, "ci_low": float, "ci_high": float, "n": "Int64"}


@dataclass(frozen=True)
class Results:
    runs: list[Run]

    def concatenate_frames(self, name: str) -> pd.DataFrame:
        """Concatenate the runs' frames of one `name`, with a `run` column if there are several."""
        if len(self.runs) == 1:
            return getattr(self.runs[0], name)
        frames = [getattr(run, name).assign(run=run.name) for run in self.runs]
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def rows(self) -> pd.DataFrame:
        return self.concatenate_frames("rows")

    @cached_property
    def verdict(self) -> Verdict:
        return compute_verdict(self.runs)


def load_results(directories: Sequence[Path]) -> Results:
    """Load output directories. Those that contain shards of one plan are merged into one run."""
    groups: list[list[Store]] = []
    for store in map(Store, directories):
        with add_error_context(f"{store.directory} has a damaged store", passes_bad_input=True):
            if not store.read_manifest():
                raise BadInput(f"{store.directory} holds no run: it has no store/manifest.json")
            matches = (shards for shards in groups if all(_are_shards(store, s) for s in shards))
            if (shards := next(matches, None)) is None:
                groups.append(shards := [])
            shards.append(store)
    runs = []
    for shards in groups:
        with add_error_context(f"{shards[0].directory} has a damaged store", passes_bad_input=True):
            runs.append(_load_run(shards, f" ({shards[0].directory})" if len(groups) > 1 else ""))
    return Results(runs)


def _are_shards(*stores: Store) -> bool:
    """Whether two stores have the same plan, and no model variant has run in both."""
    first, second = ([v["summary"] for v in store.read_manifest()["subjects"]] for store in stores)
    return first == second and not any(all(s.read_summary(name) for s in stores) for name in first)


def _load_run(shards: list[Store], name_suffix: str) -> Run:
    manifest, variants = shards[0].read_manifest(), []
    for metadata in manifest["subjects"]:
        name = metadata["summary"]
        candidates = (StoredVariant(metadata, s.read_summary(name), s) for s in shards)
        variants.append(max(candidates, key=lambda variant: len(variant.summary)))
    rows: list[Any] = [
        {**row, "remark": metadata["remark"]}
        for metadata, summary, _ in variants
        for row in summary.get("rows", [])
    ]
    radii = [frame for variant in variants for frame in _read_radii(variant)]
    epochs = [epoch for variant in variants for epoch in _list_epochs(variant)]
    return Run(
        name=manifest["name"] + name_suffix,
        manifest=manifest,
        variants=variants,
        unfinished_count=sum(variant.unfinished_count for variant in variants),
        rows=_create_frame([row for row in rows if "tag" not in row], COLUMNS),
        slices=_create_frame([row for row in rows if "tag" in row], ["tag", "slice", *COLUMNS]),
        comparisons=compare_defenses(variants),
        seed_comparisons=compare_defenses_across_seeds(variants),
        radii=pd.concat(radii, ignore_index=True) if radii else pd.DataFrame(),
        training=pd.DataFrame(epochs, columns=_TRAINING_COLUMNS).astype({"epoch": "Int64"}),
    )


def _create_frame(rows: list[Row], columns: list[str]) -> pd.DataFrame:
    blanks = {name: "" for name in columns if name not in _DTYPES}
    return pd.DataFrame([{**blanks, **row} for row in rows], columns=columns).astype(_DTYPES)


def _list_epochs(variant: StoredVariant) -> Iterator[Mapping[str, Any]]:
    """A training stage without epochs, such as generating a perturbation bank, is one row."""
    for history in variant.summary.get("training", []):
        stage = {**variant.metadata["labels"], "precision": "", "hardware": "", **history}
        epochs = enumerate(history.get("epochs", []), 1)
        yield from [stage | epoch | {"epoch": number} for number, epoch in epochs] or [stage]


def _read_radii(variant: StoredVariant) -> Iterator[pd.DataFrame]:
    """All cells of a minimum-norm attack and norm contain the same radii, so only one is read."""
    cells = (cell for cell in variant.summary.get("cells", []) if cell.get("has_radii"))
    for (attack, norm), key in {(c["attack"], c["norm"]): c["key"] for c in cells}.items():
        if key and variant.store.has_cell(key):
            records = variant.store.read_records(key)
            labels = {**variant.metadata["labels"], "attack": attack, "norm": norm}
            yield pd.DataFrame(labels | {"id": records["id"], "radius": records["minimal_size"]})
