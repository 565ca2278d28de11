"""Resolves a parameter's annotation to a type with no forward reference and no `type` alias."""

import ast
import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, TypeVar, get_args, get_origin

# Their types decide how an option is read, so a TYPE_CHECKING import from them is resolved.
_OPTION_TYPE_MODULES = ("pathlib", "typing", "collections.abc", "pydantic", "harness")

if sys.version_info >= (3, 14):
    from annotationlib import Format, call_evaluate_function

    def get_signature(function: Callable[..., Any]) -> inspect.Signature:
        """Like `inspect.signature`, but an undefined name in an annotation is not an error."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def _get_alias_value(alias: TypeAliasType) -> Any:
        return call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)

else:
    get_signature = inspect.signature

    def _get_alias_value(alias: TypeAliasType) -> Any:
        with suppress(NameError):
            return alias.__value__
        return Any


class _UndefinedMeta(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return cls

    __getitem__ = __call__


class _Undefined(metaclass=_UndefinedMeta):
    """The value of an undefined name, and of `name.attribute`, `name[...]` and `name(...)`."""


def resolve_parameter_type(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Each part of the annotation that is undefined at run time becomes `Any`."""
    if parameter.annotation is parameter.empty:
        return Any
    owner = _find_owner(function, parameter.name)
    return _expand_aliases(_evaluate_references(parameter.annotation, owner), {}, ())


def _find_owner(function: Any, parameter_name: str) -> Any:
    """Return the function or class in whose scope the parameter's annotation was written."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _find_owner(function.func, parameter_name)
    if not isinstance(function, type):
        return function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)
    owner = next(base for base in function.__mro__ if "__init__" in vars(base))
    if field := vars(owner).get("__dataclass_fields__", {}).get(parameter_name):
        for base in reversed(owner.__mro__):
            if getattr(base, "__dataclass_fields__", {}).get(parameter_name) is field:
                return base
    return function if owner is object else owner


def _evaluate_references(annotation: Any, owner: Any) -> Any:
    module = inspect.getmodule(owner) or sys.modules.get(getattr(owner, "__module__", ""))
    global_names = getattr(owner, "__globals__", None) or vars(module or typing)
    local_names = {item.__name__: item for item in getattr(owner, "__type_params__", ())}
    class_names: Mapping[str, Any] = vars(owner) if isinstance(owner, type) else {}
    holder = SimpleNamespace(__annotations__={"value": annotation})
    while True:
        try:
            hints = typing.get_type_hints(holder, global_names, local_names, include_extras=True)
            return hints["value"]
        except NameError as error:
            if not (name := error.name) or name in local_names:
                return Any
            local_names[name] = class_names.get(name) or _find_import(module, name)


def _find_import(module: Any, name: str) -> Any:
    """Return what an unexecuted import from `_OPTION_TYPE_MODULES` in `module` binds to `name`."""
    with suppress(OSError, TypeError, AttributeError):  # no source file, or no such attribute
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if not isinstance(node, ast.Import | ast.ImportFrom) or vars(node).get("level"):
                continue
            for alias in node.names:
                source = getattr(node, "module", alias.name)
                if (alias.asname or alias.name) == name and source in _OPTION_TYPE_MODULES:
                    value = import_module(source)
                    return value if isinstance(node, ast.Import) else getattr(value, alias.name)
    return _Undefined


def _expand_aliases(
    annotation: Any, bindings: Mapping[Any, Any], enclosing_aliases: tuple[Any, ...]
) -> Any:
    if annotation is _Undefined:
        return Any
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    expand = partial(_expand_aliases, bindings=bindings, enclosing_aliases=enclosing_aliases)
    if isinstance(annotation, dataclasses.InitVar):
        return expand(annotation.type)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return annotation
    if origin is Annotated:
        return Annotated[expand(arguments[0]), *arguments[1:]]
    expanded = tuple(map(expand, arguments))
    if isinstance(alias := origin or annotation, TypeAliasType):
        if alias in enclosing_aliases:  # a recursive alias is validated to its first level
            return Any
        value = _evaluate_references(_get_alias_value(alias), alias)
        alias_bindings = dict(zip(alias.__type_params__, expanded, strict=False))
        return _expand_aliases(value, alias_bindings, (*enclosing_aliases, alias))
    if expanded == arguments:
        return annotation
    return (typing.Union if origin is UnionType else origin)[expanded]
