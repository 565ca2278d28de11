"""Reads a run's grid and submissions, and locates its output directory, without torch."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from harness.config.grid import Grid, GridSource, read_grid
from harness.config.submissions import add_submissions
from harness.config.yaml_loader import MAX_BYTES
from harness.errors import add_error_context
from harness.registry.discovery import Registry, has_other_plugins
from harness.storage.output_files import REPORT_FILE_NAMES, open_report_files


def get_output_directory(out: str | Path | None, grid_name: str) -> Path:
    """The path is absolute, since a model file may change the working directory."""
    return (Path(out).expanduser() if out else Path("reports", grid_name)).absolute()


def read_run_inputs(
    source: GridSource, submissions: Iterable[str | Path], out: str | Path | None, is_dry_run: bool
) -> Grid:
    """Unless `is_dry_run`, first remove the previous `verdict.json`, so that a run that stops
    early leaves none, and reject an output directory whose files would be overwritten."""
    if is_dry_run:
        return add_submissions(read_grid(source), submissions)
    name = _guess_grid_name(source)
    try:
        name = (grid := read_grid(source)).name
    finally:
        with suppress(OSError):  # the store reports a directory that cannot be written
            open_report_files(get_output_directory(out, name)).remove("verdict.json")
    open_report_files(get_output_directory(out, name)).check_writable(REPORT_FILE_NAMES)
    return add_submissions(grid, submissions)


def check_component_names(grid: Grid) -> None:
    """Other packages' plugins must be imported during the run, so they postpone this check."""
    if has_other_plugins():
        return
    registry = Registry()
    for kind, entries in grid.entries.items():
        for entry in entries:
            use = entry.use
            if isinstance(use, str) and not re.search(r":|\.py$|^none$", use, re.IGNORECASE):
                with add_error_context(entry.location):
                    registry.find_registration(kind, use)


def _guess_grid_name(source: GridSource) -> str:
    """Find the name without parsing, to locate the output directory of an invalid grid."""
    if isinstance(source, Mapping):
        return Path(str(source.get("name") or "grid")).name
    with suppress(OSError), Path(source).expanduser().open(errors="replace") as file:
        if match := re.search(r"^name:\s*[\"']?([^\"'#\n]+)", file.read(MAX_BYTES), re.MULTILINE):
            return Path(match[1].strip()).name
    return Path(source).stem
