"""Statistics on a fixed sample of a tensor's elements, whose cost does not grow with its size."""

from functools import lru_cache

import torch
from torch import Tensor

from harness.surrogates.shadow_calls import to_float

_SAMPLED_ELEMENTS = 2048


def compute_correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's coefficient over all elements; 0 if either tensor is constant."""
    pair = torch.stack([to_float(tensor.detach()).flatten().double() for tensor in (first, second)])
    return float(pair.nan_to_num(0, 0, 0).corrcoef()[0, 1].nan_to_num(0))


def compute_slope(inputs: Tensor, outputs: Tensor) -> float:
    """The slope of the least-squares line."""
    centered = inputs.double() - inputs.double().mean()
    return float((centered * outputs).sum() / centered.square().sum())


def sample_elements(value: Tensor) -> Tensor:
    """The same elements of every tensor of this size."""
    value = to_float(value)
    indices = _get_sample_indices(value.numel()).to(value.device)
    return value.take(indices).float().nan_to_num(0, 0, 0)


@lru_cache(256)
def _get_sample_indices(element_count: int) -> Tensor:
    if element_count <= _SAMPLED_ELEMENTS:
        return torch.arange(element_count)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(element_count, (_SAMPLED_ELEMENTS,), generator=generator)
