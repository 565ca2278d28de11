"""What an attack operates on: a model with the ground truth of the rows under attack."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.acceleration.search_passes import EAGER_PASS, SearchPass
from harness.attacks.search_context import SearchContext
from harness.attacks.step import compute_step, ensure_differentiable
from harness.errors import Violation
from harness.models.feature_hooks import Features, features_of, holding, tapping
from harness.models.wrappers import apply_straight_through
from harness.surrogates.bpda import LazySurrogate
from harness.tasks.task import Task
from harness.threat_models.lp import DENSE_NORMS, magnitude, project
from harness.utils.progress import count_passes
from harness.utils.pytree import list_tensors, map_batches, take_rows
from harness.utils.rng import Distribution, sample_streams, use_streams

# Above this margin, the evaluator's different rounding cannot undo a misclassification.
_EARLY_STOP_MARGIN = 1e-4
PASS_COUNT_COLUMNS = ("forward", "backward", "dead_gradients")


class Evaluation(NamedTuple):
    """The result of `Target.evaluate`."""

    loss: Tensor
    """(N,). A non-finite loss is the worst outcome, and is reported as infinity."""
    fooled: Tensor
    """(N,). Misclassified or, with a goal, the goal is reached. False if the task has no margin."""
    finished: Tensor
    """(N,). The row may stop early: the evaluated model is fooled by more than rounding error."""
    gradient: Tensor
    """The loss's gradient, shaped like the inputs. It has no columns if it was not requested."""


@dataclass(frozen=True)
class Target:
    """The model under attack, with the ground truth (`truth`) of N rows.

    A row is one sample at one eps. No row's result may depend on another row.
    """

    _context: SearchContext
    _rows: Tensor
    truth: Any
    _loss: Callable[[Any, Any], Tensor] | None = None
    _loss_labels: Any = None
    _objective: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(
        cls, task: Task, model: nn.Module, truth: Any, ids: list[str], **search: Any
    ) -> "Target":
        """Create a target outside a cell, as in training. No row stops early."""
        counts = torch.zeros(len(ids), len(PASS_COUNT_COLUMNS))
        search.setdefault("batch_size", len(ids))
        return cls(SearchContext(task, model, ids, counts, **search), torch.arange(len(ids)), truth)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def stops_early(self) -> bool:
        """Whether fooled rows may stop early: the model is the evaluated one, and deterministic."""
        return self._context.stops_early

    @property
    def draws(self) -> int:
        """Monte Carlo samples per loss, gradient and logit (EOT); 1 for a deterministic model."""
        return self._context.eot_samples

    @property
    def eps_scale(self) -> float:
        """The factor on a defense's eps: below 1 during a recipe's `eps_ramp`, and otherwise 1."""
        return self._context.eps_scale

    @property
    def task(self) -> Task:
        """The task that defines the outputs, the loss and the margin."""
        return self._context.task

    @property
    def real_model(self) -> nn.Module:
        """The original model, to inspect or copy. Calls are not counted; changes fail the cell."""
        return self._context.real_model

    @property
    def offers(self) -> set[str]:
        """The task's capabilities: a subset of "loss", "fooled" and "logits"."""
        return self.task.offers()

    @property
    def goal(self) -> Tensor | None:
        """Each row's target label for the entry's `goal`. None for an untargeted attack."""
        return take_rows(self._context.target_labels, self._rows)

    @property
    def passes(self) -> Tensor:
        """(N, 3): the forward passes, backward passes and zero or non-finite gradients so far."""
        return self._context.read_counts()[self._rows]

    def add_passes(self, counts: Tensor) -> None:
        """Count each row's forward passes through `real_model` or a part of it, shape (N,)."""
        self._context.add_count(self._rows, 0, counts.cpu())
        count_passes(int(counts.sum()))

    def take(self, rows: Tensor | slice) -> "Target":
        """Return the target for the row indices `rows`."""
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        truth, labels = take_rows(self.truth, rows), take_rows(self._loss_labels, rows)
        return Target(self._context, self._rows[rows], truth, self._loss, labels)

    def with_loss(self, loss: Callable[[Any, Any], Tensor], aim: Any = None) -> "Target":
        """Return this target with the loss `loss(output, aim)`, shape (N,). `aim` has N labels,
        and defaults to the goal's target labels, or else to the ground truth."""
        return replace(self, _loss=loss, _loss_labels=aim)

    def with_objective(self, objective: Callable[[Tensor], Tensor]) -> "Target":
        """Return this target with `objective(inputs)`, shape (N,), as the loss of `evaluate` and
        `ascend`. It always receives all N rows, and no row counts as fooled."""
        return replace(self, _objective=objective)

    def on_margin(self) -> "Target":
        """Return this target with the margin, if any, as its loss, which never saturates."""
        return self.with_loss(self._margin) if self._margin else self

    def unmasked(self) -> list["Target"]:
        """Return targets with the same predictions and a surrogate gradient (BPDA), best first.

        In a cell the list is empty if the model's exact gradient is as good.
        """
        if self._context.get_surrogates:
            return [self._replace_model(model) for model in self._context.get_surrogates()]
        return [self._replace_model(LazySurrogate(self.real_model, self.task.has_logits))]

    def undefended(self) -> "Target | None":
        """Return the target for the model before its defense; None if untrained or undefended."""
        model = self._context.get_undefended_model()
        settings = {"stops_early": False, "eot_samples": 1}
        return None if model is None else self._replace_model(model, **settings)

    def with_task(self, task: Task) -> "Target":
        """Return the same rows and pass counts, with the outputs and losses that `task` defines."""
        if task is self.task:
            return self
        get_pass = self._context.get_search_pass  # its `predict` is for the old task

        def get_eager_pass(is_exact: bool) -> SearchPass:
            return EAGER_PASS if (search_pass := get_pass(is_exact)).predict else search_pass

        context = replace(self._context, task=task, get_search_pass=get_eager_pass)
        return replace(self, _context=context)

    def with_draws(self, draws: int) -> "Target":
        """Return the same rows and pass counts, averaged over `draws` Monte Carlo samples (EOT)."""
        return replace(self, _context=replace(self._context, eot_samples=draws))

    def _replace_model(self, model: nn.Module, **changes: Any) -> "Target":
        changes["get_search_pass"] = lambda is_exact: EAGER_PASS
        context = replace(self._context, get_optimized_model=lambda: model, **changes)
        return replace(self, _context=context)

    def output(self, inputs: Tensor) -> Any:
        """Run one differentiable forward pass. If the model detaches, the gradient is zero."""
        return self._run_model(inputs, lambda forward: forward())

    def features(self, inputs: Tensor) -> Features:
        """Return the differentiable outputs of the feature hooks (`Taps`); skip later layers."""
        return self._run_model(inputs, partial(features_of, self._context.model))

    def loss_and_features(self, inputs: Tensor) -> tuple[Tensor, Features]:
        """Return the differentiable (N,) loss and the `features`, from one forward pass."""
        with tapping(self._context.model) as features:
            loss = self._compute_loss(self.output(inputs))
        return loss, features

    def holding(self) -> AbstractContextManager[None]:
        """In the block, the model's `held` taps return the cached outputs of its first pass."""
        return holding(self._context.model)

    def _forward(self, inputs: Tensor, run: Callable[[Tensor], Any]) -> Any:
        """Return `run(all views)`, without counting the pass."""
        context, rows = self._context, self._rows
        if context.quantize_inputs and len(inputs) == len(self):
            inputs = apply_straight_through(context.quantize_inputs(inputs.detach(), rows), inputs)
        with use_streams(partial(context.list_pass_streams, rows)):
            all_views = context.complete_views(inputs, rows) if context.complete_views else inputs
            return ensure_differentiable(run(all_views), inputs)

    def _run_model(self, inputs: Tensor, run: Callable[[Callable[[], Any]], Any]) -> Any:
        context, model, rows = self._context, self._context.model, self._rows
        output = self._forward(
            inputs, lambda x: run(lambda: self.task.output(model, x, self.truth))
        )
        # A third-party library may pass any subset of the rows; its cost is then split evenly.
        fraction = len(inputs) / len(self)
        context.add_count(rows, 0, fraction)
        count_passes(len(inputs))
        if inputs.requires_grad and torch.is_grad_enabled():
            differentiable = [tensor for tensor in list_tensors(output) if tensor.requires_grad]
            differentiable[-1].register_hook(lambda _: context.add_count(rows, 1, fraction))
        return output

    def _compute_output(self, inputs: Tensor) -> Any:
        return self.output(self._context.monitor_gradient(self._rows, inputs))

    def loss(self, inputs: Tensor) -> Tensor:
        """Return the differentiable loss, shape (N,). Higher is worse for the model."""
        outputs = (self._compute_output(inputs) for _ in range(self.draws))
        return _average([self._compute_loss(output) for output in outputs])

    def logits(self, inputs: Tensor) -> Tensor:
        """Return the differentiable logits, shape (N, classes)."""
        if "logits" not in self.offers:
            raise Violation("this task has no logits; declare @attack(needs=['logits'])")
        return _average([self._compute_output(inputs) for _ in range(self.draws)])

    def fooled(self, inputs: Tensor) -> Tensor:
        """Return whether each row is misclassified or, with a goal, reaches it; shape (N,)."""
        return self.evaluate(inputs, gradient=False).fooled

    def as_module(self, device: torch.device) -> nn.Module:
        """Return `logits` as a module, for libraries that require one."""
        return _LogitsModule(self.logits, device).eval()

    @property
    def _margin(self) -> Callable[[Any, Any], Tensor] | None:
        return (self._context.goal or self.task).margin

    @property
    def _labels(self) -> Any:
        return self.truth if self._context.goal is None else self.goal

    def _compute_loss(self, output: Any) -> Tensor:
        loss = self._loss or (self._context.goal or self.task).loss
        return loss(output, self._labels if self._loss_labels is None else self._loss_labels)

    def map(self, function: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
        """Call `function(target, *tensors)` batch by batch, and concatenate what it returns."""
        return self._map_batches(max(1, self._context.batch_size // self.draws), function, *tensors)

    def _map_batches(self, size: int, function: Callable[..., Any], *tensors: Tensor) -> list[Any]:
        def run_batch(rows: Tensor | slice) -> Any:
            if isinstance(rows, slice) and rows == slice(0, len(self)):
                return function(self, *(take_rows(tensor, rows) for tensor in tensors))
            return function(self.take(rows), *(take_rows(tensor, rows) for tensor in tensors))

        return map_batches(len(self), size, run_batch, all(tensor.is_cpu for tensor in tensors))

    def evaluate(self, inputs: Tensor, *, gradient: bool = True) -> Evaluation:
        """Compute loss, success and gradient in one pass; for a random model, in `draws` passes.

        A pass with a gradient may have a lower precision than float32, if the entry allows that.
        """
        return self._evaluate(inputs, gradient, is_exact=not gradient)[0]

    def _evaluate(
        self, inputs: Tensor, gradient: bool, is_exact: bool
    ) -> tuple[Evaluation, Tensor]:
        """Also return the margin, which is -1 if there is none."""
        search_pass = EAGER_PASS if self._objective else self._context.get_search_pass(is_exact)
        run = partial(Target._evaluate_batch, gradient=gradient, search_pass=search_pass)
        size = self._context.batch_size
        run_all = partial(run, self) if self._objective else partial(self._map_batches, size, run)
        with search_pass.use_precision():
            results = [run_all(inputs) for _ in range(self.draws)]
        losses, margins, gradients = zip(*results, strict=True)
        loss = _average(losses).nan_to_num(torch.inf, torch.inf)
        margin = torch.stack(margins).nan_to_num(torch.inf).amin(0)
        finished = (margin > _EARLY_STOP_MARGIN + search_pass.margin_tolerance) & self.stops_early
        return Evaluation(loss, margin >= 0, finished, _average(gradients)), margin

    def _evaluate_batch(
        self, inputs: Tensor, gradient: bool, search_pass: SearchPass
    ) -> tuple[Tensor, Tensor, Tensor]:
        context, rows = self._context, self._rows
        if self._objective:  # it counts its own passes, by calling this target
            result = compute_step(self._objective, lambda loss: loss, None, inputs, gradient, True)
        else:
            model = context.model
            run = search_pass.predict or (lambda views: self.task.output(model, views, self.truth))
            margin = self._margin
            get_margin = (lambda output: margin(output, self._labels)) if margin else None
            forward = partial(self._forward, run=run)
            result = compute_step(forward, self._compute_loss, get_margin, inputs, gradient)
            context.pass_counts[rows, : 1 + gradient] += 1
            count_passes(len(inputs))
        if gradient:
            context.count_invalid_gradients(rows, result[2])
        return result

    def evaluate_shared(self, inputs: Tensor, *, gradient: bool = True) -> Evaluation:
        """As `evaluate`, but only once for the rows of one sample if their inputs are equal."""
        first_rows: dict[str, int] = {}
        ids = take_rows(self._context.ids, self._rows)
        sources = torch.tensor([first_rows.setdefault(key, row) for row, key in enumerate(ids)])
        unique_rows, inverse = sources.unique(return_inverse=True)
        is_shareable = self._loss_labels is None and self._context.quantize_inputs is None
        if len(unique_rows) == len(self) or not (is_shareable and inputs.equal(inputs[sources])):
            return self.evaluate(inputs, gradient=gradient)
        old_counts = self.passes
        result = self.take(unique_rows).evaluate(inputs[unique_rows], gradient=gradient)
        # Every row counts the full cost, so that a cell's counts do not depend on other cells.
        self._context.pass_counts[self._rows] = old_counts + (self.passes - old_counts)[sources]
        return Evaluation(*(column[inverse] for column in result))

    def evaluate_candidates(self, candidates: Tensor) -> Evaluation:
        """Evaluate K inputs per row, (N, K, ...), without gradients. The results are (N, K)."""
        with self.repeat_rows(candidates.shape[1]) as repeated:
            result = repeated.evaluate(candidates.flatten(0, 1), gradient=False)
        return Evaluation(*(column.unflatten(0, candidates.shape[:2]) for column in result))

    @contextmanager
    def repeat_rows(self, count: int) -> Iterator["Target"]:
        """Yield the target with `count` consecutive copies of each row, which share its random
        stream. Their passes are added to the row's at the end of the block."""
        repeated = self.take(torch.arange(len(self)).repeat_interleave(count))
        rows, context = repeated._rows, self._context.select_rows(repeated._rows)
        old_counts = context.pass_counts.clone()
        yield replace(repeated, _context=context, _rows=torch.arange(len(rows)))
        self._context.pass_counts.index_add_(0, rows, context.read_counts() - old_counts)

    def noise(self, like: Tensor, distribution: Distribution, purpose: str = "") -> Tensor:
        """Sample noise shaped `like`, uniform on [0, 1) or normal, from per-sample seeds.

        The same `purpose` gives the same noise, at every eps.
        """
        streams = self._context.list_streams(self._rows, f"noise/{purpose}")
        return sample_streams(streams, like, distribution)

    def random_start(self, clean: Tensor, eps: Tensor, norm: str, purpose: str = "") -> Tensor:
        """Sample uniformly from the ball of radius `eps` around `clean`, and clip to [0, 1].

        In other norms than linf and l2, project a uniformly random image instead.
        """
        if norm not in DENSE_NORMS:
            return project(self.noise(clean, "uniform", purpose), clean, eps, norm)
        if norm == "linf":
            unit = self.noise(clean, "uniform", purpose).mul_(2).sub_(1)
        else:
            direction = self.noise(clean, "normal", purpose)
            length = magnitude(direction, "l2")
            quantile = self.noise(length, "uniform", f"{purpose}/radius")
            unit = direction.mul_(quantile ** (1 / clean.shape[-3:].numel()) / length)
        return torch.addcmul(clean, unit, eps).clamp_(0, 1)


def _average(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors)).mean(0)


class _LogitsModule(nn.Module):
    def __init__(self, logits: Callable[[Tensor], Tensor], device: torch.device) -> None:
        super().__init__()
        self.logits = logits
        # Libraries infer the device from the first parameter.
        self.placeholder = nn.Parameter(torch.empty(0, device=device), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(inputs)
