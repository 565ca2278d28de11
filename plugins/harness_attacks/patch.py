"""`patch`: a search over the location and the pixels of one square, by successive halving."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from harness import Climb, Iterate, Target, ascend, attack, steepest
from harness_attacks.gradient_search import CLASS_COUNT, Problem, get_indices, get_target_classes
from harness_attacks.patch_locations import LocationQueue, locate_patch
from harness_attacks.target_classes import create_class_objective


class _Round(NamedTuple):
    location_factor: int  # a multiple of `locations`
    finalist_count: int
    max_remainder: float  # the fraction of the clean margin that may remain for the next round
    is_scan: bool = False  # its locations are measured, and it ascends the margin of any class


_ROUNDS = (
    _Round(1, 4, 0.8),
    _Round(2, 16, 0.45, is_scan=True),
    _Round(4, 12, 0.45),
    _Round(32, 16, 0, is_scan=True),
)
_DENSE_ROUND = _Round(1, 2, 0)
_LOCATIONS, _DENSE_LOCATIONS, _STEPS = 32, 12, 40
_SCREENING_STEPS, _FINALIST_FRACTION = 2, 0.25  # of `steps`
_FIRST_STEP_SIZE, _REFINEMENT_STEP_SIZE, _MOMENTUM = 1.0, 0.5, 0.6
_SHIFTS, _SHIFT_SIZE, _SHIFT_STEPS = ((-1, 0), (1, 0), (0, -1), (0, 1)), 0.2, 4


class _Candidates(NamedTuple):
    """K patches per row."""

    inputs: Tensor
    columns: Tensor  # of their target classes
    losses: Tensor

    def select_best(self, count: int, *others: "_Candidates") -> "_Candidates":
        fields = [torch.cat(items, 1) for items in zip(self, *others, strict=True)]
        order = fields[-1].argsort(dim=1, descending=True, stable=True)[:, :count]
        rows = torch.arange(len(order), device=order.device)[:, None]
        return _Candidates(*(field[rows, order] for field in fields))


def _get_strength(
    locations: int | None = None, steps: int = _STEPS, **_: Any
) -> Literal["weak", "strong"]:
    return "strong" if (locations or _LOCATIONS) >= _LOCATIONS and steps >= _STEPS else "weak"


@attack(pooled=True, strength=_get_strength, end_to_end=True, norms=["patch"], usual_steps=250)
def patch(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: str,
    locations: PositiveInt | None = None,
    steps: PositiveInt = _STEPS,
) -> Tensor:
    """A square patch for each sample, with a search for its location and target class.

    Each of `locations` (32, or 12 in a task without classes) gets two steps, and the best ones a
    quarter of `steps`. The best of those is shifted, and gets all `steps`. A sample that comes near
    to an error gets a scan of the image, and more locations. `auto` also handles gradient masking.
    """
    return search_patch(Problem(target.on_margin(), inputs, eps, norm), locations, steps).inputs


def search_patch(
    problem: Problem, location_count: int | None = None, steps: int = _STEPS, purpose: str = ""
) -> Iterate:
    """`purpose` seeds the random locations and pixels."""
    has_margin = "fooled" in problem.target.offers
    location_count = location_count or (_LOCATIONS if has_margin else _DENSE_LOCATIONS)
    classes, margins = get_target_classes(problem, CLASS_COUNT)
    losses = torch.full_like(margins[:, 0], -torch.inf)
    best = Iterate(problem.clean.clone(), losses, losses > 0, losses > 0)
    queue, rows = LocationQueue.create(problem, classes, margins), get_indices(losses < 0)
    scan: LocationQueue | None = None
    for index, settings in enumerate(_ROUNDS if has_margin else [_DENSE_ROUND]):
        search = _PatchSearch(queue, None if classes is None else classes[rows], best.take(rows))
        if settings.is_scan:
            scan = scan or queue.scan_locations()
            search = replace(search, queue=replace(scan, scores=scan.scores.clone()), classes=None)
        count, seed = settings.location_factor * location_count, f"{purpose}/{index}"
        count = min(count, search.queue.scores[0].numel())
        search.run_round(count, settings.finalist_count, steps, seed)
        best.keep_stronger(rows, search.best)
        is_near = ~best.fooled & (best.loss >= settings.max_remainder * margins.amax(1))
        if not len(remaining := get_indices(is_near[rows])):
            break
        queue, scan, rows = queue.take(remaining), scan and scan.take(remaining), rows[remaining]
    return best


@dataclass(frozen=True)
class _PatchSearch:
    """Updates `best` in place."""

    queue: LocationQueue
    classes: Tensor | None
    best: Iterate

    def run_round(self, count: int, finalist_count: int, steps: int, purpose: str) -> None:
        problem, index = self.queue.problem, 0
        finalists: list[_Candidates] = []
        while index < count and not self.best.finished.all():
            size = min(max(1, index), self.queue.group_size, count - index)
            starts = self.queue.pop_starts(size, index, purpose)
            group = self._improve_patches(*starts, _SCREENING_STEPS, _FIRST_STEP_SIZE)
            finalists, index = [group.select_best(finalist_count, *finalists)], index + size
        settings = math.ceil(_FINALIST_FRACTION * steps), _REFINEMENT_STEP_SIZE
        [(inputs, columns, _)] = finalists
        winner = self._improve_patches(inputs, columns, *settings).select_best(1)
        if count > len(_SHIFTS):
            moved = [_shift_patch(problem, winner.inputs[:, 0], shift) for shift in _SHIFTS]
            inputs, columns = torch.stack(moved, 1), winner.columns.expand(-1, len(_SHIFTS))
            shifted = self._improve_patches(inputs, columns, _SHIFT_STEPS, _FIRST_STEP_SIZE)
            winner = winner.select_best(1, shifted)
        self._improve_patches(winner.inputs, winner.columns, steps, _REFINEMENT_STEP_SIZE)

    def _improve_patches(
        self, starts: Tensor, columns: Tensor, steps: int, first_size: float
    ) -> _Candidates:
        """Ascend from (N, K, ...) `starts`, in the rows that have not finished."""
        losses = starts.new_full(columns.shape, -torch.inf)
        candidates, count = _Candidates(starts.clone(), columns, losses), columns.shape[1]
        if not len(rows := get_indices(~self.best.finished)):
            return candidates
        problem = self.queue.problem.take(rows)
        clean, eps = (x.repeat_interleave(count, 0) for x in (problem.clean, problem.eps))
        with problem.target.repeat_rows(count) as target:
            if self.classes is not None:
                target = create_class_objective(
                    target, self.classes.gather(1, columns)[rows].flatten()
                )
            repeated = replace(problem, target=target, clean=clean, eps=eps)
            result = _ascend_patch(repeated, starts[rows].flatten(0, 1), steps, first_size)
        inputs, loss, fooled, finished = (x.unflatten(0, (-1, count)) for x in result)
        candidates.inputs[rows], losses[rows] = inputs, loss
        ranks = fooled.int() + finished
        strongest = loss.where(ranks == ranks.amax(1, True), -torch.inf).argmax(1)
        offsets = count * torch.arange(len(rows), device=rows.device)
        self.best.keep_stronger(rows, result.take(offsets + strongest))
        return candidates


def _shift_patch(problem: Problem, inputs: Tensor, shift: tuple[int, int]) -> Tensor:
    """Move the window, and keep the pixels that are still inside it."""
    windows, size = locate_patch(inputs, problem.clean, problem.eps), inputs.shape[-2:]
    distance = (_SHIFT_SIZE * windows.height).round().clamp_min(1)
    top, left = windows.top + shift[0] * distance, windows.left + shift[1] * distance
    mask, old_mask = windows.move_to(top, left, size).create_mask(size), windows.create_mask(size)
    pixels = inputs.where(old_mask, problem.target.noise(inputs, "uniform", "shift"))
    return pixels.where(mask, problem.clean)


def _ascend_patch(problem: Problem, start: Tensor, steps: int, first_size: float) -> Iterate:
    """Signed steps with momentum and a cosine decay, inside the window of `start`."""

    def update_inputs(state: Climb) -> Tensor:
        memory = state.memory
        if state.step == 0:
            windows = locate_patch(state.inputs, state.clean, state.eps)
            memory["mask"] = windows.create_mask(start.shape[-2:])
        velocity = steepest(state.gradient * memory["mask"], "l2")
        memory["velocity"] = velocity + _MOMENTUM * memory.get("velocity", 0)
        size = first_size * (1 + math.cos(math.pi * state.step / steps)) / 2
        return state.inputs.add(memory["velocity"].sign(), alpha=size).clamp_(0, 1)

    target, clean, eps, norm = problem.target, problem.clean, problem.eps, problem.norm
    return ascend(target, clean, eps, norm=norm, steps=steps, start=start, move=update_inputs)
