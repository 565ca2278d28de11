"""Writes a variant's own files: a metric's for each sample, and universal patterns."""

import base64
import glob
from collections.abc import Container, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness.planning.specs import Cell, ModelVariant
from harness.storage.output_files import LEDGER_DIRECTORY, OutputFiles
from harness.storage.schemas import VariantMetadata
from harness.storage.store import Store
from harness.tasks.metric import Records

_GROUP_PREFIX = "samples-"


def format_sample_files(variant: ModelVariant, cells: Mapping[Cell, Records]) -> dict[str, str]:
    """Return the files METRIC/DATASET/MODEL/DEFENSE/seedN/CELL/ID.txt."""
    contents = {}
    for cell, records in cells.items():
        for label, key, metric, *_ in variant.metric_specs:
            if metric.file:
                directory = f"{escape_name(label)}/{_get_cell_path(variant, cell)}"
                for sample, statistic in zip(records["id"], records[key], strict=True):
                    contents[f"{directory}/{escape_name(sample)}.txt"] = metric.file(statistic)
    return contents


def format_pattern_files(variant: ModelVariant, cell: Cell, records: Records) -> dict[str, bytes]:
    """Return the files patterns/DATASET/MODEL/DEFENSE/seedN/CELL.SUFFIX."""
    stem = f"patterns/{_get_cell_path(variant, cell)}"
    files = zip(records["suffix"], records["content"], strict=True)
    return {stem + suffix: base64.b64decode(content) for suffix, content in files}


def write_sample_files(out: Path, summary_name: str, contents: Mapping[str, str | bytes]) -> None:
    """Replace a variant's files. Each rerun rewrites them, so they are not synced one by one."""
    OutputFiles(out, _GROUP_PREFIX + summary_name).replace_all(contents, is_durable=False)


def _get_cell_path(variant: ModelVariant, cell: Cell) -> str:
    name = "{attack}_{norm}_{eps:.10g}".format(**cell.labels) if cell.attack_spec else "clean"
    return f"{get_variant_path(variant.labels)}/{escape_name(name)}"


def remove_outdated_sample_files(store: Store, summary_names: Container[str]) -> None:
    """Remove those of variants outside the new plan. Call it before the manifest is replaced."""
    out = store.directory
    if not (out / LEDGER_DIRECTORY).exists():
        for variant in store.read_manifest().get("subjects", []):
            list_files = partial(_list_unrecorded_files, store, variant)
            OutputFiles(out, _GROUP_PREFIX + variant["summary"], list_files).write({})
    for ledger in (out / LEDGER_DIRECTORY).glob(f"{_GROUP_PREFIX}*.json"):
        if ledger.stem.removeprefix(_GROUP_PREFIX) not in summary_names:
            OutputFiles(out, ledger.stem).replace_all({})


def _list_unrecorded_files(store: Store, variant: VariantMetadata) -> Iterator[str]:
    """Those of a release without ledgers, by their layout and the ids of the stored samples."""
    pattern = f"*/{glob.escape(get_variant_path(variant['labels']))}/*/*.txt"
    paths = list(store.directory.glob(pattern))
    keys = [cell["key"] for cell in store.read_summary(variant["summary"]).get("cells", [])]
    if paths and (key := next((key for key in keys if key and store.has_cell(key)), None)):
        names = {f"{escape_name(sample)}.txt" for sample in store.read_records(key)["id"]}
        yield from (p.relative_to(store.directory).as_posix() for p in paths if p.name in names)


def get_variant_path(labels: Mapping[str, Any]) -> str:
    names = labels["dataset"], labels["model"], labels["defense"], f"seed{labels['seed']}"
    return "/".join(map(escape_name, names))


def escape_name(text: str) -> str:
    """Distinct texts stay distinct, and none leaves its directory."""
    return quote(text, safe="()=,+ ") if text.strip(".") else text.replace(".", "%2E")
