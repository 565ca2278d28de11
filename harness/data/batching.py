"""Groups samples into batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from harness.utils.pytree import concatenate_rows, take_rows


@dataclass(frozen=True)
class Batch:
    """N samples of one shape, on the device."""

    positions: list[int]
    """Each sample's index among those that `limit` or `sample` selected."""
    ids: list[str]
    inputs: Tensor
    """(N, C, H, W) or (N, views, C, H, W), float32 in [0, 1]."""
    truth: Any
    """The collated ground truth: an (N, ...) tensor, a list of N items, or a mapping of those."""

    def take(self, rows: Tensor | slice) -> "Batch":
        """Return the batch of `rows`, an index tensor or a slice."""
        return Batch(*take_rows((self.positions, self.ids, self.inputs, self.truth), rows))


def rebatch_chunks(chunks: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Yield batches of `size` rows, and a smaller one at the end and before each shape change."""
    remainder: Batch | None = None
    for chunk in chunks:
        if remainder and remainder.inputs.shape[1:] == chunk.inputs.shape[1:]:
            chunk = Batch(**concatenate_rows(vars(remainder), vars(chunk)))
        elif remainder:
            yield remainder
        end = len(chunk.ids) - len(chunk.ids) % size
        yield from (chunk.take(slice(start, start + size)) for start in range(0, end, size))
        remainder = chunk.take(slice(end, None)) if end < len(chunk.ids) else None
    if remainder:
        yield remainder
