"""Automatic BPDA: find surrogates that have a model's forward pass and a usable gradient."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from harness.models.crops import Forward, run_on_crop
from harness.models.wrappers import InputCopyingWrapper
from harness.surrogates.gradient_rules import ConstantSlope, Detach, GradientPlan, Link, RuleGraph
from harness.surrogates.gradient_scoring import GradientScorer
from harness.surrogates.logit_head import LogitHead, find_heads, match_decision
from harness.surrogates.purifier import PurifierSurrogate
from harness.surrogates.rule_calibration import Calibration, Trace
from harness.surrogates.shadow_calls import to_float
from harness.surrogates.shadow_contexts import repeat_random_values, suppress_model_errors
from harness.surrogates.shadow_graph import ShadowGraph, Site

_DITHER_SIZE, _PERTURBATION_SIZE = 1 / 255, 8 / 255
_SMOOTHINGS = 1.0, 0.3, 0.1, 0.03
_MAX_RULE_GROUPS = 8
_MIN_IMPROVEMENT = 1.02  # for which a rule group is dropped, or a purifier is differentiated
_MIN_RELATIVE_SCORE = 0.8  # for which a surrogate other than the best is kept
_REDUNDANT_COSINE = 0.95
_LAZY_PROBE_SAMPLES = 4
_BISECTION_STEPS = 6


class Surrogate(nn.Module):
    """Computes `model`'s output, or with a `head` its logits, with the gradient of `plan`."""

    def __init__(self, model: nn.Module, plan: GradientPlan, head: LogitHead | None) -> None:
        super().__init__()
        self.model, self.plan, self.head = model, plan, head

    def forward(self, *views: Tensor, **context: Any) -> Any:
        if self.head is None and not torch.is_grad_enabled():
            return InputCopyingWrapper(self.model)(*views, **context)
        graph = RuleGraph(self.plan, frozenset(self.head.sites if self.head else ()))
        output = graph.run(self.model, views, context)
        scores = getattr(output, "logits", output)
        if self.head is None or (logits := self.head.read(graph, scores)) is None:
            return output
        return match_decision(logits, to_float(scores))


def find_surrogates(
    model: nn.Module, forward: Forward, probe: Tensor, has_logits: bool
) -> list[nn.Module]:
    """Return surrogates for `model`, best first; none if its own gradient is as good.

    forward: (a model, inputs shaped like `probe`) -> the output that the task's loss reads.
    """
    generator = torch.Generator().manual_seed(0)
    uniform = 2 * torch.rand(2, *probe.shape, generator=generator).to(probe) - 1
    noise = _DITHER_SIZE * uniform[0], _PERTURBATION_SIZE * uniform[1].sign()

    def run(module: nn.Module, inputs: Tensor) -> Any:
        with repeat_random_values(inputs):
            return forward(module, inputs)

    def add_noise(inputs: Tensor, index: int) -> Tensor:
        window = noise[index][..., : inputs.shape[-2], : inputs.shape[-1]]
        return (inputs + window).clamp(0, 1)

    run_model = partial(run, InputCopyingWrapper(model))
    with suppress_model_errors():
        with torch.no_grad():
            # Noise breaks the ties of 8-bit images, which lie exactly on rounding thresholds.
            inputs, output = run_on_crop(run_model, add_noise(probe, 0))
            if has_logits and len(inputs) > 2:
                inputs = _move_to_boundary(inputs, output, run_model)
            trace = Trace()
            run(_TracedModel(model, trace), add_noise(inputs, 1))
        calibration = Calibration(trace, output.shape[1] if has_logits else 0)
        with torch.enable_grad():
            output = run(_TracedModel(model, calibration), inputs)
        plan = GradientPlan(calibration.rules)
        heads = find_heads(calibration, output.detach()) if has_logits else []
        del calibration, trace
        return _select_surrogates(model, plan, heads, GradientScorer(run, inputs))
    return []  # the gradient diagnostics then decide on the model's own gradient


def _move_to_boundary(inputs: Tensor, scores: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    """Move the last row to a decision boundary, since masking may occur only at low confidence."""
    classes, inputs = scores.argmax(1), inputs.clone()
    near, far = inputs[-1].clone(), inputs[(classes != classes[-1]).int().argmax()]
    for _ in range(_BISECTION_STEPS):
        inputs[-1] = middle = (near + far) / 2
        near, far = (middle, far) if run(inputs)[-1].argmax() == classes[-1] else (near, middle)
    return inputs


class LazySurrogate(nn.Module):
    """For use without a probe: the best surrogate on the first inputs, or else `model` itself."""

    def __init__(self, model: nn.Module, has_logits: bool) -> None:
        super().__init__()
        self.model, self.has_logits = model, has_logits
        self._surrogates: list[nn.Module] | None = None

    def forward(self, *views: Tensor, **context: Any) -> Any:
        def call_model(model: nn.Module, inputs: Tensor) -> Any:
            output = model(*inputs.unbind(1), **context)
            return getattr(output, "logits", output)

        if self._surrogates is None:
            probe = torch.stack(views, 1).detach()[: None if context else _LAZY_PROBE_SAMPLES]
            self._surrogates = find_surrogates(self.model, call_model, probe, self.has_logits)
        return [*self._surrogates, InputCopyingWrapper(self.model)][0](*views, **context)


class _TracedModel(nn.Module):
    def __init__(self, model: nn.Module, graph: ShadowGraph) -> None:
        super().__init__()
        self.model, self.graph = model, graph

    def forward(self, *views: Tensor, **context: Any) -> Any:
        return self.graph.run(self.model, views, context)


def _select_surrogates(
    model: nn.Module, plan: GradientPlan, heads: list[LogitHead], scorer: GradientScorer
) -> list[nn.Module]:
    surrogates = [s for head in heads for s in _optimize_plan(model, plan, head, scorer)]
    # Any other head only approximates the decision, so the output is tried as well.
    if not any(len(head.sites) == 1 and not head.is_before_backward for head in heads):
        surrogates += _optimize_plan(model, plan, None, scorer)
    links = [(site, rule) for site, rule in plan.rules.items() if isinstance(rule, Link)]
    slopes = {site: fmean(link.slopes.slopes) for site, link in links}
    if slopes and surrogates:
        purifier = PurifierSurrogate(surrogates[0], model, slopes)
        if scorer.compute_gain(purifier) > _MIN_IMPROVEMENT * scorer.compute_gain(surrogates[0]):
            surrogates.insert(0, purifier)
    return surrogates


def _optimize_plan(
    model: nn.Module, plan: GradientPlan, head: LogitHead | None, scorer: GradientScorer
) -> list[nn.Module]:
    """Choose the smoothing, and disable each group of rules that lowers the measured gain."""
    original, initial = InputCopyingWrapper(model), Surrogate(model, plan, head)
    if head is None and scorer.has_same_gradient(initial, original):
        return []
    candidates = [initial]
    if not all(isinstance(rule, Detach | Link | ConstantSlope) for rule in plan.rules.values()):
        variants = [Surrogate(model, replace(plan, smoothing=s), head) for s in _SMOOTHINGS]
        if not scorer.has_same_gradient(variants[0], variants[-1], _REDUNDANT_COSINE):
            candidates = sorted(variants, key=scorer.compute_gain, reverse=True)[:2]
    for sites in _group_sites(plan):
        best = candidates[0]
        pruned = Surrogate(model, best.plan.disable_rules(sites), head)
        if scorer.compute_gain(pruned) > _MIN_IMPROVEMENT * scorer.compute_gain(best):
            candidates = [pruned, best]

    gains = [scorer.compute_gain(m) for m in (candidates if head else [*candidates, original])]
    selected: list[nn.Module] = []
    for candidate in candidates:
        if (
            scorer.compute_gain(candidate) >= _MIN_RELATIVE_SCORE * max(gains)
            and scorer.compute_gradient(candidate).any()
            and (head or not scorer.has_same_gradient(candidate, original))
            and not any(scorer.has_same_gradient(candidate, s, _REDUNDANT_COSINE) for s in selected)
        ):
            selected.append(candidate)
    return selected


def _group_sites(plan: GradientPlan) -> list[set[Site]]:
    """Group by the source position of the call, or if that gives too many groups by rule type."""
    by_position: dict[Hashable, set[Site]] = defaultdict(set)
    by_type: dict[Hashable, set[Site]] = defaultdict(set)
    for site, rule in plan.rules.items():
        by_position[site.stack[:2]].add(site)
        by_type[type(rule).__name__].add(site)
    return list((by_position if len(by_position) <= _MAX_RULE_GROUPS else by_type).values())
