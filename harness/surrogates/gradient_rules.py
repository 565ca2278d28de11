"""Replacement gradients for the sites of a model at which autograd's gradient is unusable."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from harness.surrogates.activation_matching import Layout, SlopeTable, SourcePool
from harness.surrogates.shadow_calls import Call, attach_gradient, to_float
from harness.surrogates.shadow_graph import ShadowGraph, Site

_SECANT_RADII = 0.5, 1.5  # multiples of the smoothing radius; the slopes are averaged


@dataclass(frozen=True)
class Link:
    """BPDA: an argument gets the gradient of the earlier activation that it matches."""

    sources: tuple[Site, ...]
    layout: Layout
    slopes: SlopeTable
    replaces_gradient: bool  # false: it applies only where the argument has no gradient


@dataclass(frozen=True)
class ConstantSlope:
    """A straight-through estimator for an elementwise call that is linear at a large scale."""

    argument_index: int
    slope: float


@dataclass(frozen=True)
class SecantSlope:
    """Finite differences for any other elementwise call, such as a step or a saturated sigmoid."""

    argument_indices: tuple[int, ...]
    scales: tuple[float, ...]  # for each visit of the site, since a loop may run different layers


@dataclass(frozen=True)
class SoftSelection:
    """The result has the indices of the largest (`sign` 1) or smallest (-1) values along `dim`."""

    dim: int
    sign: int


@dataclass(frozen=True)
class TemperedSoftmax:
    """The result is a saturated softmax of `sign` times the argument along `dim`."""

    dim: int
    sign: int


@dataclass(frozen=True)
class Detach:
    """By default the gradient passes. Keeping a `detach` can stabilize a recurrent network's."""

    passes_gradient: bool


Rule = Detach | Link | ConstantSlope | SecantSlope | SoftSelection | TemperedSoftmax


@dataclass(frozen=True)
class GradientPlan:
    rules: Mapping[Site, Rule] = field(default_factory=dict)
    smoothing: float = 0.3
    """Secant radii and softmax temperatures, as a fraction of the argument's standard deviation."""

    def disable_rules(self, sites: set[Site]) -> "GradientPlan":
        """Return the plan with the model's own gradient at `sites`."""
        rules = {site: rule for site, rule in self.rules.items() if site not in sites}
        detaches = [site for site in sites if isinstance(self.rules.get(site), Detach)]
        return replace(self, rules=rules | dict.fromkeys(detaches, Detach(passes_gradient=False)))


class _Distribution(NamedTuple):
    """The soft form of an integer tensor: each element is `values[k]` with `weights[..., k]`."""

    weights: Tensor
    values: Tensor


class RuleGraph(ShadowGraph):
    """A shadow graph that applies a plan, and keeps the results at `recorded_sites`."""

    def __init__(self, plan: GradientPlan, recorded_sites: frozenset[Site] = frozenset()) -> None:
        super().__init__()
        self.rules, self.smoothing = dict(plan.rules), plan.smoothing
        self.recorded_sites = recorded_sites
        self.recorded: dict[Site, list[Tensor]] = defaultdict(list)
        self.recorded_before_backward: dict[Site, list[Tensor]] | None = None
        """If the model calls autograd: the results before the first call. `recorded` then has
        those after the last."""
        links = [rule for rule in self.rules.values() if isinstance(rule, Link)]
        source_sites = {site for link in links for site in link.sources}
        self._sources: dict[Site, list[Tensor]] = {site: [] for site in source_sites}
        self._pools: dict[tuple[Site, torch.Size], SourcePool] = {}
        self._distributions = WeakIdKeyDictionary()
        self._call_counts: Counter[Site] = Counter()

    def visit_argument(self, site: Site, value: Tensor) -> None:
        link = self.rules.get(site)
        if not isinstance(link, Link) or (value in self.shadows and not link.replaces_gradient):
            return
        if (site, value.shape) not in self._pools:
            activations = [self._sources[source] for source in link.sources]
            self._pools[site, value.shape] = SourcePool(activations, value.shape, link.layout)
        if (source := self._pools[site, value.shape].match(value)) is not None:
            self.shadows[value] = attach_gradient(value, source, link.slopes.look_up(source))

    def visit_result(
        self, site: Site, call: Call | None, value: Tensor, shadow: Tensor | None
    ) -> Tensor | None:
        if self.rules.get(site) == Detach(passes_gradient=False):
            shadow = None
        elif call and (surrogate := self._compute_surrogate(site, call, value)) is not None:
            shadow = surrogate
        if shadow is not None and site in self._sources:
            self._sources[site].append(shadow.clone())
        if site in self.recorded_sites:
            self.recorded[site].append((to_float(value) if shadow is None else shadow).clone())
        return shadow

    def visit_backward(self) -> None:
        if self.recorded_before_backward is None:
            self.recorded_before_backward = self.recorded
        self.recorded = defaultdict(list)

    def _compute_surrogate(self, site: Site, call: Call, value: Tensor) -> Tensor | None:
        self._call_counts[site] += 1
        match self.rules.get(site):
            case ConstantSlope(index, slope) if index in call.shadows:
                return attach_gradient(value, call.shadows[index], slope)
            case SecantSlope(indices, scales) if call.shadows.keys() >= set(indices):
                radius = self.smoothing * scales[(self._call_counts[site] - 1) % len(scales)]
                secants = {i: _compute_secant(call, i, radius) for i in indices}
                terms = [attach_gradient(value, call.shadows[i], secants[i]) for i in indices]
                return attach_gradient(value, sum(terms[1:], terms[0])) if terms[1:] else terms[0]
            case TemperedSoftmax(dim, sign) if 0 in call.shadows:
                scores = self._scale_scores(sign * call.shadows[0], dim)
                return attach_gradient(value, scores.softmax(dim))
            case SoftSelection(dim, sign) if 0 in call.shadows:
                scores = self._scale_scores(sign * call.shadows[0], dim)
                return attach_gradient(value, self._select_softly(scores, dim, value))
        return self._look_up_softly(call, value)

    def _scale_scores(self, scores: Tensor, dim: int) -> Tensor:
        """Divide by the temperature. The median ignores the large costs of invalid candidates."""
        scores = scores.float().nan_to_num(0, 1e30, -1e30)
        distances = scores.detach().amax(dim, keepdim=True) - scores.detach()
        spread = distances.where(distances > 0, torch.nan).nanmedian(dim, keepdim=True).values
        return scores / (self.smoothing * spread.nan_to_num(1)).clamp_min(1e-6)

    def _select_softly(self, scores: Tensor, dim: int, indices: Tensor) -> Tensor:
        """Weight each candidate by its distance from the selected score."""
        keeps_dim = indices.dim() == scores.dim()
        scores = scores.movedim(dim, -1)
        selected = indices.movedim(dim, -1) if keeps_dim else indices[..., None]
        scores = scores[..., None, :]
        if selected.shape[-1] > 1:
            scores = -(scores - scores.gather(-1, selected[..., None, :].clone()).mT).abs()
        weights = scores.softmax(-1)
        weights = weights.movedim(-2, dim) if keeps_dim else weights.squeeze(-2)
        candidates = torch.arange(scores.shape[-1], device=scores.device)
        self._distributions[indices] = _Distribution(weights, candidates)
        return weights @ candidates.to(weights)

    def _look_up_softly(self, call: Call, value: Tensor) -> Tensor | None:
        """The expected result of a call that maps each selected index to a row, as a table does."""
        for index in call.shadows:
            if (distribution := self._distributions.get(call.originals[index])) is None:
                continue
            indices, (weights, candidates) = call.arguments[index], distribution
            tables = call.run({index: candidates})
            if not tables or tables[0].shape != (len(candidates), *value.shape[indices.dim() :]):
                continue
            if value.shape[: indices.dim()] != indices.shape:
                continue
            if tables[0].dim() == 1 and not tables[0].is_floating_point():
                self._distributions[value] = _Distribution(weights, tables[0])
            if len(call.shadows) == 1:
                table = to_float(tables[0]).to(weights)
                return attach_gradient(value, torch.tensordot(weights, table, 1))
        return None


def _compute_secant(call: Call, index: int, radius: float) -> Tensor:
    argument, slopes = call.arguments[index], []
    for step in (radius * multiple for multiple in _SECANT_RADII):
        [high], [low] = call.run({index: argument + step}), call.run({index: argument - step})
        slopes.append(to_float(high).sub_(to_float(low)).div_(2 * step * len(_SECANT_RADII)))
    return sum(slopes[1:], slopes[0]).nan_to_num_(0, 0, 0)
