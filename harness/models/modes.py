"""Switches modules between train and eval mode."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from harness.config.type_hints import get_signature
from harness.models.traversal import list_modules


def set_mode(model: nn.Module, is_training: bool = False) -> nn.Module:
    """Like `model.train(is_training)`, for every module that `list_modules` reaches.

    Overrides of `train` and `eval` still run, since they may merge weights or keep a layer's mode.
    They may return nothing, omit submodules, or raise as a module from `torch.export` does.
    """
    return _set_modes(list_modules(model), is_training)


def _set_modes(modules: list[nn.Module], is_training: bool) -> nn.Module:
    for module in modules:
        _set_flag(module, is_training)
    for module in reversed(modules):  # a parent's override takes precedence
        if _is_overridden(module, "train") and _takes_mode(module.train):
            with suppress(NotImplementedError, TypeError):
                module.train(is_training)
    if not is_training and _is_overridden(modules[0], "eval"):
        with suppress(NotImplementedError, TypeError):
            modules[0].eval()
    return modules[0]


def _set_flag(module: nn.Module, is_training: bool) -> None:
    if getattr(module, "training", is_training) != is_training:  # frozen TorchScript has none
        module.training = is_training


def _is_overridden(module: nn.Module, method: str) -> bool:
    return getattr(getattr(module, method), "__func__", None) is not getattr(nn.Module, method)


def _takes_mode(train: Callable[..., Any]) -> bool:
    """False for a training loop that is named `train`, such as `train(self, loader)`."""
    first = next(iter(get_signature(train).parameters.values()), None)
    return first is not None and (
        first.kind is first.VAR_POSITIONAL
        or isinstance(first.default, bool)
        or first.name in ("mode", "flag", "training", "is_training")
    )


def freeze_model(model: nn.Module) -> nn.Module:
    """Put `model` in eval mode, and stop the gradients of its weights."""
    for module in list_modules(set_mode(model)):
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad = False
    return model


def as_deployed(model: nn.Module) -> AbstractContextManager[None]:
    """Use eval mode in the block, so that an attack does not update batch norm statistics."""
    return use_eval_mode(list_modules(model))


@contextmanager
def use_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """`as_deployed`, for the result of `list_modules`."""
    modes = [getattr(module, "training", False) for module in modules]
    _set_modes(modules, False)
    try:
        yield
    finally:
        if modes[0] and any(_is_overridden(module, "train") for module in modules):
            _set_modes(modules, True)  # so that an override can undo what it did
        for module, was_training in zip(modules, modes, strict=True):
            _set_flag(module, was_training)


@contextmanager
def freeze_weights(model: nn.Module) -> Iterator[None]:
    """Require no weight gradients in the block. Double backpropagation would compute them."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_()


def freeze_statistics(model: nn.Module, with_dropout: bool = False) -> None:
    """Put batch norm layers, and dropout layers if `with_dropout`, in eval mode.

    Running statistics are then used and not updated. The affine parameters still train.
    """
    for module in model.modules():
        if isinstance(module, _BatchNorm) or (with_dropout and isinstance(module, _DropoutNd)):
            module.eval()
