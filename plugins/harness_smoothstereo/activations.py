"""Section IV: smooth activations in place of ReLU, with no change to the model's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness import BadInput, Wrapper, defense

Activation = Literal["softplus", "elu", "gelu", "swish"]
_REPLACED = {"relu", "leaky_relu"}
_NORMS = {"batch_norm", "instance_norm", "group_norm"}
_is_overridden = ContextVar("is_overridden", default=False)


def check_beta(activation: str = "softplus", beta: float | None = None, **_: Any) -> None:
    if beta is not None and activation != "softplus":
        raise BadInput(f"'beta' belongs to softplus, not to {activation}")


@defense(check=check_beta)
def smooth_activations(
    model: nn.Module, *, activation: Activation = "softplus", beta: PositiveFloat | None = None
) -> nn.Module:
    """Replace every ReLU and LeakyReLU call, whether by module or by function, with `activation`.

    `beta` is the SoftPlus parameter, by default 10. To train with it, chain a training defense
    next.
    """
    return Smoothed(model, activation, beta)


vars(smooth_activations)["is_restorable"] = True


@contextmanager
def override_inner_activations() -> Iterator[None]:
    """Within the block, every `Smoothed` module runs its model unchanged."""
    token = _is_overridden.set(True)
    try:
        yield
    finally:
        _is_overridden.reset(token)


class OriginalActivations(Wrapper):
    """Runs the activations in the model's code, even if its weights file records a smooth one.

    It keeps the model's present buffers, which hold the statistics of those activations, and if
    `is_frozen` its present weights too.
    """

    def __init__(self, model: nn.Module, is_frozen: bool) -> None:
        super().__init__(model)
        tensors = chain(model.named_buffers(), model.named_parameters() if is_frozen else ())
        self.state = {name: tensor.detach().clone() for name, tensor in tensors}

    def forward(self, *views: Tensor, **kwargs: Any) -> Any:
        with override_inner_activations():
            return torch.func.functional_call(self.model, self.state, views, kwargs)


class Smoothed(Wrapper):
    """Replaces ReLUs. If nested, as around exported weights, the outermost activation applies."""

    def __init__(self, model: nn.Module, activation: Activation, beta: float | None) -> None:
        super().__init__(model)
        self.activation, self.beta = activation, beta or 10

    @property
    def export_entry(self) -> dict[str, Any]:
        beta = {"beta": self.beta} if self.activation == "softplus" else {}
        return {"use": "smooth-activations", "activation": self.activation, **beta}

    def forward(self, *views: Tensor, **kwargs: Any) -> Any:
        if _is_overridden.get():
            return self.model(*views, **kwargs)
        functions: dict[str, Callable[[Tensor], Tensor]] = {
            "softplus": partial(F.softplus, beta=self.beta),
            "elu": F.elu,
            "gelu": partial(F.gelu, approximate="tanh"),
            "swish": F.silu,
        }
        size = views[0].shape[-2:] if len(views) > 1 else None
        mode = _ActivationMode(functions[self.activation], size)
        with override_inner_activations(), mode:
            output = self.model(*views, **kwargs)
        if not mode.has_replaced:
            raise BadInput("the model calls no ReLU or LeakyReLU, so there is nothing to smooth")
        return output


class _ActivationMode(TorchFunctionMode):
    def __init__(self, smooth: Callable[[Tensor], Tensor], stereo_size: torch.Size | None) -> None:
        super().__init__()
        self.smooth, self.stereo_size = smooth, stereo_size
        self.has_replaced = False
        self.last_normalized: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        kind = name.removesuffix("_")
        if kind not in _REPLACED:
            result = func(*args, **kwargs)
            self.last_normalized = result if name in _NORMS else self.last_normalized
            return result
        inputs = args[0] if args else kwargs["input"]
        if kind == "relu" and self._is_disparity(inputs):
            return func(*args, **kwargs)
        self.has_replaced = True
        if name == kind and not kwargs.get("inplace"):
            return self.smooth(inputs)
        # The caller may keep using the input tensor and ignore the return value.
        return inputs.copy_(self.smooth(inputs.clone() if inputs.requires_grad else inputs))

    def _is_disparity(self, inputs: Tensor) -> bool:
        """A ReLU on a one-channel stereo map is a lower bound, unless a norm layer produced it."""
        if self.stereo_size is None or inputs is self.last_normalized:
            return False
        if inputs.dim() == 3:
            return inputs.shape[1:] == self.stereo_size
        return inputs.dim() == 4 and inputs.shape[1] == 1
