"""Reaches the modules and tensors of a model that `nn.Module` does not register."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_LEAF_TYPES = (int, float, str, bytes, type(None), type, ModuleType, Tensor)
_SCALAR_TYPES = frozenset({int, float, bool, str, type(None)})
_MAX_DEPTH = 4  # of containers and objects between two modules
_MAX_ITEMS = 1000  # a larger container holds data


def list_modules(model: nn.Module) -> list[nn.Module]:
    """Like `model.modules()`, with the modules in lists, dicts, plain objects and closures."""
    modules, visited = [model], {id(model)}
    for module in modules:
        for child in (*module._modules.values(), *_find_modules(_list_attributes(module))):
            if child is not None and id(child) not in visited:
                visited.add(id(child))
                modules.append(child)
    return modules


def _list_attributes(module: nn.Module) -> list[Any]:
    """Omit scalars and tuples of them, which are nearly all the attributes of torch's layers."""
    return [
        value
        for name, value in vars(module).items()
        if name not in MODULE_ATTRIBUTES
        and type(value) not in _SCALAR_TYPES
        and not (type(value) is tuple and _SCALAR_TYPES.issuperset(map(type, value)))
    ]


def _find_modules(values: Iterable[Any], depth: int = 0) -> Iterator[nn.Module]:
    for value in values:
        if isinstance(value, nn.Module):
            yield value
        elif depth < _MAX_DEPTH and not isinstance(value, _LEAF_TYPES):
            yield from _find_modules(_list_references(value), depth + 1)


def _list_references(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return items if len(value) <= _MAX_ITEMS else ()
    if isinstance(value, FunctionType):
        return value.__closure__ or ()
    if isinstance(value, CellType):
        with suppress(ValueError):  # the variable is unbound
            return [value.cell_contents]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    return getattr(value, "__dict__", {}).values()


def move_model(model: nn.Module, destination: torch.device | torch.dtype) -> nn.Module:
    """Like `model.to(destination)`, with unregistered modules and tensor attributes."""

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple) and len(value) <= _MAX_ITEMS:
            items = list(map(convert, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else type(value)(items)
        if not isinstance(value, Tensor):
            return value
        is_convertible = isinstance(destination, torch.device) or value.is_floating_point()
        return value.to(destination) if is_convertible else value

    converted: set[nn.Module] = set()
    for module in list_modules(model):
        if module not in converted:
            module._apply(convert)  # as `to` does, which a model may override
            converted.update(module.modules())
        if isinstance(destination, torch.device):  # a tensor attribute's dtype is deliberate
            attributes = vars(module)
            for name in attributes.keys() - MODULE_ATTRIBUTES:
                attributes[name] = convert(attributes[name])
    return model


def describe_modules(modules: list[nn.Module]) -> Hashable:
    """Return a key that changes with the class, hooks and plain attributes of any of `modules`."""
    key: list[Any] = []
    for module in modules:
        attributes = vars(module)
        hook_counts = len(module._forward_hooks), len(module._forward_pre_hooks)
        key.append((type(module), attributes.get("training"), hook_counts))
        key += [
            value if isinstance(value, (int, float, str)) else _describe_object(value)
            for name, value in attributes.items()
            if name not in MODULE_ATTRIBUTES
        ]
    return tuple(key)


def _describe_object(value: object) -> object:
    return value.__code__ if type(value) is FunctionType else type(value)
