"""The state that all targets of one attack call share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from harness.acceleration.search_passes import EAGER_PASS, SearchPass
from harness.tasks.task import Goal, Task
from harness.threat_models.lp import magnitude
from harness.utils.pytree import take_rows

RowFunction = Callable[[Tensor, Tensor], Tensor]
_INVALID_GRADIENT = torch.tensor([0.0, 0, 1])


@dataclass(frozen=True)
class SearchContext:
    """The models, settings and counters of one attack call. Arguments `rows` index into it."""

    task: Task
    real_model: nn.Module
    ids: list[str]
    pass_counts: Tensor  # (N, 3): forward passes, backward passes, zero or non-finite gradients
    batch_size: int
    seed: int = 0
    stops_early: bool = False
    eot_samples: int = 1  # Monte Carlo samples per loss, gradient and logit (EOT)
    eps_scale: float = 1  # below 1 during a training recipe's `eps_ramp`
    get_optimized_model: Callable[[], nn.Module] | None = None  # lazily replaces `real_model`
    get_surrogates: Callable[[], list[nn.Module]] | None = None  # default: from `real_model`
    get_undefended_model: Callable[[], nn.Module | None] = lambda: None
    goal: Goal | None = None
    target_labels: Tensor | None = None  # the target labels of `goal`
    quantize_inputs: RowFunction | None = None  # (inputs, rows) -> as the evaluator rounds them
    complete_views: RowFunction | None = None  # (the attacked view, rows) -> all views
    get_search_pass: Callable[[bool], SearchPass] = lambda is_exact: EAGER_PASS
    reuses_gradients: bool = True  # False when a search is repeated for a row near the boundary
    check_interval: int | None = None
    """The steps between reads of which rows have finished. The default depends on the device."""
    _deferred_counts: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)

    @property
    def model(self) -> nn.Module:
        return self.get_optimized_model() if self.get_optimized_model else self.real_model

    def select_rows(self, rows: Tensor) -> "SearchContext":
        """Return the context of `rows`, which may repeat, with a copy of their counters."""

        def reindex(function: RowFunction | None) -> RowFunction | None:
            return function and (lambda inputs, local_rows: function(inputs, rows[local_rows]))

        return replace(
            self,
            ids=take_rows(self.ids, rows),
            pass_counts=self.pass_counts[rows],
            _deferred_counts=[],
            target_labels=take_rows(self.target_labels, rows),
            quantize_inputs=reindex(self.quantize_inputs),
            complete_views=reindex(self.complete_views),
        )

    def list_streams(self, rows: Tensor, purpose: str) -> list[str]:
        return [f"{self.seed}/{self.ids[row]}/{purpose}" for row in rows.tolist()]

    def list_pass_streams(self, rows: Tensor) -> list[str]:
        streams, counts = self.list_streams(rows, "pass"), self.pass_counts[rows, 0].tolist()
        return [f"{stream}/{count}" for stream, count in zip(streams, counts, strict=True)]

    def add_count(self, rows: Tensor, column: int, amount: Tensor | float) -> None:
        self.pass_counts[rows, column] += amount

    def add_counts_where(self, rows: Tensor, counts: Tensor, mask: Tensor) -> None:
        """Add `counts`, (3,) or (N, 3), to the rows of `mask`. A mask on an accelerator is not
        read before `read_counts`."""
        if mask.is_cpu:
            self.pass_counts[rows] += counts * mask[:, None]
        else:
            self._deferred_counts.append((rows, counts, mask))

    def read_counts(self) -> Tensor:
        if deferred := self._deferred_counts:
            masks = torch.cat([mask for *_, mask in deferred]).cpu()
            sizes = [len(rows) for rows, *_ in deferred]
            for (rows, counts, _), mask in zip(deferred, masks.split(sizes), strict=True):
                self.add_counts_where(rows, counts, mask)
            deferred.clear()
        return self.pass_counts

    def count_invalid_gradients(self, rows: Tensor, gradient: Tensor | None) -> None:
        """Count the rows whose gradient is zero or not finite."""
        if gradient is None:  # a custom backward function returned None
            return self.add_count(rows, 2, 1)
        norm = magnitude(gradient, "l2").flatten(1).sum(1)
        return self.add_counts_where(rows, _INVALID_GRADIENT, ~((norm > 0) & norm.isfinite()))

    def monitor_gradient(self, rows: Tensor, inputs: Tensor) -> Tensor:
        """Return `inputs` with a hook that calls `count_invalid_gradients`."""
        if inputs.requires_grad and torch.is_grad_enabled() and len(inputs) == len(rows):
            inputs = inputs.view_as(inputs)
            inputs.register_hook(lambda gradient: self.count_invalid_gradients(rows, gradient))
        return inputs
