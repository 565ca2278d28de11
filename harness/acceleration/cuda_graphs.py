"""Replays a classifier's forward and backward pass as CUDA graphs, which saves kernel launches."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.acceleration.comparison import Predict, check_response, compute_response
from harness.acceleration.passes import logger
from harness.utils.rng import get_global_rng_state

_CALLS_BEFORE_CAPTURE = 16  # a capture costs about as much as this many passes
_MAX_GRAPHS = 24
_MAX_LOGIT_ERROR, _MIN_COSINE = 1e-2, 0.99


class GraphedPredictor:
    """Calls `predict`, or replays it once an input shape has been used often enough.

    The graphs share their memory, so a pass's backward must run before the next pass.
    """

    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self._graphs: dict[Hashable, Predict] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._pool: Any = None
        self._is_supported = True

    @property
    def is_applied(self) -> bool:
        return bool(self._graphs)

    def __call__(self, inputs: Tensor, state: Hashable = None) -> Tensor:
        """`state` is whatever else determines the pass, which a replay would ignore."""
        key = inputs.shape, state
        if key not in self._graphs and self._is_supported and len(self._graphs) < _MAX_GRAPHS:
            self._call_counts[key] += 1
            if self._call_counts[key] > _CALLS_BEFORE_CAPTURE:
                self._try_capture(key, inputs.detach())
        return self._graphs.get(key, self._predict)(inputs)

    def _try_capture(self, key: Hashable, inputs: Tensor) -> None:
        try:
            with torch.cuda.device(inputs.device), torch.enable_grad():
                self._graphs[key] = self._capture(inputs)
        except Exception as error:
            logger.info("rejected CUDA graphs: %r", error)
            self._is_supported = False

    def _capture(self, inputs: Tensor) -> Predict:
        # A capture that fails can leave CUDA's generator unusable, so find the causes beforehand.
        rng_state, probe = get_global_rng_state(inputs.device), inputs.flip(-1)
        compute_response(self._predict, probe)
        with _forbid_synchronization():
            expected = compute_response(self._predict, probe)
        if rng_state != get_global_rng_state(inputs.device):
            raise ValueError("the model uses a global random generator")
        if not expected.logits.equal(compute_response(self._predict, probe).logits):
            raise ValueError("two passes on the same inputs differ")
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        sample = inputs.clone(memory_format=torch.contiguous_format).requires_grad_()
        replay: Any = torch.cuda.make_graphed_callables(
            lambda inputs: self._predict(inputs), (sample,), 1, pool=self._pool
        )

        def predict(inputs: Tensor) -> Tensor:
            """Copy the logits and the gradient, which the next replay overwrites."""
            if inputs.requires_grad and torch.is_grad_enabled():
                (inputs := inputs.view_as(inputs)).register_hook(Tensor.clone)
            return replay(inputs).clone()

        check_response(expected, compute_response(predict, probe), _MAX_LOGIT_ERROR, _MIN_COSINE)
        return predict


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode(2)  # the public function warns that it is a prototype
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(mode)
