"""Calls the lifecycle hooks of plugins, in the driver's process and one at a time."""

import copy
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from harness.errors import format_error
from harness.registry.discovery import Listener
from harness.reporting.results import COLUMNS, Results
from harness.storage.schemas import Row
from harness.utils.progress import Progress


class LifecycleHooks:
    def __init__(self, listeners: Sequence[Listener], progress: Progress, debug: bool) -> None:
        self._listeners, self._progress, self._debug = listeners, progress, debug
        self._lock = threading.Lock()
        self.has_cell_listeners = any(hook.name == "harness_cell_finished" for hook, _ in listeners)

    def notify_cell(self, labels: Mapping[str, Any], rows: list[Row], is_cached: bool) -> None:
        totals = [{"error": "", "caveat": "", **row} for row in rows if "tag" not in row]
        frame = pd.DataFrame(totals, columns=COLUMNS).drop(columns=["flags", "remark"])
        self._call_hook("harness_cell_finished", labels=labels, rows=frame, is_cached=is_cached)

    def notify_report(self, directory: Path, results: Results) -> None:
        arguments = {"directory": directory, "rows": results.rows, "verdict": results.verdict}
        self._call_hook("harness_report_written", **arguments)

    def _call_hook(self, name: str, **arguments: Any) -> None:
        """A plugin gets copies of `arguments`, and its exception changes no result."""
        for hook, package in self._listeners:
            try:
                if hook.name == name:
                    with self._lock:
                        hook(**copy.deepcopy(arguments))
            except (Exception, SystemExit) as error:
                if self._debug:
                    raise
                self._progress.log(f"warning: {name} of {package} failed: {format_error(error)}")
