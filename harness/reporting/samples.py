"""The per-sample values of a report: the file that has all of them, and the worst samples."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness.reporting.csv_format import format_csv_field
from harness.reporting.runs import Run
from harness.storage.sample_values import SampleValues, decode_sample_values
from harness.storage.schemas import Row

WORST_SAMPLE_COUNT = 5
_MAX_CSV_ROWS = 10**6  # a spreadsheet holds 2**20
_LABELS = "dataset", "model", "defense", "attack", "norm", "eps", "seed", "metric", "threat"


class _Block(NamedTuple):
    """One result row's samples."""

    leading: dict[str, Any]  # the columns before `id` and `value`
    trailing: dict[str, Any]
    ids: list[str]  # of the test set
    samples: SampleValues


def render_samples_file(runs: list[Run]) -> dict[str, str | bytes]:
    """Return samples.csv, or samples.parquet above `_MAX_CSV_ROWS` rows."""
    blocks = list(_list_blocks(runs))
    if sum(len(block.samples.values) for block in blocks) > _MAX_CSV_ROWS:
        return {"samples.parquet": _format_parquet(blocks)}
    return {"samples.csv": _format_csv(blocks)} if blocks else {}


def _list_blocks(runs: list[Run]) -> Iterator[_Block]:
    for run in runs:
        for variant in run.variants:
            ids = variant.read_sample_ids()
            for row in variant.rows if ids else ():
                if samples := decode_sample_values(row):
                    labels: Any = row
                    trailing = {"unit": row["unit"]} | ({"run": run.name} if runs[1:] else {})
                    yield _Block({name: labels[name] for name in _LABELS}, trailing, ids, samples)


def _format_csv(blocks: list[_Block]) -> str:
    """Labels, ids and distinct values are formatted once, which pandas would do for each line."""
    parts = [",".join([*blocks[0].leading, "id", "value", *blocks[0].trailing]) + "\n"]
    previous_ids, fields = None, np.empty(0, object)
    for leading, trailing, ids, samples in blocks:
        if ids != previous_ids:
            previous_ids, fields = ids, np.array(list(map(format_csv_field, ids)), object)
        start, end = (",".join(map(format_csv_field, c.values())) for c in (leading, trailing))
        distinct, inverse = np.unique(samples.values, return_inverse=True)
        endings = np.array([f",{value},{end}\n" for value in distinct.tolist()], object)
        parts.append(f"{start},".join(["", *(fields[samples.indices] + endings[inverse])]))
    return "".join(parts)


def _format_parquet(blocks: list[_Block]) -> bytes:
    def create_table(block: _Block) -> Any:
        leading, trailing = (
            {name: pa.repeat(value, len(block.samples.values)) for name, value in labels.items()}
            for labels in (block.leading | {"eps": float(block.leading["eps"])}, block.trailing)
        )
        ids = pa.array(block.ids).take(block.samples.indices)
        return pa.table(leading | {"id": ids, "value": block.samples.values} | trailing)

    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, create_table(blocks[0]).schema, compression="zstd") as writer:
        for block in blocks:
            writer.write_table(create_table(block))
    return sink.getvalue().to_pybytes()


def find_worst_samples(seed_rows: Sequence[Row], better: str) -> dict[int, float]:
    """Return the worst values by sample index, worst first. Each is the worst over the seeds.

    Binary outcomes have no order, so none is returned for them.
    """
    if all("bits" in row for row in seed_rows):
        return {}
    seeds = list(filter(None, map(decode_sample_values, seed_rows)))
    if not seeds or all(np.isin(samples.values, (0, 1)).all() for samples in seeds):
        return {}
    indices = np.concatenate([samples.indices for samples in seeds])
    values = np.concatenate([samples.values for samples in seeds])
    worst: dict[int, float] = {}
    order = np.argsort(values if better == "higher" else -values, kind="stable")
    for position in order[: WORST_SAMPLE_COUNT * len(seeds)]:
        worst.setdefault(int(indices[position]), float(values[position]))
    return dict(list(worst.items())[:WORST_SAMPLE_COUNT])
