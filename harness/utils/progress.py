"""Progress on standard error: progress bars on a terminal, and log lines otherwise."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from rich import progress
from rich.console import Console

_POLL_SECONDS = 1.0
# Without a terminal, a step logs each time that its duration doubles, within these intervals.
_MIN_LOG_SECONDS, _MAX_LOG_SECONDS = 5.0, 60.0


@dataclass
class Step:
    """The state of a running job or epoch."""

    name: str
    total: int
    completed: int = 0
    pass_count: int = 0
    """Forward passes of single samples, which rise also while no sample completes."""
    seconds: float = 0
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def format_passes(self) -> str:
        return f"{self.pass_count:,} forward passes" if self.pass_count else ""


_active_step: ContextVar[Step | None] = ContextVar("step", default=None)


def count_passes(count: int) -> None:
    """Add `count` forward passes to the step that this thread runs, if any."""
    if step := _active_step.get():
        step.pass_count += count


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)
        self.is_live = not quiet and (self.console.is_terminal or self.console.is_jupyter)
        self.list_remote_steps: Callable[[], list[Step]] = list
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("left"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[passes]}"),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not self.is_live,
        )
        self._run_bar = self._bars.add_task("", total=0, passes="")
        self._steps: dict[str, tuple[Step, float]] = {}  # with their start times
        self._step_bars: dict[str, progress.TaskID] = {}
        self._log_deadlines: dict[str, float] = {}

    def log(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    @contextmanager
    def track_run(self, cells: int) -> Iterator[None]:
        """In the block, a thread shows the steps of this process and of `list_remote_steps`."""
        self._bars.update(self._run_bar, description=f"{cells} cells", total=cells)
        self._bars.reset(self._run_bar)
        stopped, show = threading.Event(), self._draw_steps if self.is_live else self._log_steps

        def poll_steps() -> None:
            while not stopped.wait(_POLL_SECONDS):
                show([*self.list_remote_steps(), *self.list_steps()])

        if not self.console.quiet:
            threading.Thread(target=poll_steps, daemon=True).start()
        try:
            with self._bars if self.is_live else nullcontext():
                yield
        finally:
            stopped.set()

    def advance_run(self, cells: float) -> None:
        self._bars.advance(self._run_bar, cells)

    def reduce_total(self, cells: float) -> None:
        """Remove `cells` from the total: counted as progress, they would bias the time estimate."""
        self._bars.update(self._run_bar, total=(self._bars.tasks[0].total or 0) - cells)

    @contextmanager
    def track_step(self, name: str, total: int, cells: float = 0) -> Iterator[Callable[..., None]]:
        """Track `total` units of work, which count as `cells` cells of the run."""
        step, start_time = Step(name, total), time.perf_counter()
        self._steps[step.key], token = (step, start_time), _active_step.set(step)

        def advance(amount: int) -> None:
            amount = min(amount, total - step.completed)
            step.completed += amount
            self.advance_run(cells * amount / max(total, 1))

        try:
            yield advance
        finally:
            self.advance_run(cells * (1 - step.completed / max(total, 1)))
            _active_step.reset(token)
            del self._steps[step.key]
        self.log_duration(name, time.perf_counter() - start_time)

    def list_steps(self) -> list[Step]:
        """Return a snapshot of the running steps. Any thread may call it."""
        now = time.perf_counter()
        return [replace(step, seconds=now - start) for step, start in self._steps.copy().values()]

    def log_duration(self, name: str, seconds: float) -> None:
        if not self.is_live:
            self.log(f"{name}: {seconds:.1f} s")

    def _draw_steps(self, steps: list[Step]) -> None:
        for key in self._step_bars.keys() - {step.key for step in steps}:
            self._bars.remove_task(self._step_bars.pop(key))
        for step in steps:
            state: dict[str, Any] = {"completed": step.completed, "passes": step.format_passes()}
            if step.key in self._step_bars:
                self._bars.update(self._step_bars[step.key], **state)
            else:  # `add_task` draws the bar at once
                bar = self._bars.add_task(step.name, total=step.total, **state)
                self._step_bars[step.key] = bar

    def _log_steps(self, steps: list[Step]) -> None:
        for step in steps:
            if step.seconds >= self._log_deadlines.get(step.key, _MIN_LOG_SECONDS):
                self._log_deadlines[step.key] = step.seconds + min(step.seconds, _MAX_LOG_SECONDS)
                counts = filter(None, [f"{step.completed} of {step.total}", step.format_passes()])
                self.log(f"{step.name}: running for {step.seconds:.0f} s, {', '.join(counts)}")
