"""Name entries, datasets and metrics by what distinguishes them, since labels may be equal."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.reporting.grouping import group_by
from harness.reporting.leaderboard.entries import LeaderboardEntry
from harness.reporting.result_tables import add_note

_Traits = Sequence[Mapping[str, Any]]  # sets of properties, from the most to the least informative


def name_entries(entries: list[LeaderboardEntry]) -> dict[LeaderboardEntry, str]:
    """Use the model, the defense and the run, as far as they differ among `entries`."""
    keys = [k for k in ("model", "defense", "run") if len({e.details[k] for e in entries}) > 1]
    return {e: " / ".join(e.details[key] for key in keys or ("model", "defense")) for e in entries}


def name_datasets(groups: list[list[LeaderboardEntry]]) -> list[str]:
    """Return a distinct name for each group of entries that share their samples."""

    def get_traits(entry: LeaderboardEntry) -> _Traits:
        component, details = entry.get_component("dataset"), entry.details
        seeds = "+".join(map(str, details["seeds"]))
        return [
            *({"n": entry.metadata["n"]}, component["written"], {"seed": seeds}),
            *({"version": component["version"]}, {"run": details["run"]}),
        ]

    metadata = (group[0].metadata for group in groups)
    titles = [add_note(str(item["labels"]["dataset"]), item["remark"]) for item in metadata]
    return _distinguish_names(titles, [get_traits(group[0]) for group in groups])


def name_metrics(metrics: list[dict[LeaderboardEntry, str]]) -> list[str]:
    """Return a distinct name for each metric, given its label in each entry that has it."""

    def get_traits(entry: LeaderboardEntry, label: str) -> _Traits:
        components = entry.run.manifest["entries"]["metric"]
        names = (name for name in entry.metadata["metric_entries"] if name in components)
        options = (components[name]["written"] for name in names)
        written = next((o for o in options if label == o.get("label", o.get("use"))), {})
        return [written, {"run": entry.details["run"]}]

    firsts = [next(iter(labels.items())) for labels in metrics]
    return _distinguish_names([label for _, label in firsts], [get_traits(*f) for f in firsts])


def _distinguish_names(names: list[str], traits: list[_Traits]) -> list[str]:
    """Append to equal names the first set of properties that separates them all, or a number."""
    names = names.copy()
    for name, indices in group_by(range(len(names)), names.__getitem__).items():
        if len(indices) > 1:
            candidates = map(_describe_differences, zip(*(traits[n] for n in indices), strict=True))
            numbers = [f"number {n + 1}" for n in range(len(indices))]
            notes = next((c for c in candidates if len(set(c)) == len(indices)), numbers)
            for index, note in zip(indices, notes, strict=True):
                names[index] = f"{name}, {note}" if note else name
    return names


def _describe_differences(properties: Sequence[Mapping[str, Any]]) -> list[str]:
    def differs(key: str) -> bool:
        return len({repr(item.get(key)) for item in properties}) > 1

    return [", ".join(f"{k}={v}" for k, v in item.items() if differs(k)) for item in properties]
