"""The certifiers. Each runs the cheaper ones first, and skips the rows that an attack breaks."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from harness import Norm, Target, Unsuitable, ascend
from harness_bounds.branching import prove_margins
from harness_bounds.nodes import Graph, flatten_rows
from harness_bounds.propagation import IntervalBounds, LinearBounds, create_margins
from harness_bounds.regions import Region
from harness_bounds.tracing import ExportedClassifier

# A bound must exceed this fraction of the largest logit, and a multiple of the rounding error.
_RELATIVE_MARGIN, _ROUNDING_FACTOR = 1e-4, 10
_MAX_RELATIVE_MISMATCH = 1e-3
_ATTACK_STEPS, _RELATIVE_STEP_SIZE = 10, 0.3
_MAX_RELUS = 100_000
_MAX_INTERVAL_VALUES = 2**24

_exports: WeakKeyDictionary[nn.Module, dict[torch.Size, ExportedClassifier]] = WeakKeyDictionary()
_Prover = Callable[[LinearBounds, Tensor, float], bool]


def ibp(target: Target, inputs: Tensor, eps: Tensor, *, norm: Norm) -> Tensor:
    """Interval bound propagation (Gowal et al. 2019). It costs a few forward passes, and certifies
    little unless the model was trained with `ibp-training`."""
    return _Certification(target, inputs, eps, norm).run_intervals()


def crown(
    target: Target, inputs: Tensor, eps: Tensor, *, norm: Norm, max_relus: PositiveInt = _MAX_RELUS
) -> Tensor:
    """CROWN (Zhang et al. 2018): bounds that are linear in the input, for every unstable ReLU.

    The time grows with the square of the network's size, so a model with more than `max_relus`
    neurons is skipped.
    """
    return _Certification(target, inputs, eps, norm).run_linear(max_relus, lambda *_: False)


def alpha_crown(
    target: Target,
    inputs: Tensor,
    eps: Tensor,
    *,
    norm: Norm,
    branches: NonNegativeInt = 128,
    max_relus: PositiveInt = _MAX_RELUS,
) -> Tensor:
    """`crown`, then optimized slopes (Xu et al. 2021), then branch and bound (Wang et al. 2021).

    `branches` is the most subproblems per sample; 0 disables branching.
    """
    prove = partial(prove_margins, branches=branches)
    return _Certification(target, inputs, eps, norm).run_linear(max_relus, prove)


class _Certification:
    def __init__(self, target: Target, inputs: Tensor, eps: Tensor, norm: Norm) -> None:
        if target.draws > 1:
            raise Unsuitable("bound propagation does not support a stochastic model")
        self._target, self._inputs, self._eps, self._norm = target, inputs, eps, norm
        exports = _exports.setdefault(target.real_model, {})
        if inputs.shape[1:] not in exports:
            exports[inputs.shape[1:]] = ExportedClassifier(
                target.task, target.real_model, inputs[:1]
            )
        export = exports[inputs.shape[1:]]
        with torch.no_grad():
            self._graph: Graph = export.build_graph()
            values_per_row = sum(node.size for node in self._graph.nodes)
            rows = torch.arange(len(inputs), device=inputs.device)
            self._batches = rows.split(max(1, _MAX_INTERVAL_VALUES // values_per_row))
            self._thresholds = torch.cat(
                [self._measure_threshold(export, b) for b in self._batches]
            )

    def _measure_threshold(self, export: ExportedClassifier, rows: Tensor) -> Tensor:
        """Verify the graph against the model, on each row's input and on a random point in its
        ball. Return what the row's bounds must exceed to be safe from rounding."""
        target, clean, graph = self._target.take(rows), self._inputs[rows], self._graph
        thresholds = []
        for points in (clean, target.random_start(clean, self._eps[rows], self._norm, "bounds")):
            flat = flatten_rows(points[:, None])
            logits, precise = (graph.evaluate(x)[graph.output] for x in (flat, flat.double()))
            expected = target.task.predict(target.real_model, points.clone())
            mismatch = (export.head(logits) - expected).abs().amax(1)
            if (mismatch > _MAX_RELATIVE_MISMATCH * expected.abs().amax(1).clamp_min(1)).any():
                raise Unsuitable(
                    f"the exported graph's output differs from the model's by {mismatch.max():.3g}"
                )
            error = (logits - precise).abs().amax(1).float().maximum(mismatch)
            thresholds.append(
                _RELATIVE_MARGIN * logits.abs().amax(1).clamp_min(1) + _ROUNDING_FACTOR * error
            )
        return torch.maximum(*thresholds)

    def _find_open_margins(self, bounds: IntervalBounds, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margins to each class, and which of them are not shown to be positive."""
        labels = self._target.truth[rows].long()
        margins = create_margins(labels, self._graph.output.size)
        is_proved = bounds.bound_output(margins) > self._thresholds[rows, None]
        return margins, ~is_proved.scatter(1, labels[:, None], True)

    def _create_region(self, rows: Tensor) -> Region:
        return Region.from_ball(self._inputs[rows], self._eps[rows], self._norm)

    @torch.no_grad()
    def run_intervals(self) -> Tensor:
        """In L2, the first layer needs linear bounds: the ball's bounding box is far larger."""
        is_certified = torch.zeros_like(self._thresholds, dtype=torch.bool)
        is_box = self._norm == "linf"
        for rows in self._batches if is_box else torch.cat(self._batches).split(1):
            problem = self._graph, self._create_region(rows)
            bounds = (
                IntervalBounds(*problem) if is_box else LinearBounds(*problem, is_refined=False)
            )
            is_certified[rows] = ~self._find_open_margins(bounds, rows)[1].any(1)
        return is_certified

    def run_linear(self, max_relus: int, prove: _Prover) -> Tensor:
        if (count := sum(relu.size for relu in self._graph.relus)) > max_relus:
            raise Unsuitable(f"the model has {count:,} ReLUs, above max_relus={max_relus}")
        is_certified = self.run_intervals()
        for row in self._find_unbroken((~is_certified).nonzero()[:, 0])[:, None]:
            with torch.no_grad():
                bounds = LinearBounds(self._graph, self._create_region(row))
                margins, is_open = self._find_open_margins(bounds, row)
                threshold = float(self._thresholds[row])
                is_certified[row] = not is_open.any() or prove(bounds, margins[is_open], threshold)
        return is_certified

    def _find_unbroken(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows
        target, eps = self._target.take(rows).on_margin(), self._eps[rows]
        clean, size = self._inputs[rows], _RELATIVE_STEP_SIZE * eps
        result = ascend(target, clean, eps, norm=self._norm, steps=_ATTACK_STEPS, step_size=size)
        return rows[~result.fooled]
