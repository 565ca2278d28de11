"""Find the sites that need a gradient rule, by comparing two passes on nearby inputs.

The first pass records a sample of every tensor's elements. The second compares each tensor's
observed change with what its gradient predicts. It applies a rule as soon as it finds one, so that
later sites are measured with the earlier ones repaired.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from harness.surrogates.activation_matching import Layout, align_layout, fit_slopes
from harness.surrogates.call_analysis import Measurement, find_call_rule, merge_rules
from harness.surrogates.gradient_rules import Detach, GradientPlan, Link, RuleGraph, SecantSlope
from harness.surrogates.shadow_calls import Call, attach_gradient
from harness.surrogates.shadow_graph import INPUT_SITE, ShadowGraph, Site
from harness.surrogates.tensor_statistics import compute_correlation, sample_elements

_MIN_ELEMENTS = 8
_ACTIVATIONS_PER_SIZE = 16
# The correlation at which an argument matches an activation: if the argument has no gradient, if
# it has one, and if it has one and a learned layer lies between the two.
_DISCONNECTED_MATCH, _CONNECTED_MATCH, _CROSS_LAYER_MATCH = 0.6, 0.9, 0.99
_TIE_TOLERANCE = 0.02
_MIN_GAIN_RATIO, _MAX_GAIN_RATIO = 0.03, 3.0  # of the gradient's gain to the observed gain
_MAX_CLASS_TENSOR_DIMS = 3
_AFFINE_CORRELATION = 0.9999


class _Activation(NamedTuple):
    site: Site
    shadow: Tensor
    version: int
    layer_count: int
    measurement: Measurement
    layout: Layout = "reshaped"


class Trace(ShadowGraph):
    """The first pass. It records samples and builds no graph."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: dict[Site, list[Tensor | None]] = defaultdict(list)
        self.inputs: list[Tensor] = []

    def visit_argument(self, site: Site, value: Tensor) -> None:
        self.samples[site].append(sample_elements(value) if _is_measurable(value) else None)

    def visit_result(self, site: Site, call: Call | None, value: Tensor, shadow: Any) -> None:
        if call is None:
            self.inputs.append(value.clone())
        else:
            self.visit_argument(site, value)


class Calibration(RuleGraph):
    """The second pass. It fills `rules` and `logit_sites`."""

    def __init__(self, reference: Trace, class_count: int) -> None:
        super().__init__(GradientPlan())
        self.reference, self.class_count = reference, class_count
        self.logit_sites: dict[Site, Site] = {}
        """For each site at which a tensor first has one column per class, its last affine image."""
        self._visit_counts: Counter[Site] = Counter()
        self._layer_count = 0
        self._activations: dict[int, list[_Activation]] = defaultdict(list)  # by element count
        self._inputs: list[Tensor] = []
        self._measurements = WeakIdKeyDictionary()
        self._logit_origins = WeakIdKeyDictionary()
        self._checked_versions = WeakIdKeyDictionary()

    def visit_argument(self, site: Site, value: Tensor) -> None:
        if (measurement := self._measure_change(site, value)) is None:
            return
        self._measurements[value] = measurement
        shadow = self.shadows.get(value)
        if value.numel() < _MIN_ELEMENTS or not measurement.change.any():
            return
        if shadow is not None:
            if self._checked_versions.get(shadow) == shadow._version:
                return
            self._checked_versions[shadow] = shadow._version
        if source := self._find_source(value, shadow, measurement):
            slopes = fit_slopes(source.measurement.values, measurement.values)
            previous = self.rules.get(site)
            sources = previous.sources if isinstance(previous, Link) else ()
            sources = tuple(dict.fromkeys([*sources, source.site]))
            self.rules[site] = Link(sources, source.layout, slopes, shadow is not None)
            aligned = source.shadow.reshape(value.shape)
            linked = attach_gradient(value, aligned, slopes.look_up(aligned))
            self.shadows[value], self._checked_versions[linked] = linked, linked._version

    def visit_result(
        self, site: Site, call: Call | None, value: Tensor, shadow: Tensor | None
    ) -> Tensor | None:
        if call is None:
            assert shadow is not None
            self._inputs.append(shadow.clone())
            return self._inputs[-1].clone()
        measurement = self._measure_change(site, value)
        self._layer_count += call.has_weights
        previous = self.rules.get(site)
        if call.shadows and call.is_detach:
            self.rules[site] = Detach(passes_gradient=True)
        elif call.shadows and isinstance(previous, SecantSlope | None) and not call.has_weights:
            arguments = {i: self._measurements.get(call.originals[i]) for i in call.shadows}
            rule = find_call_rule(call, value, shadow, arguments, measurement)
            if rule := merge_rules(previous, rule, self._visit_counts[site]):
                self.rules[site] = rule
        shadow = super().visit_result(site, call, value, shadow)
        if shadow is not None and measurement is not None:
            activation = _Activation(site, shadow, shadow._version, self._layer_count, measurement)
            self._add_activation(activation)
            self._track_logits(site, call, value, shadow, measurement)
        return shadow

    def _add_activation(self, activation: _Activation) -> None:
        """Keep the latest, and the first since the last learned layer: masking starts there."""
        activations = self._activations[activation.shadow.numel()]
        activations.append(activation)
        if len(activations) > _ACTIVATIONS_PER_SIZE:
            is_current = activations[0].layer_count == self._layer_count
            del activations[_ACTIVATIONS_PER_SIZE // 2 if is_current else 0]

    def _measure_change(self, site: Site, value: Tensor) -> Measurement | None:
        samples, index = self.reference.samples[site], self._visit_counts[site]
        self._visit_counts[site] += 1
        if index >= len(samples) or (prior := samples[index]) is None or not _is_measurable(value):
            return None
        values = sample_elements(value)
        return Measurement(values, prior - values) if values.shape == prior.shape else None

    def _find_source(
        self, value: Tensor, shadow: Tensor | None, measurement: Measurement
    ) -> _Activation | None:
        candidates = list(self._align_inputs(value.shape, is_connected=shadow is not None)) + [
            activation
            for activation in self._activations[value.numel()]
            if activation.shadow is not shadow and activation.shadow._version == activation.version
        ]
        matches = []
        for candidate in candidates:
            correlation = abs(compute_correlation(candidate.measurement.values, measurement.values))
            is_near = candidate.site == INPUT_SITE or candidate.layer_count == self._layer_count
            threshold = _CONNECTED_MATCH if is_near else _CROSS_LAYER_MATCH
            if correlation >= (_DISCONNECTED_MATCH if shadow is None else threshold):
                agreement = compute_correlation(candidate.measurement.change, measurement.change)
                matches.append((correlation + abs(agreement), candidate))
        if shadow is not None:
            if not matches or not _is_gradient_wrong(shadow, measurement, matches[0][1]):
                return None
            matches = [m for m in matches if _is_gradient_wrong(shadow, measurement, m[1])]
        best = max((score for score, _ in matches), default=0)
        return next((match for score, match in matches if score >= best - _TIE_TOLERANCE), None)

    def _align_inputs(self, shape: torch.Size, is_connected: bool) -> Iterator[_Activation]:
        for layout in get_args(Layout)[: 1 if is_connected else None]:
            for shadow, prior in zip(self._inputs, self.reference.inputs, strict=True):
                if (aligned := align_layout(prior, shape, layout)) is not None:
                    source = shadow if layout == "reshaped" else align_layout(shadow, shape, layout)
                    assert source is not None
                    values = sample_elements(source)
                    measurement = Measurement(values, sample_elements(aligned) - values)
                    yield _Activation(INPUT_SITE, source, 0, 0, measurement, layout)

    def _track_logits(
        self, site: Site, call: Call, value: Tensor, shadow: Tensor, measurement: Measurement
    ) -> None:
        """`_logit_origins` has every tensor computed from logits; None if it is not affine."""
        sizes = [size for size in value.shape if size > 1]
        is_per_class = 0 < len(sizes) <= _MAX_CLASS_TENSOR_DIMS and sizes[-1] == self.class_count
        arguments = [call.originals[index] for index in call.shadows]
        origins = [self._logit_origins[a] for a in arguments if a in self._logit_origins]
        origin: Site | None = site
        if origins and not call.has_weights:
            before = self._measurements.get(arguments[0])
            is_affine = (
                is_per_class
                and len(arguments) == 1
                and before is not None
                and before.change.shape == measurement.change.shape
                and compute_correlation(before.change, measurement.change) > _AFFINE_CORRELATION
            )
            origin = origins[0] if is_affine else None
        elif not is_per_class:
            return
        self._logit_origins[value] = origin
        if origin is not None and value.is_floating_point():
            self.logit_sites[origin] = site
            self.recorded[site].append(shadow.clone())


def _is_gradient_wrong(shadow: Tensor, measurement: Measurement, source: _Activation) -> bool:
    """Whether the gradient from `shadow` to `source` explodes or vanishes, by their changes."""
    upstream = torch.randn(shadow.shape, generator=torch.Generator().manual_seed(0)).to(shadow)
    try:
        [gradient] = torch.autograd.grad(
            (shadow * upstream).sum(), source.shadow, retain_graph=True, allow_unused=True
        )
    except RuntimeError:  # an operator without a derivative
        return True
    if gradient is None:  # the two are computed from a common activation
        return False
    # Weighting by the change ignores constant elements, such as a normalized class token.
    predicted = sample_elements(gradient) * source.measurement.change
    ratio = predicted.norm() / measurement.change.norm()
    # Any source but the input may be on a minor path, as a residual branch is.
    return bool(ratio > _MAX_GAIN_RATIO or (ratio < _MIN_GAIN_RATIO and source.site == INPUT_SITE))


def _is_measurable(value: Tensor) -> bool:
    return value.layout == torch.strided and value.numel() > 0 and not value.is_complex()
