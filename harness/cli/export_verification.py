"""Verifies that an exported file, given as `weights:`, reproduces the exported network.

The network's calls are recorded while the full defended model runs, and replayed on the reloaded
network. A wrapper that only transforms inputs or outputs passes; any change inside does not.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import format_error
from harness.models.modes import freeze_model
from harness.planning.instantiation import create_model
from harness.planning.specs import ModelVariant
from harness.utils.pytree import compute_relative_error

TOLERANCE = 1e-5  # relative to the largest output value
_OUT_OF_RANGE_SCALE = 32  # reaches saturation thresholds that ordinary images do not
_Pair = tuple[nn.Module, nn.Module]  # a full model, and the network inside it


class ExportMismatchError(Exception):
    """The file does not load into the entry's model, or gives a different function."""


class _Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    rng_state: Tensor
    outputs: list[Tensor]


def verify_export(variant: ModelVariant, model: nn.Module, network: nn.Module, path: Path) -> None:
    """`network` is the module inside the defended `model` that was written to `path`."""
    spec = variant.base_model.spec
    spec = replace(spec, settings=spec.settings | {"weights": path.absolute(), "weights_key": None})
    try:
        declared, module = create_model(spec, variant.dataset_spec, variant.seed)
        reloaded = freeze_model(module), declared.network
        with torch.no_grad():
            difference = max(_compare_outputs(variant, (model, network), reloaded))
    except Exception as error:
        reason = format_error(error).replace(str(path.absolute()), "the file")
        raise ExportMismatchError(f"reloading it as 'weights' fails: {reason}") from error
    if difference > TOLERANCE:
        raise ExportMismatchError(
            f"as 'weights', the file would give another model: outputs differ by {difference:.2g} "
            f"of their maximum (tolerance {TOLERANCE:g}). The defense changes the network outside "
            "its state dict; make that change in the model function, or declare an 'export_entry'"
        )


def _compare_outputs(variant: ModelVariant, original: _Pair, reloaded: _Pair) -> Iterator[float]:
    """Yield the relative error of each output of the reloaded network."""
    (model, network), (reloaded_model, reloaded_network) = original, reloaded
    task = variant.dataset_spec.task
    batch = next(variant.dataset_spec.test.read_batches(2, torch.device("cpu")))

    def replay_calls(run: Callable[..., Any], inputs: Tensor) -> Iterator[float]:
        calls, outputs = _record_calls(network, partial(run, model, inputs.clone(), batch.truth))
        for call in calls:
            torch.set_rng_state(call.rng_state)
            actual = reloaded_network(*call.arguments, **call.keywords)
            yield compute_relative_error(call.outputs, _copy_tensors(actual))
        if not calls:  # a wrapper uses the network's submodules directly
            actual = run(reloaded_model, inputs.clone(), batch.truth)
            yield compute_relative_error(outputs, _copy_tensors(actual))

    yield from replay_calls(task.prediction, batch.inputs)
    if task.forward:  # a detector may predict nothing, but its loss inputs are dense
        yield from replay_calls(task.output, batch.inputs)
    noise = torch.randn(batch.inputs.shape, generator=torch.Generator().manual_seed(0))
    with suppress(Exception):  # a model may reject inputs outside [0, 1]
        yield from replay_calls(task.prediction, _OUT_OF_RANGE_SCALE * noise)


def _record_calls(network: nn.Module, run: Callable[[], Any]) -> tuple[list[_Call], list[Tensor]]:
    """Return the calls of `network` during `run()`, and the tensors in its result."""
    calls: list[_Call] = []

    def record_inputs(_: nn.Module, arguments: Any, keywords: Any) -> None:
        arguments, keywords = copy.deepcopy((arguments, keywords))  # it may modify them in place
        calls.append(_Call(arguments, keywords, torch.get_rng_state(), []))

    def record_outputs(_: nn.Module, __: Any, output: Any) -> None:
        calls[-1].outputs.extend(_copy_tensors(output))

    with (
        network.register_forward_pre_hook(record_inputs, prepend=True, with_kwargs=True),
        network.register_forward_hook(record_outputs),
    ):
        return calls, _copy_tensors(run())


def _copy_tensors(output: Any, depth: int = 8) -> list[Tensor]:
    """Copy the numeric values in `output`, also those in the attributes of a result object."""
    if isinstance(output, Tensor | np.ndarray | int | float):
        return [torch.as_tensor(output).clone()]
    if not isinstance(output, list | tuple):
        items = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        output = list(items.values())
    return [tensor for item in output if depth for tensor in _copy_tensors(item, depth - 1)]
