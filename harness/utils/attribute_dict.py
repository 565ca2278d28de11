"""A dict whose keys are also attributes."""

from typing import Any


class AttributeDict(dict[Any, Any]):
    """Serves a constructor that expects an `argparse.Namespace` or an `EasyDict`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the mapping in the grid has no key '{name}'")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def add_attribute_access(value: Any) -> Any:
    """Convert every plain dict in `value`, at any depth."""
    if type(value) is dict:
        return AttributeDict({key: add_attribute_access(item) for key, item in value.items()})
    return list(map(add_attribute_access, value)) if type(value) is list else value
