"""The Square attack (Andriushchenko, Croce, Flammarion and Hein, ECCV 2020)."""

import bisect
import math
from functools import cache
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from harness import Climb, Iterate, Norm, Target, ascend, attack, magnitude, per_row

# The paper's schedule: a square's area halves after each of these query counts.
_HALVING_QUERIES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_DEFAULT_QUERIES = 5000  # as in AutoAttack, which does not rescale the schedule
_RNG_BLOCK_STEPS = 128  # random values are generated for this many steps at a time


@attack(pooled=True, uses_gradients=False, usual_steps=2000)
def square(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: Norm,
    queries: PositiveInt = _DEFAULT_QUERIES,
    first_share: Annotated[float, Field(gt=0, le=1)] = 0.8,
) -> Tensor:
    """Square attack: resample one random square per query, and keep it if the margin increases.

    It needs no gradients. `first_share` is the fraction of the image that the first squares cover.
    With fewer `queries` than the default they shrink sooner, so that small squares are still tried.
    """
    schedule_scale = max(1, _DEFAULT_QUERIES / queries)
    return search_squares(target, inputs, eps, norm, queries, first_share, schedule_scale).inputs


def search_squares(
    target: Target,
    clean: Tensor,
    eps: Tensor,
    norm: Norm,
    queries: int,
    initial_fraction: float = 0.8,
    schedule_scale: float = 1,
) -> Iterate:
    height, width = clean.shape[-2:]
    values_per_step = 5 + clean.shape[1:-2].numel()  # two positions, an orientation, and the signs

    def propose(state: Climb) -> Tensor:
        memory = state.memory
        is_better = state.loss > memory.setdefault("loss", state.loss.clone())
        best = memory.get("best", state.inputs)
        memory["best"] = state.inputs.where(per_row(is_better, best), best)
        memory["loss"] = state.loss.maximum(memory["loss"])
        if state.step % _RNG_BLOCK_STEPS == 0:
            template = clean.new_empty(len(state.inputs), _RNG_BLOCK_STEPS, values_per_step)
            memory["uniform"] = state.target.noise(template, "uniform", f"squares {state.step}")
        halving_count = bisect.bisect_left(_HALVING_QUERIES, schedule_scale * state.step)
        side = round(math.sqrt(initial_fraction / 2**halving_count * height * width))
        uniform = memory["uniform"][:, state.step % _RNG_BLOCK_STEPS]
        if norm == "linf":
            return _propose_linf(state, max(1, min(side, height, width)), uniform)
        return _propose_l2(state, min(max(side, 3) | 1, height, width), uniform)

    start = (_sample_stripes if norm == "linf" else _sample_tiles)(target, clean, eps).clamp(0, 1)
    target = target.on_margin()
    return ascend(
        target, clean, eps, norm=norm, steps=queries - 1, start=start, move=propose, gradient=False
    )


def _to_signs(uniform: Tensor) -> Tensor:
    return 2.0 * (uniform < 0.5) - 1


def _get_window(images: Tensor, side: int, uniform: Tensor) -> Tensor:
    """Return the flat pixel indices of each row's square, for every channel and view."""
    height, width = images.shape[-2:]
    top = (uniform[:, 0] * (height - side + 1)).long()
    left = (uniform[:, 1] * (width - side + 1)).long()
    offsets = torch.arange(side, device=images.device)
    pixels = (top * width + left)[:, None] + (offsets[:, None] * width + offsets).flatten()
    return pixels.view(len(images), *[1] * (images.dim() - 3), -1).expand(*images.shape[:-2], -1)


def _sample_stripes(target: Target, clean: Tensor, eps: Tensor) -> Tensor:
    return clean + eps * _to_signs(target.noise(clean[..., :1, :], "uniform", "stripes"))


def _propose_linf(state: Climb, side: int, uniform: Tensor) -> Tensor:
    best, window = state.memory["best"].flatten(-2), _get_window(state.clean, side, uniform)
    clean, delta = state.clean.flatten(-2).gather(-1, window), _to_signs(uniform[:, 5:])
    delta = delta.view(*best.shape[:-1], 1) * state.eps.squeeze(-1)
    # A square that would change nothing wastes a query, so it gets the opposite signs.
    is_unchanged = ((clean + delta).clamp(0, 1) == best.gather(-1, window)).flatten(1).all(1)
    delta = delta.where(~per_row(is_unchanged, delta), -delta)
    return best.scatter(-1, window, (clean + delta).clamp(0, 1)).view_as(state.clean)


@cache
def _create_dipole(side: int, device: torch.device) -> Tensor:
    """Return the paper's eta: a positive and a negative bump of concentric rectangles, norm 1."""

    def create_bump(height: int) -> Tensor:
        dy, dx = ((torch.arange(n, device=device) - n // 2).abs() for n in (height, side))
        rings = torch.maximum(dy[:, None], dx)
        heights = (
            (1 / torch.arange(1, side // 2 + 2, device=device) ** 2)
            .flip(0)
            .cumsum(0)
            .flip(0)[rings]
        )
        return heights / heights.norm().clamp_min(1e-12)

    dipole = torch.cat([create_bump(side // 2), -create_bump(side - side // 2)])
    return dipole / dipole.norm()


def _orient_dipoles(side: int, uniform: Tensor) -> Tensor:
    """Return a dipole for each element of `uniform`, transposed where it is at least 0.5."""
    dipole = _create_dipole(side, uniform.device).to(uniform)
    return dipole.where(uniform[..., None, None] < 0.5, dipole.T)


def _sample_tiles(target: Target, clean: Tensor, eps: Tensor) -> Tensor:
    height, width = clean.shape[-2:]
    side = max(1, min(height, width) // 5)
    template = clean[..., : height // side, : width // side]
    tiles = _orient_dipoles(side, target.noise(template, "uniform", "tile turns"))
    tiles = tiles * _to_signs(target.noise(template, "uniform", "tile signs"))[..., None, None]
    tiles = tiles.transpose(-3, -2).flatten(-4, -3).flatten(-2)
    pad_y, pad_x = height % side, width % side
    padding = (pad_x // 2, pad_x - pad_x // 2, pad_y // 2, pad_y - pad_y // 2)
    delta = torch.nn.functional.pad(tiles, padding)
    return clean + eps * delta / magnitude(delta, "l2")


def _propose_l2(state: Climb, side: int, uniform: Tensor) -> Tensor:
    """Move a second square's mass, and any unused budget, into a new dipole in the first."""
    clean, eps = state.clean, state.eps
    delta = state.memory["best"] - clean
    unused_mass = (eps**2 - magnitude(delta, "l2") ** 2).clamp_min(0).squeeze(-1) / clean.shape[-3]
    first, second = _get_window(clean, side, uniform), _get_window(clean, side, uniform[:, 2:])
    flat = delta.flatten(-2)
    old_values = flat.gather(-1, first)
    cleared = flat.scatter(-1, second, 0).scatter_(-1, first, 0)
    freed_mass = (flat - cleared).square().sum(-1, keepdim=True)
    dipole = _orient_dipoles(side, uniform[:, 4]).view(len(clean), *[1] * (clean.dim() - 3), -1)
    signs = _to_signs(uniform[:, 5:]).view(*flat.shape[:-1], 1)
    direction = _normalize(dipole * signs + _normalize(old_values))
    delta = cleared.scatter_(-1, first, direction * (freed_mass + unused_mass).sqrt()).view_as(
        clean
    )
    return (clean + eps * delta / magnitude(delta, "l2").clamp_min(1e-12)).clamp(0, 1)


def _normalize(values: Tensor) -> Tensor:
    return values / values.norm(dim=-1, keepdim=True).clamp_min(1e-12)
