"""Compiles a classifier for its full batch size, once the run has proven long enough."""

import time
import types
from collections.abc import Callable

import torch
from torch import Tensor

from harness.acceleration.comparison import Predict, check_response, check_speedup, compute_response
from harness.acceleration.passes import logger

# Compilation takes up to a minute, and saves up to a third of a pass. The plan is an upper bound,
# since rows stop early, so a part of it must also have happened.
_MIN_ELAPSED_SECONDS, _MIN_REMAINING_SECONDS = 20, 300
_MIN_SPEEDUP = 1.1
_MAX_LOGIT_ERROR, _MIN_COSINE = 0.02, 0.9  # fusion changes the rounding of 16-bit values


class CompiledPredictor:
    """Calls `predict`, or its compiled version for batches of `batch_size` rows with a gradient."""

    def __init__(self, predict: Predict, batch_size: int) -> None:
        self._predict, self._batch_size = predict, batch_size
        self._compiled: Predict | None = None
        self._shape: torch.Size | None = None  # that compilation was tried for
        self._start_time, self._row_count, self._planned_rows = 0.0, 0, 0.0

    @property
    def is_applied(self) -> bool:
        return self._compiled is not None

    def set_plan(self, gradient_count: float) -> None:
        """Start the accounting for work of about `gradient_count` rows, unless it is under way."""
        if gradient_count != self._planned_rows:
            self._start_time, self._row_count = time.perf_counter(), 0
            self._planned_rows = gradient_count

    def update(self, inputs: Tensor) -> None:
        """Count a pass on `inputs`, and compile if that is now worth its time."""
        self._row_count += len(inputs) * inputs.requires_grad
        if self._shape or len(inputs) != self._batch_size or not inputs.requires_grad:
            return
        elapsed = time.perf_counter() - self._start_time
        remaining = elapsed * (self._planned_rows / self._row_count - 1)
        if elapsed >= _MIN_ELAPSED_SECONDS and remaining >= _MIN_REMAINING_SECONDS:
            self._shape = inputs.shape
            try:
                self._compiled = self._compile(inputs.detach().contiguous())
            except Exception as error:  # such as a missing compiler, or a graph break
                logger.info("rejected compilation: %r", error)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._compiled and inputs.shape == self._shape and inputs.requires_grad:
            try:
                return self._compiled(inputs.contiguous())
            except Exception as error:  # such as a failed recompilation
                logger.info("abandoned compilation: %r", error)
                self._compiled = None
        return self._predict(inputs)

    def _compile(self, inputs: Tensor) -> Predict:
        compiled = torch.compile(_copy_code(self._predict), fullgraph=True, dynamic=False)
        functions = self._predict, compiled
        expected, actual = (compute_response(function, inputs) for function in functions)
        check_response(expected, actual, _MAX_LOGIT_ERROR, _MIN_COSINE)
        check_speedup(self._predict, compiled, inputs, _MIN_SPEEDUP)
        return compiled


def _copy_code(predict: Predict) -> Callable[[Tensor], Tensor]:
    """Wrap `predict` in a new code object, since torch compiles each one at most eight times."""

    def call(inputs: Tensor) -> Tensor:
        return predict(inputs)

    return types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
