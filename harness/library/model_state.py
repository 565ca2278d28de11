"""Restores a caller's model, which unlike that of a cell is used again afterward."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from harness.errors import Violation
from harness.models.modes import use_eval_mode


def list_parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    parameters = (p for module in modules for _, p in module._parameters.items())
    return list({id(p): p for p in parameters if p is not None}.values())


@contextmanager
def freeze_temporarily(modules: list[nn.Module], parameters: list[Tensor]) -> Iterator[None]:
    """Use eval mode in the block, with `parameters` frozen and their gradients set aside."""
    states = [(parameter, parameter.requires_grad, parameter.grad) for parameter in parameters]
    try:
        with use_eval_mode(modules):
            for parameter in parameters:
                parameter.requires_grad, parameter.grad = False, None
            yield
    finally:
        for parameter, requires_grad, gradient in states:
            parameter.requires_grad, parameter.grad = requires_grad, gradient


@contextmanager
def preserve_state(modules: list[nn.Module], parameters: list[Tensor]) -> Iterator[None]:
    """Undo the block's changes to the attributes and buffers of `modules`, and to `parameters`.

    Raises `Violation` if it changed a parameter. The block works on copies of the tensors' data,
    since a copy back would invalidate a graph of the caller's that has saved them.
    """
    attributes = [vars(module).copy() for module in modules]
    buffers = [(m._buffers, name, buffer) for m in modules for name, buffer in m._buffers.items()]
    tensors = [*parameters, *{id(b): b for _, _, b in buffers if b is not None}.values()]
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original.clone()
        yield
        if not all(map(_are_equal, parameters, originals)):
            raise Violation("the model's weights changed during the attack, and were restored")
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original
        for owner, name, buffer in buffers:
            owner[name] = buffer
        for module, values in zip(modules, attributes, strict=True):
            for name in vars(module).keys() - values.keys():
                del vars(module)[name]
            vars(module).update(values)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.equal(second) or first.allclose(second, 0, 0, equal_nan=True)
