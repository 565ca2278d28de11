"""The projected ascent loop that every iterative attack uses."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from harness.attacks.ascent_state import Climb
from harness.attacks.gradient_reuse import StrideSchedule, compute_max_strides
from harness.attacks.target import Evaluation, Target
from harness.threat_models.lp import DENSE_NORMS, per_row
from harness.utils.pytree import take_rows

_ACCELERATOR_CHECK_INTERVAL = 4


class Iterate(NamedTuple):
    """Perturbed inputs, with their `loss`, `fooled` and `finished` from `Target.evaluate`."""

    inputs: Tensor
    loss: Tensor
    fooled: Tensor
    finished: Tensor

    def take(self, rows: Tensor) -> "Iterate":
        """Return the iterate of the row indices `rows`."""
        return Iterate(*(column[rows] for column in self))

    def keep_stronger(self, rows: Tensor, found: "Iterate") -> None:
        """Overwrite in place each of `rows` for which the iterate `found` is stronger."""
        ranks = _compute_rank(found), _compute_rank(self)[rows]
        is_stronger = _is_stronger(found.loss, self.loss[rows], *ranks)
        for column, new_column in zip(self, found, strict=True):
            column[rows[is_stronger]] = new_column[is_stronger]


def ascend(
    target: Target,
    clean: Tensor,
    eps: Tensor,
    *,
    norm: str,
    steps: int,
    step_size: Tensor | float | None = None,
    start: Tensor | None = None,
    move: Callable[[Climb], Tensor] | None = None,
    gradient: bool = True,
    reuse_gradients: bool = False,
) -> Iterate:
    """Maximize the target's loss within `eps` of `clean`, and return each row's strongest iterate.

    Iterates are ordered by success, then by loss. The clean input is not an iterate, but a given
    `start` is. Fooled rows stop early if `target.stops_early`. On an accelerator they may stay in
    the batch for up to three more steps, which change neither their result nor their pass counts.

    eps, step_size: per row, shaped to broadcast against the inputs.
    move: the update rule, which returns the next inputs within `eps`. The default is a
        steepest-ascent step of `memory["step_size"]`: `step_size` if given, or else `eps`.
    gradient: False for a gradient-free `move`.
    reuse_gradients: skip the model on steps where a row's gradient direction is stable, and repeat
        the ascent without that for rows that end near the decision boundary. It has an effect only
        with the default `move`, in linf and l2, and if the target stops early and has no objective.
    """
    clean = clean.detach()
    inputs = (clean if start is None else start.detach()).clone()
    sizes = torch.zeros_like(eps) + (eps if step_size is None else step_size)
    can_reuse = target.stops_early and norm in DENSE_NORMS and gradient and not move and steps > 2
    can_reuse &= not target._objective  # it takes all rows, so none may finish before the others
    can_reuse &= target._context.reuses_gradients
    schedule = None
    if reuse_gradients and can_reuse and (max_strides := compute_max_strides(sizes, eps)).max() > 1:
        result, margin = target._evaluate(inputs, gradient=True, is_exact=False)
        schedule = StrideSchedule(steps, max_strides, margin)
    else:
        evaluate = target.evaluate_shared if start is None else target.evaluate
        result = evaluate(inputs, gradient=gradient and steps > 0)
    initial_values = inputs, result.loss, result.fooled, result.gradient
    climb = Climb(target, norm, 0, clean.clone(), eps.clone(), *initial_values)
    climb.memory["step_size"] = sizes.clone()
    best = _BestIterates(inputs, result, is_iterate=start is not None or steps == 0)
    _run_steps(climb, best, steps, move, gradient, schedule)
    strongest = Iterate(best.inputs, best.loss, best.rank > 0, best.rank > 1)
    result_columns = clean, strongest.inputs, strongest.finished
    if schedule and len(rows := schedule.find_near_misses(target, *result_columns)):
        step_size, start = take_rows((sizes, start), rows)
        problem = target.take(rows), clean[rows], eps[rows]
        repeated = ascend(*problem, norm=norm, steps=steps, step_size=step_size, start=start)
        strongest.keep_stronger(rows, repeated)
    return strongest


def _run_steps(
    climb: Climb,
    best: "_BestIterates",
    steps: int,
    move: Callable[[Climb], Tensor] | None,
    has_gradient: bool,
    schedule: StrideSchedule | None,
) -> None:
    """With a `schedule`, an iteration may be several steps, and a row finishes after its last."""
    context, stops_early = climb.target._context, climb.target.stops_early
    interval = context.check_interval or (1 if climb.clean.is_cpu else _ACCELERATOR_CHECK_INTERVAL)
    for step in range(steps):
        # Most rows that finish do so in the first step.
        is_check_due = stops_early and (step % interval == 0 or step == 1)
        if is_check_due and best.is_finished.any():
            _remove_finished_rows(climb, best)
            if not len(climb.inputs):
                break
        rows, is_masked = climb.target._rows, stops_early and not is_check_due
        old_counts = context.pass_counts[rows] if is_masked else None
        climb.step, previous, is_last = step, climb.inputs, step + 1 == steps
        with torch.no_grad():
            if schedule:
                climb.inputs = schedule.take_strides(climb, best.rows)
            else:
                climb.inputs = move(climb) if move else climb.stepped(climb.memory["step_size"])
        with_gradient = has_gradient and not is_last
        result, margin = climb.target._evaluate(climb.inputs, with_gradient, not has_gradient)
        if old_counts is not None:
            context.add_counts_where(rows, old_counts - context.pass_counts[rows], best.is_finished)
        climb.loss, climb.fooled, climb.gradient = result.loss, result.fooled, result.gradient
        if schedule:
            schedule.record_margins(best.rows, margin, best.is_finished)
        best.update(previous, result)
        if schedule:
            best.is_finished |= schedule.remaining_steps[best.rows] == 0
    best.save(climb.inputs, best.is_current)


def retry(
    target: Target,
    clean: Tensor,
    eps: Tensor,
    attempts: Iterable[Callable[[Target, Tensor, Tensor], Iterate]],
) -> Iterate:
    """Call each `attempt(target, clean, eps)` on the unfinished rows, and keep the strongest."""
    pending = iter(attempts)
    best = next(pending)(target, clean, eps)
    for attempt in pending:
        if not len(rows := _find_rows(~best.finished)):
            break
        best.keep_stronger(rows, attempt(target.take(rows), clean[rows], eps[rows]))
    return best


class _BestIterates:
    """The best iterate is nearly always the latest, so it is copied only once it no longer is."""

    def __init__(self, inputs: Tensor, first: Evaluation, is_iterate: bool) -> None:
        self.inputs = torch.empty_like(inputs)
        self.loss = first.loss.clone() if is_iterate else torch.full_like(first.loss, -torch.inf)
        self.rank = _compute_rank(first)
        self.rows = torch.arange(len(inputs), device=inputs.device)
        self.is_current, self.is_finished = torch.ones_like(first.fooled), first.finished.clone()

    def update(self, previous: Tensor, result: Evaluation) -> None:
        rank, old_loss, old_rank = _compute_rank(result), self.loss[self.rows], self.rank[self.rows]
        is_stronger = _is_stronger(result.loss, old_loss, rank, old_rank) & ~self.is_finished
        self.save(previous, self.is_current & ~is_stronger)
        self.loss[self.rows] = torch.where(is_stronger, result.loss, old_loss)
        self.rank[self.rows] = torch.where(is_stronger, rank, old_rank)
        self.is_current, self.is_finished = is_stronger, self.is_finished | result.finished

    def save(self, inputs: Tensor, mask: Tensor) -> None:
        if not inputs.is_cpu:  # finding the rows would wait for the device
            self.inputs[self.rows] = inputs.where(per_row(mask, inputs), self.inputs[self.rows])
        elif len(rows := _find_rows(mask)):
            self.inputs.index_copy_(0, self.rows[rows], inputs.index_select(0, rows))


def _compute_rank(result: Evaluation | Iterate) -> Tensor:
    return result.fooled.int() + result.finished


def _is_stronger(loss: Tensor, old_loss: Tensor, rank: Tensor, old_rank: Tensor) -> Tensor:
    return torch.where(rank == old_rank, loss >= old_loss, rank > old_rank)


def _find_rows(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def _remove_finished_rows(climb: Climb, best: _BestIterates) -> None:
    """Move the last active rows into the gaps, which copies only as many rows as have finished."""
    finished = best.is_finished
    best.save(climb.inputs, finished & best.is_current)
    count = len(finished) - int(finished.sum())
    gaps, sources = _find_rows(finished[:count]), _find_rows(~finished[count:]) + count

    def compact(tensor: Tensor) -> Tensor:
        return tensor.index_copy_(0, gaps, tensor.index_select(0, sources))[:count]

    climb.target = climb.target.take(compact(torch.arange(len(finished), device=gaps.device)))
    climb.memory = {name: compact(tensor) for name, tensor in climb.memory.items()}
    climb.gradient = climb.gradient.contiguous()  # autograd may return a broadcast view
    for name in ("clean", "eps", "inputs", "loss", "fooled", "gradient"):
        setattr(climb, name, compact(getattr(climb, name)))
    best.rows, best.is_current = compact(best.rows), compact(best.is_current)
    best.is_finished = torch.zeros_like(best.is_current)
