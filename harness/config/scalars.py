"""Numbers that keep their YAML source text, and NumPy or torch values as built-in types."""

from typing import Any


class _SourceInt(int):
    text: str


class _SourceFloat(float):
    text: str


def add_source_text(number: float, text: str) -> float:
    """Return `number`, for which `to_text` gives `text`, such as "1.10" or "007"."""
    if text == str(number):
        return number
    result = _SourceInt(number) if isinstance(number, int) else _SourceFloat(number)
    result.text = text
    return result


def has_source_text(value: Any) -> bool:
    return isinstance(value, _SourceInt | _SourceFloat)


def to_text(value: Any) -> str:
    return value.text if has_source_text(value) else str(value)


def is_array(value: Any) -> bool:
    """Whether it is a one-dimensional array, tensor or series."""
    return getattr(value, "ndim", None) == 1 and hasattr(value, "tolist")


def to_built_in(value: Any) -> Any:
    """Convert a scalar of NumPy or torch, or a one-dimensional array. Others are unchanged."""
    if is_array(value):
        return [to_built_in(item) for item in value]
    if getattr(value, "ndim", None) != 0 or not hasattr(value, "item"):
        return value
    return value.item()
