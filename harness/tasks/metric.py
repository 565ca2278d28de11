"""The contract of a metric: per-sample statistics, and a reduction over them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from harness.stats.intervals import Array as Array
from harness.stats.intervals import mean

Records = Mapping[str, Array]
"""A cell's stored per-sample results, by column; docs/results.md lists the columns."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """One evaluated batch: the prediction, ground truth, perturbed inputs and clean inputs."""

    output: Any
    truth: Any
    inputs: Tensor
    clean: Tensor


@dataclass(frozen=True)
class Deployed:
    """The defended model in inference mode, and batches of one sample to profile it on."""

    predict: Callable[[Tensor], Any]  # returns when the device has finished
    inputs: Sequence[Tensor]


@dataclass(frozen=True)
class Metric:
    """Per-sample statistics, and their reduction to one value per cell.

    Set exactly one of `measure`, `derive` and `profile`, or none for a family of `parts`. Each
    returns statistics of shape (N,) or (N, K). Rows of NaN are ignored.
    """

    measure: Callable[[Outcome], Any] | None = None
    """Reads the model's output, so adding it to a finished grid reruns the attacks."""
    derive: Callable[[Records], Array] | None = None
    """Reads stored records, so adding it later reruns nothing."""
    profile: Callable[[Deployed], Array] | None = None
    """Times the model, for the clean cell only. Its key covers the hardware and thread count."""
    reduce: Callable[[Array], float] = mean
    also: Mapping[str, Callable[[Array], float]] = field(default_factory=dict)
    """More reductions of the same statistics, reported as LABEL-SUFFIX unless they are NaN."""
    parts: Mapping[str, "Metric"] = field(default_factory=dict)
    """Submetrics, reported as LABEL-SUFFIX. Unlike `also`, each has its own worst case."""
    is_rate: bool = False
    """Whether it is a mean of binary outcomes. A randomized model's then has an exact interval."""
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    """With a direction there are `worst-case` rows. (N, K) rows compare by their first column."""
    splits_by_sample: bool = True
    """Whether the worst case is taken per sample. If False, as for AP, it is the worst cell."""
    worst: float | None = None
    """The first column's value for a non-finite output. Default: 0 if higher is better, or inf."""
    on_clean: bool = True
    """Whether it is also reported for the clean cell."""
    interval: bool = True
    task: str | None = None
    needs: Sequence[str] = ()
    """The task capabilities that it requires; see `Task.offers`."""
    is_ragged: bool = False
    """Whether `measure` returns N vectors of any lengths and handles non-finite outputs itself.
    `reduce` gets an array of them. A randomized model's Monte Carlo samples are concatenated."""
    caveat: Callable[[Array], str] | None = None
    """Returns a warning that reports show next to the metric value, or "" for none."""
    file: Callable[[Array], str] | None = None
    """Formats one sample's statistic as text, which is written to a file per sample and cell."""
    on_certificates: bool = False
    """Whether it is also reported for certifiers, whose records count a sample without a
    certificate as `fooled`. It requires `derive`."""

    def __post_init__(self) -> None:
        source_count = sum(item is not None for item in (self.measure, self.derive, self.profile))
        if source_count != 1 and not self.is_family:
            raise TypeError("a Metric takes exactly one of measure, derive and profile")
        if self.on_certificates and not self.derive:
            raise TypeError("a Metric with on_certificates=True needs derive")
        if self.is_ragged and self.better and self.splits_by_sample:
            raise TypeError("a ragged Metric with a direction needs splits_by_sample=False")

    @property
    def is_family(self) -> bool:
        return bool(self.parts) and not (self.measure or self.derive or self.profile)

    @property
    def worst_statistic(self) -> float:
        default = 0.0 if self.better == "higher" else float("inf")
        return default if self.worst is None else self.worst
