"""Gradient-free search for `auto`: score-based, and decision-based for label-only outputs.

Both propose random squares, as the Square attack does (Andriushchenko et al. 2020). Unlike it they
evaluate several proposals per row in one batch and merge those that succeed, so that a few rows
still fill a batch. The number of proposals depends only on the sample's size.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from harness import Climb, Iterate, Windows, ascend, magnitude, per_row, project
from harness_attacks.gradient_search import Problem
from harness_attacks.patch_locations import locate_patch

_MIN_PROPOSALS, _MAX_PROPOSALS = 7, 31  # one more query per step evaluates their merge
# The values that the candidates of one step may hold. A single row is held to the CPU's limit.
_MAX_CPU_VALUES, _MAX_ACCELERATOR_VALUES = 2**21, 2**27
_DENSE_NORMS = "linf", "l2"
_MIN_SIDE = 0.05  # of the image's side
_SWAP_SCALE = 0.2  # of the sides of the squares
_L2_STEP_SIZE = 0.08  # of eps
_MIN_JUMP_SIZE, _JUMP_SCALE = 0.2, 0.3  # of eps, and of the sides of the squares
_RADIUS_FACTORS = (0.7, 0.88, 0.95, 0.98, 0.992, 0.998)


def search_scores(
    problem: Problem, start: Tensor, queries: int, spent_queries: int = 0, purpose: str = ""
) -> Iterate:
    """Raise the loss from `start` with about `queries` evaluations per row.

    The squares shrink as `spent_queries` grows. `purpose` seeds the proposals.
    """
    count = _get_proposal_count(problem, queries)
    propose = _propose_inputs if problem.norm in _DENSE_NORMS else _propose_swaps
    propose = _propose_patches if problem.norm == "patch" else propose

    def update_inputs(state: Climb) -> Tensor:
        memory, spent = state.memory, spent_queries + state.step * (count + 1)
        is_better = state.loss >= memory.get("loss", state.loss)
        best = state.inputs.where(
            per_row(is_better, state.inputs), memory.get("best", state.inputs)
        )
        loss = state.loss.where(is_better, memory.get("loss", state.loss))
        candidates = propose(state, best, memory["random"][:, state.step], spent)
        result = state.target.evaluate_candidates(candidates)
        top_loss, top_index = result.loss.max(1)
        top = _select_columns(candidates, top_index)
        memory["best"] = top.where(per_row(top_loss > loss, best), best)
        memory["loss"] = top_loss.maximum(loss)
        merged = state.project(_merge_candidates(best, candidates, result.loss > loss[:, None]))
        return top.where(per_row(result.fooled.any(1), best), merged)

    steps = queries // (count + 1)
    return _ascend_in_groups(
        problem, start, steps, count, update_inputs, f"{purpose}/{spent_queries}"
    )


def search_decisions(problem: Problem, queries: int, purpose: str = "") -> Iterate:
    """Find the direction whose decision boundary is nearest, from misclassification alone.

    As in RayS (Chen and Gu 2020), the queries lie on that boundary, beyond `eps`. In other norms
    than linf and l2, it is a random walk within `eps`.
    """
    if problem.norm not in _DENSE_NORMS:
        return search_scores(problem, problem.sample_start(purpose), queries, 0, purpose)
    count = _get_proposal_count(problem, queries)
    step_queries = count + 2 * len(_RADIUS_FACTORS) + 1

    def update_inputs(state: Climb) -> Tensor:
        memory, clean = state.memory, state.clean
        if state.step == 0:
            memory["direction"] = _sample_direction(state, purpose)
            memory["radius"] = state.eps.maximum(
                magnitude(torch.ones_like(clean[0]), state.norm).max()
            )
            memory["has_boundary"] = torch.zeros_like(state.fooled)
        direction, radius = memory["direction"], memory["radius"]
        random_values = memory["random"][:, state.step]
        directions = _propose_directions(state, direction, random_values, state.step * step_queries)
        is_adversarial = _query_decisions(state, directions * radius[:, None])
        # Until a row has crossed its boundary, it accepts every proposal: a random walk.
        is_searching = ~memory["has_boundary"] & ~is_adversarial.any(1)
        merged = _merge_candidates(direction, directions, is_adversarial | is_searching[:, None])
        merged = merged.clamp_(-1, 1) if state.norm == "linf" else _normalize_l2(merged)
        first = _select_columns(directions, is_adversarial.max(1).indices)
        direction = direction.where(per_row(memory["has_boundary"], clean), first)
        direction = merged.where(per_row(is_searching, clean), direction)
        memory["has_boundary"] = ~is_searching
        memory["direction"], memory["radius"] = _shrink_radius(state, merged, direction, radius)
        return (clean + state.eps * memory["direction"]).clamp_(0, 1)

    return _ascend_in_groups(
        problem, problem.clean, queries // step_queries, count, update_inputs, purpose
    )


def _shrink_radius(
    state: Climb, proposal: Tensor, direction: Tensor, radius: Tensor
) -> tuple[Tensor, Tensor]:
    """Search along `proposal` and `direction` for a smaller adversarial radius, down to `eps`."""
    radii = torch.stack([radius * factor for factor in _RADIUS_FACTORS for _ in range(2)], 1)
    radii = radii.maximum(state.eps[:, None])
    directions = torch.stack([proposal, direction] * len(_RADIUS_FACTORS), 1)
    is_nearer, index = _query_decisions(state, directions * radii).max(1)  # the first is smallest
    is_nearer = per_row(is_nearer, radius)
    direction = _select_columns(directions, index).where(is_nearer, direction)
    return direction, _select_columns(radii, index).where(is_nearer, radius)


def _select_columns(values: Tensor, columns: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device), columns]


def sample_stripes(problem: Problem, purpose: str = "") -> Tensor:
    """The Square attack's start: vertical stripes of random sign, with norm `eps`."""
    if problem.norm not in _DENSE_NORMS:
        return problem.sample_start(f"stripes/{purpose}")
    return (problem.clean + problem.eps * _sample_direction(problem, purpose)).clamp_(0, 1)


def _sample_direction(rows: Problem | Climb, purpose: str) -> Tensor:
    noise = rows.target.noise(rows.clean[..., :1, :], "uniform", f"stripes/{purpose}")
    stripes = _to_signs(noise).expand_as(rows.clean)
    return stripes / magnitude(stripes, rows.norm)


def _get_proposal_count(problem: Problem, queries: int) -> int:
    count = min(queries // 16, _MAX_PROPOSALS, _MAX_CPU_VALUES // problem.clean[0].numel())
    return max(count, _MIN_PROPOSALS)


def _ascend_in_groups(
    problem: Problem,
    start: Tensor,
    steps: int,
    count: int,
    update: Callable[[Climb], Tensor],
    purpose: str,
) -> Iterate:
    """Ascend in groups of rows whose `count` candidates fit in memory.

    `update` finds uniform values of shape (N, steps, count, 3 + channels) in `memory["random"]`.
    """
    clean, steps = problem.clean, max(1, steps)

    def seed_and_update(state: Climb) -> Tensor:
        if state.step == 0:
            like = clean.new_empty(len(state.clean), steps, count, 3 + clean.shape[1:-2].numel())
            state.memory["random"] = state.target.noise(like, "uniform", f"proposals/{purpose}")
        return update(state)

    def run_group(rows: slice) -> Iterate:
        group = problem.take(rows)
        return ascend(
            group.target,
            group.clean,
            group.eps,
            norm=group.norm,
            steps=steps,
            start=start[rows],
            move=seed_and_update,
            gradient=False,
        )

    max_values = _MAX_CPU_VALUES if clean.is_cpu else _MAX_ACCELERATOR_VALUES
    group_size = max(1, max_values // (count * clean[0].numel()))
    groups = (slice(first, first + group_size) for first in range(0, len(clean), group_size))
    return Iterate(*map(torch.cat, zip(*map(run_group, groups), strict=True)))


def _query_decisions(state: Climb, perturbations: Tensor) -> Tensor:
    candidates = (state.clean[:, None] + perturbations).clamp_(0, 1)
    return state.target.evaluate_candidates(candidates).fooled


def _merge_candidates(base: Tensor, candidates: Tensor, is_accepted: Tensor) -> Tensor:
    """`base` (N, ...) plus the changes that the accepted `candidates` (N, K, ...) make to it."""
    weights = is_accepted.view(*is_accepted.shape, *[1] * (base.dim() - 1))
    return base + (candidates - base[:, None]).mul_(weights).sum(1)


def _to_signs(uniform: Tensor) -> Tensor:
    return torch.where(uniform < 0.5, 1.0, -1.0).to(uniform)


def _normalize_l2(values: Tensor) -> Tensor:
    return values / magnitude(values, "l2").clamp_min(1e-12)


def _sample_squares(
    like: Tensor, random_values: Tensor, spent: int, scale: float = 1
) -> tuple[Tensor, Tensor]:
    """A 0/1 window and a sign per channel for each proposal, to broadcast to (N, K, ...).

    Sides are log-uniform, up to a limit that decays with the `spent` queries.
    """
    size = like.shape[-2:]
    max_side = max(0.7 * (1 + spent / 20) ** -0.3, 2 * _MIN_SIDE)
    fractions = _MIN_SIDE * (max_side / _MIN_SIDE) ** random_values[..., 2:3]
    sides = (scale * fractions * math.sqrt(size.numel())).round().clamp(1, min(size))
    ranges = []
    for axis, length in enumerate(size):
        first = (random_values[..., axis, None] * (length - sides + 1)).floor()
        indices = torch.arange(length, device=like.device)
        ranges.append(((indices >= first) & (indices < first + sides)).to(like))
    windows = ranges[0][..., :, None] * ranges[1][..., None, :]
    shape = random_values.shape[:2]
    signs = _to_signs(random_values[..., 3:]).view(*shape, *like.shape[1:-2], 1, 1)
    return windows.view(*shape, *[1] * (like.dim() - 3), *size), signs


def _propose_directions(
    state: Climb, direction: Tensor, random_values: Tensor, spent: int
) -> Tensor:
    """(N, K, ...) variants of `direction`, each changed in one square and of norm at most 1."""
    windows, signs = _sample_squares(direction, random_values, spent)
    if state.norm == "l2":
        step = signs * (_L2_STEP_SIZE / _compute_lengths(windows, direction))
        return _normalize_l2(torch.addcmul(direction[:, None], windows, step))
    # A square that already has these signs would waste its query, so it gets the opposite ones.
    is_positive = (direction > 0).to(direction).flatten(1, -3).flatten(2)
    flat_windows = windows.flatten(2)
    positive_counts = flat_windows @ is_positive.transpose(1, 2)
    expected_counts = flat_windows.sum(2, keepdim=True) * (signs.flatten(2) > 0)
    is_unchanged = (positive_counts == expected_counts).all(2)
    signs = signs * (1 - 2 * is_unchanged.view(*signs.shape[:2], *[1] * (signs.dim() - 2)))
    return torch.lerp(direction[:, None], signs, windows)


def _compute_lengths(windows: Tensor, like: Tensor) -> Tensor:
    """The L2 norm of each window over the channels of `like`."""
    return (windows.sum((-2, -1), keepdim=True) * like.shape[-3]).sqrt()


def _derive_uniform(values: Tensor, like: Tensor) -> Tensor:
    """The low digits of uniform `values`, (N, K), shaped to broadcast against `like`. They are
    independent of the position that a value selected."""
    return (values * 4096).frac().view(*values.shape, *[1] * (like.dim() - 2))


def _propose_jumps(direction: Tensor, random_values: Tensor, spent: int) -> Tensor:
    """In L2, move up to eps into a small square, since a model may ignore small changes.

    A run of consecutive values is reset to free that budget. Rescaling all of them would undo the
    changes that have just crossed a threshold.
    """
    windows, signs = _sample_squares(direction, random_values, spent, _JUMP_SCALE)
    size, offset = (_derive_uniform(random_values[..., i], windows) for i in (0, 1))
    size, direction = _MIN_JUMP_SIZE**size, direction[:, None]
    squares = direction.square()
    total = squares.sum((-3, -2, -1), keepdim=True)
    position = squares.flatten(-3).cumsum(-1).view_as(squares) - squares / 2 - offset * total
    is_kept = position.where(position >= 0, position + total) >= size**2 - (1 - total)
    values = signs * (size / _compute_lengths(windows, direction))
    result = torch.lerp(direction * is_kept, values, windows)
    return result / magnitude(result, "l2").clamp_min(1)


def _propose_inputs(state: Climb, inputs: Tensor, random_values: Tensor, spent: int) -> Tensor:
    direction = (inputs - state.clean) / state.eps.clamp_min(1e-12)
    if state.norm == "l2":
        step_values, jump_values = random_values.chunk(2, 1)
        steps = _propose_directions(state, direction, step_values, spent)
        directions = torch.cat([steps, _propose_jumps(direction, jump_values, spent)], 1)
    else:
        directions = _propose_directions(state, direction, random_values, spent)
    return directions.mul_(state.eps[:, None]).add_(state.clean[:, None]).clamp_(0, 1)


def _propose_swaps(state: Climb, inputs: Tensor, random_values: Tensor, spent: int) -> Tensor:
    """As in Sparse-RS (Croce et al. 2022): reset as many changed pixels as a small square has, and
    move that square to a corner of the color cube."""
    windows, signs = _sample_squares(inputs, random_values, spent, _SWAP_SCALE)
    clean, inputs = state.clean[:, None], inputs[:, None]
    ranks = (inputs != clean).any(-3, keepdim=True).flatten(-2).cumsum(-1)
    fractions = _derive_uniform(random_values[..., 0], ranks)
    offsets = ranks - (fractions * ranks[..., -1:]).floor()
    is_reset = (offsets > 0) & (offsets <= windows.flatten(-2).sum(-1, keepdim=True))
    reset = clean.where(is_reset.unflatten(-1, clean.shape[-2:]), inputs)
    candidates = ((signs + 1) / 2).where(windows > 0, reset).flatten(0, 1)
    clean, eps = (x.repeat_interleave(windows.shape[1], 0) for x in (state.clean, state.eps))
    return project(candidates, clean, eps, state.norm).view_as(reset)


def _propose_patches(state: Climb, inputs: Tensor, random_values: Tensor, spent: int) -> Tensor:
    """As in Patch-RS (Croce et al. 2022): move a square inside the patch to a corner of the color
    cube or, in one proposal of four, move the patch."""
    size = inputs.shape[-2:]
    windows = locate_patch(inputs, state.clean, state.eps)
    mask, candidates = windows.create_mask(size), []
    for index, values in enumerate(random_values.unbind(1)):
        y, x, scale = (per_row(column, inputs) for column in values[:, :3].unbind(1))
        if index % 4 == 3:
            radius = max(size) * (1 / max(size)) ** scale
            corner = windows.top + radius * (2 * y - 1), windows.left + radius * (2 * x - 1)
            moved = windows.move_to(corner[0].round(), corner[1].round(), size)
            offsets = moved.top - windows.top, moved.left - windows.left
            translated = _translate_images(inputs, *offsets)
            candidates.append(translated.where(moved.create_mask(size), state.clean))
            continue
        side = (windows.height * 0.7 * (_MIN_SIDE / 0.7) ** scale).round().clamp_min(1).long()
        top = windows.top + (y * (windows.height - side + 1)).long()
        left = windows.left + (x * (windows.width - side + 1)).long()
        color = (values[:, 3:] < 0.5).to(inputs).view(*inputs.shape[:-2], 1, 1)
        square = Windows(top, left, side, side).create_mask(size)
        candidates.append(color.where(square & mask, inputs))
    return torch.stack(candidates, 1)


def _translate_images(images: Tensor, row_offset: Tensor, column_offset: Tensor) -> Tensor:
    height, width = images.shape[-2:]
    rows = (torch.arange(height, device=images.device)[:, None] - row_offset) % height
    columns = (torch.arange(width, device=images.device) - column_offset) % width
    return images.gather(-2, rows.expand_as(images)).gather(-1, columns.expand_as(images))
