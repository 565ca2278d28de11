"""`harness.run`, the Python entry point."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from harness.execution.run_context import RunOptions, create_run_context
from harness.execution.run_inputs import read_run_inputs


def run(
    grid: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    dry_run: bool = False,
    force: bool = False,
    device: str | None = None,
    batch_size: int | None = None,
    only: Iterable[str] = (),
    shard: str | None = None,
    submissions: Iterable[str | Path] = (),
    workers: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    plugins: Iterable[object] = (),
    quiet: bool = False,
    debug: bool = False,
) -> pd.DataFrame:
    """Compute the missing cells of a grid, write its report, and return the rows of `results.csv`.

    The DataFrame's `attrs["verdict"]` has the content of `verdict.json`.

    grid: the path of a grid file, or the same content as a mapping. In a mapping, `use` may be an
        `nn.Module` or a function, whose results are never reused.
    out: the output directory; by default `reports/NAME`.
    dry_run: compute nothing, and return one row per cell with its `status` and `reason`.
    force: recompute every cell, and retrain every model, that the run covers.
    device: "cpu", "cuda", "cuda:1" or "mps"; by default the fastest available.
    batch_size: for evaluation only; by default estimated from the model's memory use.
    only, shard: run a subset, as in ["defense=standard"] or "2/8". The report covers every cell
        that has been computed.
    submissions: files with more models and defenses, which cannot alter the grid.
    workers, scheduler: the number of processes to start, or the address of a Dask scheduler.
    timeout: the seconds after which a chunk of a cell fails.
    plugins: objects with hooks, in addition to the installed plugins.
    debug: raise the first exception of a cell, instead of marking the cell as failed.

    Raises `harness.BadInput` if the grid, or a file that it names, is invalid.
    """
    options = RunOptions(batch_size, only, shard, workers, scheduler, timeout, quiet, debug)
    inputs = read_run_inputs(grid, submissions, out, dry_run)
    with create_run_context(inputs, out, device, plugins, force) as context:
        if dry_run:
            return context.list_cells(options)
        results = context.run(options)
    results.rows.attrs["verdict"] = results.verdict
    return results.rows
