"""Measures a model's outputs and input gradient on fixed inputs, to tell whether it changed."""

import base64
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from harness.data.batching import Batch
from harness.data.subset import Subset
from harness.models.crops import run_on_crop
from harness.models.modes import as_deployed
from harness.models.wrappers import InputCopyingWrapper
from harness.tasks.task import Task
from harness.utils.device import get_hardware_name
from harness.utils.precision import use_float32
from harness.utils.pytree import list_tensors
from harness.utils.rng import preserve_global_rng, seed_globals, use_streams

_NOISE_WEIGHTS = (0.02, 0.1, 0.02, 0.5)  # per sample; noise also breaks the ties of flat regions
_LARGE_SAMPLE_VALUES = 2**16
_SKETCH_SIZE = 128
# Relative L2 errors of (output, gradient). Rounding can flip a ReLU, which moves the gradient more.
_SAME_PLATFORM_TOLERANCES = {"output": 1e-5, "gradient": 1e-4}
_CROSS_PLATFORM_TOLERANCES = {"output": 1e-3, "gradient": 5e-2}
_STABILITY_FACTOR = 0.1


class Probe(TypedDict):
    """Sketches are base64 float32 vectors; an empty one means that the pass failed."""

    platform: str
    output: NotRequired[str]
    gradient: NotRequired[str]


def probe_model(
    task: Task, model: nn.Module, samples: Subset, device: torch.device, variant: int = 0
) -> Probe:
    """Run `model` on up to four of `samples`, or on a crop of a large one. It never raises.

    variant: another value changes the global seed, and the inputs by about one rounding error.
    """
    is_large = samples.read(0).inputs.numel() > _LARGE_SAMPLE_VALUES
    count = 1 if is_large else min(len(samples), len(_NOISE_WEIGHTS))
    batch = next(samples.read_batches(count, device, range(count)))
    noise = _hash_indices(batch.inputs.numel()).view(batch.inputs.shape).to(batch.inputs)
    weights = noise.new_tensor(_NOISE_WEIGHTS[: len(noise)]).view(-1, *[1] * (noise.dim() - 1))
    inputs = batch.inputs.lerp(noise, weights) * (1 - variant * 2**-22)
    wrapper, output, gradient = InputCopyingWrapper(model), "", ""
    with preserve_global_rng(), as_deployed(model), use_float32():
        for rows in (slice(None), slice(1)):  # some models take only a batch of one
            seed_globals(variant)
            with suppress(Exception):
                output, gradient = _run_probe(task, wrapper, batch.take(rows), inputs[rows])
                break
    platform = f"{get_hardware_name(device)}, torch {torch.__version__}"
    return {"platform": platform, "output": output, "gradient": gradient}


def remove_unstable_sketches(probe: Probe, variant: Probe) -> Probe:
    """`probe` without the sketches that rounding or a seed changes, as `variant` shows."""
    stable: Any = dict(probe)
    for name, tolerance in _CROSS_PLATFORM_TOLERANCES.items():
        if _compute_error(probe, variant, name) > _STABILITY_FACTOR * tolerance:
            del stable[name]
    return stable


def find_probe_difference(stored: Probe, current: Probe) -> str:
    """The name of the first sketch that differs beyond its tolerance, or ""."""
    is_same_platform = stored["platform"] == current["platform"]
    tolerances = _SAME_PLATFORM_TOLERANCES if is_same_platform else _CROSS_PLATFORM_TOLERANCES
    for name, tolerance in tolerances.items():
        if name in stored and _compute_error(stored, current, name) > tolerance:
            return name
    return ""


def _run_probe(task: Task, model: nn.Module, batch: Batch, inputs: Tensor) -> tuple[str, str]:
    def predict(crop: Tensor) -> Any:
        with torch.no_grad():
            return task.prediction(model, crop, batch.truth)

    with use_streams(lambda: batch.ids):
        inputs, prediction = run_on_crop(predict, inputs)
        outputs = list_tensors(prediction)
        gradients: list[Tensor] = []
        with suppress(Exception), torch.enable_grad():  # the model may have no gradient
            inputs = inputs.clone().requires_grad_()
            differentiable = list_tensors(task.output(model, inputs, batch.truth))
            outputs += differentiable if task.forward else []
            flat = torch.cat([tensor.flatten() for tensor in differentiable])
            weights = _hash_indices(len(flat)).to(flat) - 0.5
            gradients += torch.autograd.grad((flat * weights).sum(), inputs)
    return _encode_sketch(outputs), _encode_sketch(gradients)


def _hash_indices(count: int) -> Tensor:
    """`count` pseudorandom values in [0, 1) that no release of a library can change."""
    values = torch.arange(1, count + 1) * 2654435761 % 2**32
    return ((values ^ values >> 15) * 1597334677 % 2**32) / 2**32


def _encode_sketch(tensors: list[Tensor]) -> str:
    """A count sketch: it preserves L2 distances, and is too small to reveal an image."""
    flat = [tensor.detach().flatten().cpu().double() for tensor in tensors]
    if not flat or not len(values := torch.cat(flat).nan_to_num(0, 1e30, -1e30)):
        return ""
    signed = values * (_hash_indices(len(values)) - 0.5).sign()
    size = min(len(values), _SKETCH_SIZE)
    sketch = torch.zeros(size).double().index_add_(0, torch.arange(len(values)) % size, signed)
    return base64.b64encode(sketch.numpy().astype("<f4").tobytes()).decode()


def _compute_error(first: Any, second: Any, name: str) -> float:
    if first[name] == second[name]:
        return 0.0
    a, b = (np.frombuffer(base64.b64decode(p[name]), "<f4").astype(float) for p in (first, second))
    if a.shape != b.shape:
        return np.inf
    scale = max(np.linalg.norm(a), np.linalg.norm(b), np.finfo(float).tiny)
    return float(np.nan_to_num(np.linalg.norm(a - b) / scale, nan=np.inf))
