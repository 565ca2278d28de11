"""The ways to run the model in an attack step: its precision, compilation and CUDA graphs."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from harness.acceleration.comparison import Predict, check_response, check_speedup, compute_response
from harness.acceleration.compilation import CompiledPredictor
from harness.acceleration.cuda_graphs import GraphedPredictor
from harness.acceleration.mixed_precision import add_loss_scaling
from harness.acceleration.passes import list_enabled_passes, logger
from harness.utils.precision import use_tf32

_MAX_LOGIT_ERROR, _MIN_COSINE = 0.03, 0.9
_MIN_SPEEDUP = 1.2
_TOLERANCE_FACTOR = 4  # a margin is the difference of two logits, and the probe is small
_MIN_LOGIT_ERROR = 2**-11  # relative; a small probe may get a more precise kernel than a batch
_MAX_TIMED_CPU_VALUES = 2**19


@dataclass(frozen=True)
class SearchPass:
    predict: Predict | None = None  # replaces the task's call of the search model
    uses_tf32: bool = False
    margin_tolerance: float = 0  # a bound on the error of a margin or a logit; 0 in float32
    list_names: Callable[[], list[str]] = list  # of the optimizations that have been applied so far
    set_plan: Callable[[float], None] = lambda gradient_count: None

    def use_precision(self) -> AbstractContextManager[None]:
        """The context for the forward and the backward pass."""
        return use_tf32() if self.uses_tf32 else nullcontext()


EAGER_PASS = SearchPass()


def create_tf32_pass(device: torch.device) -> SearchPass:
    """For a search in which no row stops early, so that no result relies on its precision."""
    if device.type != "cuda" or "tf32" not in list_enabled_passes():
        return EAGER_PASS
    return SearchPass(uses_tf32=True, list_names=lambda: ["tf32"])


def create_compiled_pass(
    predict: Predict,
    device: torch.device,
    batch_size: int,
    get_state: Callable[[], Hashable | None] = tuple,
) -> SearchPass:
    """Return a pass that compiles `predict`, and captures it on CUDA, as it is used.

    get_state: returns whatever else determines the pass, or None if it must run eagerly.
    """
    enabled, compiled = list_enabled_passes(), CompiledPredictor(predict, batch_size)
    graphed = GraphedPredictor(compiled)
    has_graphs = device.type == "cuda" and "cuda-graphs" in enabled

    def run_pass(inputs: Tensor) -> Tensor:
        if (state := get_state()) is None:
            return predict(inputs)
        if "compile" in enabled:
            compiled.update(inputs)
        return graphed(inputs, (compiled.is_applied, state)) if has_graphs else compiled(inputs)

    def list_names() -> list[str]:
        return ["compile"] * compiled.is_applied + ["cuda-graphs"] * graphed.is_applied

    return SearchPass(run_pass, list_names=list_names, set_plan=compiled.set_plan)


def create_mixed_pass(
    exact: Predict, mixed: Predict, probe: Tensor, batch_size: int, is_forced: bool
) -> SearchPass | None:
    """Return the pass of `mixed`, if it agrees with `exact` on `probe` and is faster."""
    scaled = add_loss_scaling(mixed)
    try:
        expected, actual = compute_response(exact, probe), compute_response(scaled, probe)
        check_response(expected, actual, _MAX_LOGIT_ERROR, _MIN_COSINE)
        if not is_forced:
            check_speedup(exact, scaled, _fill_batch(probe, batch_size), _MIN_SPEEDUP)
    except Exception as error:
        logger.info("rejected mixed precision: %r", error)
        return None
    inner = create_compiled_pass(mixed, probe.device, batch_size)
    assert inner.predict
    return replace(
        inner,
        predict=add_loss_scaling(inner.predict),
        margin_tolerance=_compute_tolerance(expected.logits, actual.logits),
        list_names=lambda: ["mixed-precision", *inner.list_names()],
    )


@torch.no_grad()
def create_checked_tf32_pass(predict: Predict, probe: Tensor, batch_size: int) -> SearchPass | None:
    """For a search that is too short for a 16-bit copy, or whose model has none."""
    if (tf32_pass := create_tf32_pass(probe.device)) is EAGER_PASS:
        return None
    expected = predict(probe)
    with tf32_pass.use_precision():
        tolerance = _compute_tolerance(expected, predict(probe))
    if not tolerance <= _TOLERANCE_FACTOR * _MAX_LOGIT_ERROR * float(expected.abs().max()):
        return None
    inner = create_compiled_pass(predict, probe.device, batch_size)
    return replace(
        inner,
        uses_tf32=True,
        margin_tolerance=tolerance,
        list_names=lambda: ["tf32", *inner.list_names()],
    )


def _compute_tolerance(expected: Tensor, actual: Tensor) -> float:
    error = (expected - actual).abs().max().maximum(_MIN_LOGIT_ERROR * expected.abs().max())
    return _TOLERANCE_FACTOR * float(error)


def _fill_batch(probe: Tensor, batch_size: int) -> Tensor:
    if probe.is_cpu:
        batch_size = min(batch_size, 1 + _MAX_TIMED_CPU_VALUES // probe[0].numel())
    return probe[torch.arange(batch_size, device=probe.device) % len(probe)]
