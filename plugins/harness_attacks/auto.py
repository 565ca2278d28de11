"""`auto`: a minimum of steps for every sample, more while the loss improves, and an audit."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness import Iterate, Target, attack
from harness_attacks.dense import audit_dense, search_dense
from harness_attacks.distant_search import AUDIT_RESTARTS, search_distant
from harness_attacks.gradient_search import (
    ClassSearch,
    GradientSource,
    Problem,
    Round,
    ascend_cosine,
    compute_direction,
    find_gradient_sources,
    get_indices,
    search_classes,
    search_sources,
)
from harness_attacks.patch import search_patch
from harness_attacks.pixel_losses import Loss, select_losses
from harness_attacks.query_search import sample_stripes, search_decisions, search_scores
from harness_attacks.stochastic import (
    audit_stochastic,
    estimate_margin,
    search_stochastic,
    update_best,
)


class _QueryRound(NamedTuple):
    """A round of queries, and the conditions of which a row must meet one to get the next."""

    queries: int
    horizon: float
    """The round's gain, times this, covers the remaining margin."""
    max_remainder: float
    """At most this fraction of the clean margin remains."""
    max_stalled_remainder: float
    """Likewise, where gradient ascent may have stalled: there gains are rare and large."""


_QUERY_ROUNDS = (
    _QueryRound(16, 100, 0.1, 0.5),
    _QueryRound(48, 50, 0.03, 0.4),
    _QueryRound(128, 20, 0.005, 0.35),
    _QueryRound(256, 12, 0, 0.3),
    _QueryRound(512, 8, 0, 0.25),
    _QueryRound(1024, 5, 0, 0.2),
    _QueryRound(1024, 5, 0, 0.1),
    _QueryRound(2048, 0, 0, 0),
)
# Gradient ascent may have stalled if queries add this fraction of the clean margin to its result,
# or if the gradients at that result and at the clean input have a lower cosine similarity.
_MIN_STALL_GAIN, _MIN_GRADIENT_COSINE = 0.002, 0.2
_RESTART_QUERIES, _MAX_RESTART_REMAINDER = (256, 256, 512, 1024), 0.2
_DENSE_MARGIN = 0.05  # of the loss: stands for the remaining margin in a task without one
_SCREEN_STEPS, _TRANSFER_STEPS = 3, 20
_REFINEMENT_STEPS, _REFINEMENT_SCALE = 15, 0.125
_DECISION_QUERIES = 2500
_MAX_QUERY_NOISE = 0.01  # the margin's standard deviation, as a fraction of the gain so far
_AUDIT_QUERIES, _DENSE_AUDIT_QUERIES = 5000, 64
_AUDIT_STEPS, _MIN_AUDIT_STEPS, _AUDIT_CLASS_COUNT = 100, 10, 2
_AUDIT_LOCATIONS = 32


def audit_auto(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    start: Tensor,
    *,
    norm: str,
    round_index: int,
    effort: float = 1,
) -> Tensor:
    """Long restarts and queries, however robust a row appears. `effort` scales a classifier's."""
    problem, losses = _create_problem(target, inputs, eps, norm)
    best, purpose = problem.evaluate(start), f"audit {round_index}/"
    sources = find_gradient_sources(problem)
    if norm == "patch":
        count = max(1, round(effort * _AUDIT_LOCATIONS))
        search = partial(search_patch, location_count=count, purpose=purpose)
        search_sources(problem, sources, best, ~best.fooled, lambda p, _: search(p))
        return _audit_queries(problem, sources, best, purpose, effort).inputs
    if "fooled" not in target.offers:
        audit_dense(problem, sources, losses, best, round_index)
        _run_queries(problem, sources, best, ~best.finished, _DENSE_AUDIT_QUERIES, 0, purpose)
        return best.inputs
    if target.draws > 1:
        best = audit_stochastic(problem, sources, start, purpose)
        result = _audit_queries(problem, [], problem.evaluate(best.inputs), purpose, effort)
        update_best(problem, best, torch.arange(len(inputs), device=inputs.device), result.inputs)
        return best.inputs

    def run_restarts(subproblem: Problem, start: Tensor) -> Iterate:
        search = ClassSearch(subproblem, subproblem.evaluate(start), _AUDIT_CLASS_COUNT)
        steps = max(_MIN_AUDIT_STEPS, round(effort * _AUDIT_STEPS))
        result = search.run_rounds([Round(math.inf, steps, _AUDIT_CLASS_COUNT)], purpose)
        return search_distant(subproblem, result, AUDIT_RESTARTS, purpose)

    search_sources(problem, sources, best, ~best.fooled, run_restarts)
    return _audit_queries(problem, sources, best, purpose, effort).inputs


def _audit_queries(
    problem: Problem, sources: Sequence[GradientSource], best: Iterate, purpose: str, effort: float
) -> Iterate:
    """Update and return `best`. `sources` refine the results of the queries."""
    is_flat = best.loss == problem.evaluate(problem.clean).loss
    has_margin = "fooled" in problem.target.offers
    queries = round(effort * _AUDIT_QUERIES) if has_margin else _DENSE_AUDIT_QUERIES
    _run_decisions(problem, best, is_flat, queries, purpose)
    _run_queries(problem, sources, best, ~is_flat & ~best.fooled, queries, 0, purpose)
    return best


def screen_auto(target: Target, inputs: Tensor, eps: Tensor, *, norm: str) -> Tensor:
    return ascend_cosine(Problem(target.on_margin(), inputs, eps, norm), _SCREEN_STEPS).inputs


@attack(
    pooled=True,
    strength="adaptive",
    audit=audit_auto,
    end_to_end=True,
    screen=screen_auto,
    norms=["*"],
)
def auto(target: Target, inputs: Tensor, eps: Tensor, *, norm: str) -> Tensor:
    """AutoAttack's strength for a small part of its work, with nothing to tune.

    1. Ascend the margin, then the nearest of the nine likeliest wrong classes, with restarts near
       the boundary. Without classes, ascend and restart while the loss improves.
    2. Repeat that with each surrogate gradient that differs from the model's own, and transfer
       from the undefended model.
    3. Continue from the best point with random squares, while they gain enough to matter. A
       model that returns only labels gets a decision-based search.
    4. Audit a fixed subset of the robust samples with long restarts and 5,000 queries. If that
       succeeds on any, all of them get it.

    A stochastic classifier gets one Monte Carlo sample per step, averaged by momentum. A sample
    stops early once its margin exceeds three standard deviations of the model's noise. For a patch,
    step 1 is the attack `patch`.
    """
    problem, losses = _create_problem(target, inputs, eps, norm)
    search: Callable[[Problem], Iterate] = _search_gradients
    if norm == "patch":
        search = search_patch
    elif "fooled" not in target.offers:
        best, sources = search_dense(problem, find_gradient_sources(problem), losses)
        return _finish_search(problem, sources, best).inputs
    elif target.draws > 1:
        return _finish_stochastic_search(problem, *search_stochastic(problem)).inputs
    best = search(problem)
    if len(rows := get_indices(~best.finished)):
        subproblem, result = problem.take(rows), best.take(rows)
        sources = find_gradient_sources(subproblem)
        search_sources(subproblem, sources[1:], result, ~result.finished, lambda p, _: search(p))
        best.keep_stronger(rows, _finish_search(subproblem, sources, result))
    return best.inputs


def _search_gradients(problem: Problem) -> Iterate:
    return search_distant(problem, search_classes(problem))


def _create_problem(
    target: Target, inputs: Tensor, eps: Tensor, norm: str
) -> tuple[Problem, list[Loss]]:
    if "fooled" in target.offers:
        return Problem(target.on_margin(), inputs, eps, norm), []
    target, losses = select_losses(target, inputs)
    return Problem(target, inputs, eps, norm), losses


def _finish_search(problem: Problem, sources: Sequence[GradientSource], best: Iterate) -> Iterate:
    """Transfer from the undefended model, and then query. Updates and returns `best`."""
    is_active = ~best.finished
    if is_active.any() and (undefended := problem.target.undefended()):
        transfer = [GradientSource(undefended, is_active)]
        search_sources(
            problem, transfer, best, is_active, lambda p, _: ascend_cosine(p, _TRANSFER_STEPS)
        )
    if len(rows := get_indices(~best.fooled & ~best.finished)):
        remaining = [source.take(rows) for source in sources]
        best.keep_stronger(rows, _query_adaptively(problem.take(rows), remaining, best.take(rows)))
    return best


def _finish_stochastic_search(
    problem: Problem, best: Iterate, sources: Sequence[GradientSource]
) -> Iterate:
    """As `_finish_search`, but query only rows that have little noise or no gradient."""
    if len(rows := get_indices(~best.finished)) and (undefended := problem.target.undefended()):
        result = ascend_cosine(problem.replace_target(undefended).take(rows), _TRANSFER_STEPS)
        update_best(problem, best, rows, result.inputs)
    if not len(rows := get_indices(~best.finished)):
        return best
    subproblem = problem.take(rows)
    mean, deviation, _ = estimate_margin(subproblem, best.inputs[rows])
    gain = mean - subproblem.evaluate(subproblem.clean).loss
    has_gradient = torch.stack([source.is_usable[rows] for source in sources]).any(0)
    is_low_noise = deviation < _MAX_QUERY_NOISE * gain
    for draws, mask in ((1, is_low_noise), (problem.target.draws, ~is_low_noise & ~has_gradient)):
        if len(group := rows[mask]):
            subproblem = problem.replace_target(problem.target.with_draws(draws)).take(group)
            remaining = [GradientSource(t.with_draws(draws), u).take(group) for t, u in sources]
            initial = subproblem.evaluate(best.inputs[group])
            result = _query_adaptively(subproblem, remaining, initial)
            update_best(problem, best, group, result.inputs)
    return best


def _query_adaptively(
    problem: Problem, sources: Sequence[GradientSource], best: Iterate
) -> Iterate:
    """Query in rounds of growing length, each for the rows that the last one moved enough.

    Gradient ascent stops at local maxima, as where ReLUs are inactive or the gradient is masked.
    A finite step escapes those. Where the gradient sufficed, the first round gains nothing.
    """
    has_margin, is_active = "fooled" in problem.target.offers, torch.ones_like(best.fooled)
    clean_loss, previous_loss = problem.evaluate(problem.clean).loss, best.loss.clone()
    has_stalled = torch.zeros_like(is_active)
    if has_margin:
        first, last = (compute_direction(problem.target, x) for x in (problem.clean, best.inputs))
        has_stalled = (first * last).sum(1) < _MIN_GRADIENT_COSINE
    best.keep_stronger(get_indices(is_active), problem.evaluate(sample_stripes(problem)))
    spent, initial_loss = 0, previous_loss
    for queries, horizon, max_remainder, max_stalled_remainder in _QUERY_ROUNDS:
        _run_queries(problem, sources, best, is_active, queries, spent)
        gain, previous_loss, spent = best.loss - previous_loss, best.loss.clone(), spent + queries
        if not has_margin:
            is_active &= horizon * gain > _DENSE_MARGIN * best.loss.abs()
            continue
        has_stalled |= best.loss - initial_loss > -_MIN_STALL_GAIN * clean_loss
        limit = torch.where(has_stalled, max_stalled_remainder, max_remainder)
        is_near = best.loss > limit * clean_loss
        is_active &= ~best.fooled & (is_near | (horizon * gain > -best.loss))
    if has_margin:
        is_near = best.loss > _MAX_RESTART_REMAINDER * clean_loss
        _restart_queries(problem, sources, best, has_stalled & is_near & ~best.fooled)
        has_gradient = torch.stack([source.is_usable for source in sources]).any(0)
        _run_decisions(problem, best, (best.loss == clean_loss) & ~has_gradient, _DECISION_QUERIES)
    return best


def _restart_queries(
    problem: Problem, sources: Sequence[GradientSource], best: Iterate, is_active: Tensor
) -> None:
    """Update `best` by a search from a random start, which may end at another local maximum."""
    if not len(rows := get_indices(is_active)):
        return
    problem, sources = problem.take(rows), [source.take(rows) for source in sources]
    result, spent = problem.evaluate(sample_stripes(problem, "restart")), 0
    for queries in _RESTART_QUERIES:
        _run_queries(problem, sources, result, ~result.fooled, queries, spent, "restart")
        spent += queries
    best.keep_stronger(rows, result)


def _run_queries(
    problem: Problem,
    sources: Sequence[GradientSource],
    best: Iterate,
    is_active: Tensor,
    queries: int,
    spent: int,
    purpose: str = "",
) -> None:
    """Update `best` by queries, and then by small gradient steps where the queries improved it."""
    if not len(rows := get_indices(is_active)):
        return
    previous_loss, queries = best.loss.clone(), queries // problem.target.draws
    result = search_scores(problem.take(rows), best.inputs[rows], queries, spent, purpose)
    best.keep_stronger(rows, result)

    def refine_result(subproblem: Problem, start: Tensor) -> Iterate:
        return ascend_cosine(subproblem, _REFINEMENT_STEPS, start, scale=_REFINEMENT_SCALE)

    if queries > 4 * _REFINEMENT_STEPS:  # a gradient step costs about as much as three queries
        search_sources(problem, sources, best, best.loss > previous_loss, refine_result)


def _run_decisions(
    problem: Problem, best: Iterate, is_flat: Tensor, queries: int, purpose: str = ""
) -> None:
    """Update `best` for the rows whose loss no input has changed, as with one-hot outputs."""
    if len(rows := get_indices(is_flat & ~best.fooled)):
        queries //= problem.target.draws
        best.keep_stronger(rows, search_decisions(problem.take(rows), queries, purpose))
