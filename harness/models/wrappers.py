"""Modules that wrap a model and add no parameters."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Unsuitable, did_you_mean


class Normalized(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, *views: Tensor, **keywords: Any) -> Any:
        return self.network(*((view - self.mean) / self.std for view in views), **keywords)


class Wrapper(nn.Module):
    """Base of modules that wrap `model` and add no parameters. `harness export` omits it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def create_search_model(self) -> nn.Module:
        """Return the model that attacks search on; the evaluator still scores this one.

        Override it only in a stochastic model that is costly to call, such as a majority vote.
        """
        return self


class FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def apply_straight_through(value: Tensor, source: Tensor) -> Tensor:
    """The straight-through estimator: exactly `value`, with the gradient of `source`."""
    return value.detach() + (source - source.detach()) if source.requires_grad else value


def declares_randomness(model: nn.Module) -> bool:
    return any(getattr(module, "is_random", False) is True for module in model.modules())


def get_search_model(model: nn.Module) -> nn.Module:
    """Replace each `Wrapper` around the network with its `create_search_model`.

    `model` is not modified; the result shares its tensors, and is `model` if nothing is replaced.
    """
    if not isinstance(model, Wrapper):
        return model
    model = model.create_search_model()
    if not isinstance(model, Wrapper) or (inner := get_search_model(model.model)) is model.model:
        return model
    duplicate = copy.copy(model)
    duplicate._modules = model._modules | {"model": inner}
    return duplicate


class InputCopyingWrapper(Wrapper):
    """Calls `model` on a copy of its inputs, since some models normalize in place."""

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        copies = (item.clone() if isinstance(item, Tensor) else item for item in inputs)
        return self.model(*copies, **keywords)


class Picked(Wrapper):
    """Selects one of a network's outputs, by index, key or attribute."""

    def __init__(self, model: nn.Module, which: int | str) -> None:
        super().__init__(model)
        self.which = which

    def forward(self, *views: Tensor, **keywords: Any) -> Any:
        outputs, which = self.model(*views, **keywords), self.which
        if isinstance(outputs, Tensor) and which in (0, -1):
            return outputs  # many networks return a list only in train mode, or only in eval mode
        if isinstance(outputs, Mapping):
            if which in outputs:
                return outputs[which]
            hint = did_you_mean(which, map(str, outputs))
            raise Unsuitable(f"the model has no output '{which}'; {hint}")
        count = len(outputs) if (is_sequence := isinstance(outputs, list | tuple)) else 1
        if isinstance(which, int) and is_sequence and -count <= which < count:
            return outputs[which]
        if isinstance(which, str) and not isinstance(outputs, Tensor) and hasattr(outputs, which):
            return getattr(outputs, which)
        raise Unsuitable(f"the model has no output '{which}'; it returns {count}")
