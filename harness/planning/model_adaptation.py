"""Measures which adapters a model needs. A model that needs none is returned as it is."""

import copy
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from harness.data.batching import Batch
from harness.errors import BadInput
from harness.models.adapters import BackwardAdapter, BatchSizeAdapter, LogOddsAdapter, ModeAdapter
from harness.models.crops import run_on_crop
from harness.models.modes import freeze_model, set_mode
from harness.models.traversal import list_modules, move_model
from harness.models.wrappers import InputCopyingWrapper
from harness.surrogates.shadow_contexts import suppress_model_errors
from harness.tasks.task import Task
from harness.utils.precision import use_float32
from harness.utils.pytree import are_close, list_tensors, take_rows
from harness.utils.rng import preserve_global_rng, seed_globals, use_streams

# Tried if a model takes neither one row nor two, such as an export with static shapes.
_FIXED_BATCH_SIZES = (*range(3, 33), 40, 48, 50, 64, 96, 100, 128, 200, 256, 500, 512)
_MAX_PROBE_VALUES = 2**23
_TOLERANCE = 1e-4
_CROSS_SIZE_TOLERANCE = 0.05  # kernels, and so rounding errors, differ between batch sizes
_EXTREME_SCALES = (0, -1, 4, -4, 100, -100)


def adapt_model(task: Task, model: nn.Module, sample: Batch) -> nn.Module:
    """Return `model`, which is in eval mode, in a form that takes any batch size and returns a
    logit in place of a single probability. Only the first row of `sample` is used."""
    with _prepare_called_modules(model, sample.inputs.device):
        model = adapt_batch_size(task, model, sample)
    if task.has_logits and _returns_one_probability(model, sample.inputs[:1]):
        return LogOddsAdapter(model)
    return model


def adapt_gradient(task: Task, model: nn.Module, sample: Batch) -> nn.Module:
    """Return `model` in a `BackwardAdapter`, if `torch.autograd.grad` works only with one."""
    first = sample.take(slice(1))

    def differentiate(candidate: nn.Module, inputs: Tensor) -> None:
        inputs = inputs.clone().requires_grad_()
        outputs = list_tensors(task.output(InputCopyingWrapper(candidate), inputs, first.truth))
        torch.autograd.grad([output.sum() for output in outputs if output.requires_grad], inputs)

    for candidate in (model, BackwardAdapter(model, False), BackwardAdapter(model, True)):
        with _isolate_probe(), suppress_model_errors(), torch.enable_grad():
            run_on_crop(partial(differentiate, candidate), first.inputs)
            return candidate
    return model


def adapt_for_training(task: Task, model: nn.Module, sample: Batch) -> nn.Module:
    """Return `model`, or an adapted copy. A probe may change attributes, and so a cache key."""
    try:
        duplicate = copy.deepcopy(model)
    except Exception:  # such as for a weight that a hook computes
        duplicate = model
    adapted = adapt_gradient(task, adapt_model(task, duplicate, sample), sample)
    is_needed = adapted is not duplicate or not _follows_mode(duplicate)
    set_mode(duplicate).zero_grad()
    return ModeAdapter(adapted).eval() if is_needed else model


def adapt_batch_size(task: Task, model: nn.Module, sample: Batch) -> nn.Module:
    """Return `model` in a `BatchSizeAdapter`, if it fails on some batch sizes."""
    first = sample.take(slice(1))

    def predict_copies(count: int) -> Any:
        """None if the model fails."""
        with suppress_model_errors():
            return _predict(task, model, first.take(torch.zeros(count, dtype=torch.long)))
        return None

    single, pair = predict_copies(1), predict_copies(2)
    if pair is None and single is not None:
        return BatchSizeAdapter(model, 1, is_fixed=True)
    if pair is None:
        sizes = (n for n in _FIXED_BATCH_SIZES if n * first.inputs.numel() <= _MAX_PROBE_VALUES)
        size = next((n for n in sizes if predict_copies(n) is not None), None)
        return BatchSizeAdapter(model, size, is_fixed=True) if size else model
    # A `squeeze()` removes the batch dimension of a single row, which need not raise.
    if single is None or _list_ranks(single) != _list_ranks(pair):
        return BatchSizeAdapter(model, 2, is_fixed=predict_copies(3) is None)
    return model


def depends_on_batch(task: Task, model: nn.Module, batch: Batch, is_random: bool) -> bool:
    """Whether a row's output depends on the other rows, as with batch norm that has no running
    statistics, or on their number. False if the model's random values cannot be repeated."""
    may_crop = len(batch.ids) == 1  # then two full frames may not fit in memory
    batch = batch.take(torch.tensor([0, 0])) if may_crop else batch

    def predict_first_row(inputs: Tensor) -> Any:
        rows = replace(batch.take(slice(len(inputs))), inputs=inputs)
        return take_rows(_predict(task, model, rows, may_crop), slice(1))

    extreme_rows = (batch.inputs[1:] < 0.5).float()
    # At low contrast, the other rows also change a minimum or a maximum over the batch.
    for inputs in (0.3 + 0.4 * batch.inputs, batch.inputs):
        expected = predict_first_row(inputs)
        actual = predict_first_row(torch.cat([inputs[:1], extreme_rows]))
        if not are_close(expected, actual, _TOLERANCE):
            return not is_random or are_close(expected, predict_first_row(inputs), _TOLERANCE)
    if is_random or not task.has_logits:
        return False
    return not are_close(expected, predict_first_row(batch.inputs[:1]), _CROSS_SIZE_TOLERANCE)


def _predict(task: Task, model: nn.Module, batch: Batch, may_crop: bool = True) -> Any:
    def predict(inputs: Tensor) -> Any:
        return task.prediction(model, inputs.clone(), batch.truth)

    with _isolate_probe(len(batch.ids)), torch.no_grad():
        return run_on_crop(predict, batch.inputs)[1] if may_crop else predict(batch.inputs)


def _list_ranks(output: Any) -> set[int]:
    return {tensor.dim() for tensor in list_tensors(output)}


@contextmanager
def _isolate_probe(row_count: int = 1) -> Iterator[None]:
    with preserve_global_rng(), warnings.catch_warnings(action="ignore"), use_float32():
        seed_globals(0)
        with use_streams(lambda: [f"probe/{row}" for row in range(row_count)]):
            yield


@contextmanager
def _prepare_called_modules(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Freeze and move the modules that `model` calls but does not refer to, such as globals."""
    prepared, thread = set(map(id, list_modules(model))), threading.get_ident()

    def prepare_module(module: nn.Module, _: Any) -> None:
        if id(module) not in prepared and threading.get_ident() == thread:
            prepared.update(map(id, list_modules(freeze_model(move_model(module, device)))))

    with register_module_forward_pre_hook(prepare_module):
        yield


def _follows_mode(model: nn.Module) -> bool:
    """Whether `model.eval()` returns the model and has the effect of `set_mode`."""
    modules = list_modules(model)
    expected = [getattr(module, "training", False) for module in list_modules(set_mode(model))]
    with suppress(Exception):
        result = set_mode(model, True).eval()
        return result is model and [getattr(m, "training", False) for m in modules] == expected
    return False


def _returns_one_probability(model: nn.Module, sample: Tensor) -> bool:
    """Raises `BadInput` for a single output that may be either a logit or a probability."""

    def compute_probability(inputs: Tensor) -> float | None:
        """None unless the output is one value in [0, 1]."""
        with _isolate_probe(), torch.no_grad(), suppress_model_errors():
            output = model(inputs)
            if 0 <= (value := float(getattr(output, "logits", output))) <= 1:
                return value
        return None

    if (value := compute_probability(sample.clone())) is None:
        return False
    with _ProbabilityRecorder() as recorder:
        compute_probability(sample.clone())
    if recorder.last_value == value:
        return True
    if any(compute_probability(sample * scale) is None for scale in _EXTREME_SCALES):
        return False
    raise BadInput(
        "the model's single output is in [0, 1] on every probe input, but is not the result of a "
        "sigmoid; return a logit that is positive for class 1, or a score for each of two classes"
    )


class _ProbabilityRecorder(TorchFunctionMode):
    """Records the last element of the most recent sigmoid or softmax."""

    last_value: float | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if re.match("sigmoid|(special_)?expit|softmax", getattr(func, "__name__", "")):
            self.last_value = float(result.flatten()[-1])
        return result
