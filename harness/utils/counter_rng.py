"""A counter-based generator: SplitMix64 (Steele et al. 2014) as elementwise tensor operations.

Each value is a hash of its row's key and its index. It needs no state and no host synchronization,
and does not depend on the other rows.
"""

import math

import torch
from torch import Tensor

_INCREMENT, *_MULTIPLIERS = (  # as signed integers, whose products wrap around
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_MANTISSA_BITS = 24


def hash_counters(keys: Tensor, count: int) -> Tensor:
    """Return the first `count` outputs for each int64 seed in `keys`, shape (N, count)."""
    state = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * _INCREMENT
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        state.bitwise_xor_(_extract_bits(state, shift, 64 - shift)).mul_(multiplier)
    return state.bitwise_xor_(_extract_bits(state, 31, 33))


def sample_counters(keys: Tensor, count: int, is_normal: bool) -> Tensor:
    """Return (N, count) float32 values: uniform on [0, 1), or standard normal."""
    bits = hash_counters(keys, math.ceil(count / 2))
    first, second = (
        _extract_bits(bits, shift, _MANTISSA_BITS).float().mul_(2**-_MANTISSA_BITS)
        for shift in (40, 8)
    )
    if is_normal:  # the Box-Muller transform
        radius, angle = first.neg_().log1p_().mul_(-2).sqrt_(), second.mul_(math.tau)
        first, second = radius * angle.cos(), radius * angle.sin()
    return torch.stack([first, second], 2).flatten(1)[:, :count].contiguous()


def _extract_bits(values: Tensor, shift: int, width: int) -> Tensor:
    return (values >> shift).bitwise_and_(2**width - 1)
