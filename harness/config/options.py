"""A component's options are its function's typed keyword arguments, validated by pydantic."""

import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from harness.config.scalars import has_source_text, is_array, to_built_in, to_text
from harness.config.type_hints import get_signature, resolve_parameter_type
from harness.errors import BadInput, did_you_mean

REQUIRED = inspect.Parameter.empty
_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
_FRACTION = re.compile(f"{_NUMBER}/{_NUMBER}")


@dataclass(frozen=True)
class Option:
    name: str
    annotation: Any = Any
    default: Any = REQUIRED

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        """Validates a 1-tuple of the value: pydantic rejects a config for a top-level model."""
        config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
        return TypeAdapter(tuple[self.annotation], config=config)  # type: ignore[name-defined]

    @cached_property
    def types(self) -> list[Any]:
        """The members of the annotation's union, without `Annotated` metadata."""
        return _flatten_union(self.annotation)

    @property
    def choices(self) -> list[Any]:
        return [choice for t in self.types if get_origin(t) is Literal for choice in get_args(t)]

    @property
    def takes_sequence(self) -> bool:
        has_sequence_default = Any in self.types and isinstance(self.default, list | tuple)
        return has_sequence_default or any(map(_is_sequence_type, self.types))

    def validate(self, value: Any) -> Any:
        """Convert `value` to the option's type. "8/255" is a number, and choices ignore case."""
        if isinstance(value, bool) and not {bool, Any} & set(self.types):
            raise BadInput(f"option '{self.name}' expects {self.format_type()}, got bool {value}")
        parsed = _parse_fractions(value)
        if isinstance(value, str | int):
            parsed = {str(c).lower(): c for c in self.choices}.get(str(value).lower(), parsed)
        errors = []
        # "1/2" and 1.10 may be a path or a name.
        for candidate in (parsed, value, _convert_numbers(value)):
            try:
                return self.adapter.validate_python((candidate,))[0]
            except ValidationError as error:
                errors.append(error)
        raise BadInput(self._format_error(errors[0], value))

    def list_values(self, raw_value: Any) -> list[Any]:
        """The points of a sweep. An array is a sweep only for an option of a scalar type."""
        if is_array(raw_value) and (self.choices or {int, float, str, bool} & set(self.types)):
            raw_value = to_built_in(raw_value)
        return raw_value if isinstance(raw_value, list) and not self.takes_sequence else [raw_value]

    def _format_error(self, error: ValidationError, value: Any) -> str:
        problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        keys = [key for key in problem["loc"] if isinstance(key, str) and key.isidentifier()]
        models = [t for t in self.types if isinstance(t, type) and issubclass(t, BaseModel)]
        if problem["type"] == "extra_forbidden" and models:
            hint = did_you_mean(keys[-1], models[0].model_fields)
            return f"'{self.name}' has no key '{keys[-1]}'; {hint}"
        name = f"{self.name}.{keys[0]}" if models and keys else self.name
        actual = problem["input"] if models else value
        return f"'{name}': {problem['msg'].removeprefix('Value error, ')} (got {actual!r:.80})"

    def format_type(self) -> str:
        types = [t for t in self.types if t is not NoneType]
        names = ["list" if _is_sequence_type(t) else getattr(t, "__name__", "any") for t in types]
        return " | ".join(map(str, self.choices or map(str.lower, names)))


@dataclass(frozen=True)
class Signature:
    options: dict[str, Option]
    injected: list[str]  # the parameters whose arguments the harness provides
    has_var_keyword: bool  # the function has **options


def read_signature(
    function: Callable[..., Any], positional_count: int = 0, injectable: Collection[str] = ()
) -> Signature:
    """Split the parameters after the first `positional_count` into options and injected."""
    parameters = list(get_signature(function).parameters.values())
    if sum(p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters) < positional_count:
        raise BadInput(f"the function must take {positional_count} positional arguments")
    options, injected = {}, []
    for parameter in parameters[positional_count:]:
        name, default = parameter.name, parameter.default
        # `dataset="cifar10"` is an ordinary option, but `norm="linf"` must follow the cell.
        if name in injectable and (default is REQUIRED or name == "norm"):
            injected.append(name)
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            options[name] = Option(name, resolve_parameter_type(function, parameter), default)
    return Signature(options, injected, any(p.kind is p.VAR_KEYWORD for p in parameters))


def _is_sequence_type(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) in (list, tuple, set, frozenset, Sequence)


def _flatten_union(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _flatten_union(get_args(annotation)[0])
    if get_origin(annotation) in (typing.Union, UnionType):
        return [member for argument in get_args(annotation) for member in _flatten_union(argument)]
    return [annotation]


def _parse_fractions(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _parse_fractions(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_fractions(item) for item in value]
    if isinstance(value, str) and (match := _FRACTION.fullmatch(value)) and float(match[2]):
        return float(match[1]) / float(match[2])
    return value + 0 if has_source_text(value) else value


def _convert_numbers(value: Any) -> Any:
    """Replace a number, or those in a sequence, with its text."""
    if is_array(value) or isinstance(value, list | tuple | range):
        return [_convert_numbers(item) for item in to_built_in(value)]
    return to_text(value) if isinstance(value, int | float) and type(value) is not bool else value


def one_or_more(value: Any) -> Any:
    """Wrap a scalar in a list; return a list or tuple unchanged.

    An option of type `Annotated[list[int], BeforeValidator(one_or_more)]` accepts 3 for [3].
    """
    if is_array(value) or isinstance(value, range):
        return list(to_built_in(value))
    return value if isinstance(value, list | tuple) else [value]


def to_list(value: Any) -> list[Any]:
    """Like `one_or_more`, but None, as in an absent key, gives an empty list."""
    return [] if value is None else list(one_or_more(value))
