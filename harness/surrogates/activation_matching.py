"""Match a tensor to the activation that it was computed from, and fit the map between them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.surrogates.tensor_statistics import compute_correlation, compute_slope, sample_elements

Layout = Literal["reshaped", "channels-last", "channels-reversed", "resized"]
_BIN_COUNT, _MIN_UNEXPLAINED_VARIANCE = 32, 0.05
_REUSE_PENALTY = 1e-5  # so that equal rows of a batch each get their own gradient


class SourcePool:
    """One site can have many activations: one for each stereo view, sample or iteration."""

    def __init__(self, activations: list[list[Tensor]], shape: torch.Size, layout: Layout) -> None:
        """activations: a list for each source site, which may still grow."""
        self._activations, self._shape, self._layout = activations, shape, layout
        self._read_counts = [0] * len(activations)
        self._sources: list[Tensor] = []
        self._samples: list[Tensor] = []
        self._penalties: list[float] = []

    def match(self, value: Tensor) -> Tensor | None:
        """Return the activation that correlates best with `value`, in the shape of `value`."""
        for source in self._read_new_sources():
            self._sources.append(source)
            self._samples.append(_standardize_sample(source))
            self._penalties.append(0)
        if not self._sources:
            return None
        correlations = (torch.stack(self._samples) @ _standardize_sample(value)).abs().cpu()
        index = int((correlations - torch.tensor(self._penalties)).argmax())
        self._penalties[index] += _REUSE_PENALTY
        return self._sources[index]

    def _read_new_sources(self) -> Iterator[Tensor]:
        for index, activations in enumerate(self._activations):
            for activation in activations[self._read_counts[index] :]:
                if (aligned := align_layout(activation, self._shape, self._layout)) is not None:
                    yield aligned
                else:  # calibrated on a batch of one, in a loop over the samples
                    rows = torch.atleast_1d(activation).split(1)
                    candidates = (align_layout(row, self._shape, self._layout) for row in rows)
                    yield from (row for row in candidates if row is not None)
            self._read_counts[index] = len(activations)


def _standardize_sample(value: Tensor) -> Tensor:
    sample = sample_elements(value)
    return F.normalize(sample - sample.mean(), dim=0)


def align_layout(source: Tensor, shape: torch.Size, layout: Layout) -> Tensor | None:
    """Rearrange `source` to `shape`, or return None if `layout` does not lead to that shape."""
    if layout == "reshaped":
        return source.reshape(shape) if source.numel() == shape.numel() else None
    if source.dim() != 4 or len(shape) != 4:
        return None
    if layout == "resized":
        is_compatible = source.shape[:2] == shape[:2] and source.shape != shape
        return F.interpolate(source, shape[2:], mode="bilinear") if is_compatible else None
    aligned = source.movedim(1, -1) if layout == "channels-last" else source.flip(1)
    return aligned if aligned.shape == shape else None


class SlopeTable(NamedTuple):
    """The derivative of a piecewise linear function: `slopes[i]` applies below `knots[i]`."""

    knots: tuple[float, ...]
    slopes: tuple[float, ...]

    def look_up(self, source: Tensor) -> Tensor | float:
        if not self.knots:
            return self.slopes[0]
        indices = torch.bucketize(source.detach().contiguous(), source.new_tensor(self.knots))
        return source.new_tensor(self.slopes)[indices]


def fit_slopes(source: Tensor, value: Tensor) -> SlopeTable:
    """Fit a line to the sampled elements, unless they follow a curve, as a ReLU in NumPy does."""
    line = SlopeTable((), (compute_slope(source, value),))
    unexplained = 1 - compute_correlation(source, value) ** 2
    if unexplained < _MIN_UNEXPLAINED_VARIANCE or len(source) < 8 * _BIN_COUNT:
        return line
    order = source.argsort()
    source_bins, value_bins = (tensor[order].tensor_split(_BIN_COUNT) for tensor in (source, value))
    knots, means = (torch.stack([b.mean() for b in bins]) for bins in (source_bins, value_bins))
    within_bins = torch.cat([values - values.mean() for values in value_bins])
    if within_bins.var() > unexplained * value.var() / 2:
        return line
    slopes = (means.diff() / knots.diff()).nan_to_num(0, 0, 0)
    return SlopeTable(tuple(knots[1:-1].tolist()), tuple(slopes.tolist()))
