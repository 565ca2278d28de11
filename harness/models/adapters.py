"""Wrappers that give a model the interface that attacks and the training loop expect."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from harness.models.modes import set_mode
from harness.models.traversal import list_modules
from harness.models.wrappers import Wrapper


class _Adapter(Wrapper):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.training = getattr(model, "training", False)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.model(*inputs, **keywords)


class ModeAdapter(_Adapter):
    """For a model whose own `train` and `eval` raise, return nothing or miss a module."""

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_mode(self.model, mode)
        return self


class BatchSizeAdapter(_Adapter):
    """Calls `model` on at least `size` rows or, if `is_fixed`, on exactly `size` at a time.

    A batch that is too small is padded with copies of its last row.
    """

    def __init__(self, model: nn.Module, size: int, is_fixed: bool) -> None:
        super().__init__(model)
        self.size, self.is_fixed = size, is_fixed

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        count = len(inputs[0])
        size = self.size if self.is_fixed else max(self.size, count)
        if count == size:
            return self.model(*inputs, **keywords)

        def run_rows(start: int) -> Any:
            rows = torch.arange(start, start + size).clamp_max(count - 1)
            arguments, named_arguments = tree_map_only(
                Tensor, lambda t: t[rows] if t.shape[:1] == (count,) else t, (inputs, keywords)
            )
            return self.model(*arguments, **named_arguments)

        def concatenate(*leaves: Any) -> Any:
            has_rows = isinstance(leaves[0], Tensor) and leaves[0].shape[:1] == (size,)
            return torch.cat(leaves)[:count] if has_rows else leaves[0]

        return tree_map(concatenate, *map(run_rows, range(0, count, size)))


class LogOddsAdapter(_Adapter):
    """Converts the single probability that `model` returns to a logit."""

    def forward(self, *inputs: Any, **keywords: Any) -> Tensor:
        output, floor = self.model(*inputs, **keywords), torch.finfo(torch.float32).tiny
        probability = getattr(output, "logits", output)
        return (probability + floor).log() - (1 - probability + floor).log()


class BackwardAdapter(_Adapter):
    """For a model that supports `backward()` but not `torch.autograd.grad`, as with reentrant
    gradient checkpointing. Some implementations also require that the weights have gradients."""

    def __init__(self, model: nn.Module, unfreezes_weights: bool) -> None:
        super().__init__(model)
        self.unfreezes_weights = unfreezes_weights

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not (torch.is_grad_enabled() and any(item.requires_grad for item in inputs)):
            return super().forward(*inputs, **keywords)
        graph = _DetachedGraph(self, inputs, keywords)
        return graph.replace_outputs(_GraphFunction.apply(graph, *inputs))

    @contextmanager
    def unfreeze_weights(self) -> Iterator[None]:
        modules = list_modules(self.model) if self.unfreezes_weights else []
        weights = [p for m in modules for p in m.parameters(False) if p.is_floating_point()]
        frozen = [weight for weight in weights if not weight.requires_grad]
        for weight in frozen:
            weight.requires_grad = True
        try:
            yield
        finally:
            for weight in frozen:
                weight.requires_grad, weight.grad = False, None


class _DetachedGraph:
    """One forward pass, in an autograd graph of its own."""

    def __init__(self, adapter: BackwardAdapter, inputs: Sequence[Tensor], keywords: Any) -> None:
        self._adapter, self._keywords = adapter, keywords
        self._inputs = [item.detach().requires_grad_() for item in inputs]
        self.outputs = self._run_forward()

    def _run_forward(self) -> list[Tensor]:
        with self._adapter.unfreeze_weights():
            output = self._adapter.model(*map(torch.clone, self._inputs), **self._keywords)
        leaves, self._structure = tree_flatten(output)
        self._indices = [n for n, x in enumerate(leaves) if getattr(x, "requires_grad", False)]
        self._leaves = tree_map_only(Tensor, Tensor.detach, leaves)
        return [leaves[index] for index in self._indices]

    def replace_outputs(self, outputs: Sequence[Tensor]) -> Any:
        leaves = dict(enumerate(self._leaves)) | dict(zip(self._indices, outputs, strict=True))
        return tree_unflatten(leaves.values(), self._structure)

    def run_backward(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        # A checkpoint frees its state in the backward pass, so another one needs a new graph.
        outputs, self.outputs = self.outputs or self._run_forward(), []
        # The device's autograd thread may be the one that waits for this call.
        with self._adapter.unfreeze_weights(), torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(outputs, gradients)
        input_gradients = [item.grad for item in self._inputs]
        for item in self._inputs:
            item.grad = None
        return input_gradients


class _GraphFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: _DetachedGraph, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.graph = graph
        return tuple(output.detach().clone() for output in graph.outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd records per thread that `torch.autograd.grad` is running.
        with ThreadPoolExecutor(1) as thread:
            return None, *thread.submit(context.graph.run_backward, gradients).result()
