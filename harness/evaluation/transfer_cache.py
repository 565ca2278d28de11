"""Transferred inputs depend only on their source model, so a model's defenses share them."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from harness.utils.caching import ByteLimitedCache

_MAX_BYTES = 256 * 2**20


class TransferCache:
    def __init__(self) -> None:
        self._owner: object = None
        self._rows: ByteLimitedCache[Hashable, tuple[Tensor, Tensor]] = ByteLimitedCache(_MAX_BYTES)

    def get_or_compute(
        self,
        owner: object,
        keys: Sequence[Hashable],
        compute: Callable[[Tensor], tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        """Return the perturbed inputs and pass counts of `keys`. A new `owner` empties the cache.

        compute: (indices of the uncached keys) -> the same for those rows.
        """
        if owner is not self._owner:
            self._owner = owner
            self._rows.clear()
        rows = {key: row for key in keys if (row := self._rows.get(key))}
        if missing := [index for index, key in enumerate(keys) if key not in rows]:
            inputs, passes = compute(torch.tensor(missing))
            for index, image, counts in zip(missing, inputs.cpu(), passes, strict=True):
                rows[keys[index]] = image.clone(), counts.clone()
                self._rows.put(keys[index], rows[keys[index]], image.nbytes)
        inputs, passes = map(torch.stack, zip(*(rows[key] for key in keys), strict=True))
        return inputs, passes
