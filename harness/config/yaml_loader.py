"""Loads YAML, within size limits, into built-in types and mappings that record source locations."""

from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean
from ruamel.yaml.scalarint import ScalarInt

from harness.config.scalars import add_source_text, has_source_text, is_array, to_built_in, to_text
from harness.errors import BadInput, did_you_mean

MAX_BYTES = 200_000
MAX_DEPTH = 20
MAX_VALUES = 200_000  # after aliases are expanded


class LocatedDict(dict[str, Any]):
    """A mapping with the source location ("file:line") of itself, its keys and their list items."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.key_locations: dict[str, str] = {}
        self.item_locations: dict[str, list[str]] = {}

    def locate_key(self, key: str) -> str:
        return self.key_locations.get(key, self.location)

    def copy_item(self, source: "LocatedDict", key: str) -> None:
        self[key], self.key_locations[key] = source[key], source.locate_key(key)

    def reject_unknown_keys(self, names: Collection[str], owner: str) -> None:
        for key in self:
            if key not in names:
                hint = did_you_mean("eps" if key == "epsilon" else key, names)
                hint = "put a space after the colon" if ":" in key else hint
                raise BadInput(f"{self.locate_key(key)}: {owner} has no key '{key}'; {hint}")


class _Constructor(RoundTripConstructor):
    def construct_number(self, node: Any) -> Any:
        is_int = str(node.tag).endswith(":int")
        value = _convert_scalar(
            (self.construct_yaml_int if is_int else self.construct_yaml_float)(node)
        )
        return value if isinstance(value, str) else add_source_text(value, node.value)


for _kind in ("int", "float"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_kind}", _Constructor.construct_number)


def read_yaml_file(source: str | Path) -> Any:
    path, parser = Path(source).expanduser(), YAML()
    parser.Constructor = _Constructor
    parser.max_depth = 2 * MAX_DEPTH  # stops the parser early; `add_locations` has the exact limit
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path}: a grid file may have at most {MAX_BYTES:,} bytes")
        root = parser.load(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except MaxDepthExceededError:
        raise BadInput(f"{path}: nested more than {MAX_DEPTH} levels deep") from None
    except MarkedYAMLError as error:
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "got '{'" in problem:
            problem += "; put quotes around a path with ${VAR} or {seed}"
        if "\N{NO-BREAK SPACE}".encode() in path.read_bytes():
            problem += "; the file has non-breaking spaces, so replace them with ASCII spaces"
        raise BadInput(f"{path}:{error.problem_mark.line + 1}: {problem}") from error
    except (YAMLError, ValueError) as error:
        raise BadInput(f"{path}: not UTF-8 YAML: {' '.join(str(error).split())}") from error
    return add_locations(root, str(source))


def add_locations(root: Any, source: str) -> Any:
    """Copy `root` with each mapping as a `LocatedDict`. `source` is the default location."""
    value_counter = count(1)

    def locate_child(node: Any, key: Any, default: str) -> str:
        positions = getattr(getattr(node, "lc", None), "data", None) or {}
        return f"{source}:{positions[key][0] + 1}" if key in positions else default

    def convert_node(node: Any, location: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise BadInput(f"{location}: nested more than {MAX_DEPTH} levels deep")
        if next(value_counter) > MAX_VALUES:
            raise BadInput(f"{source}: more than {MAX_VALUES:,} values, aliases expanded")
        if isinstance(node, list):
            children = ((item, locate_child(node, i, location)) for i, item in enumerate(node))
            return [convert_node(*child, depth + 1) for child in children]
        if not isinstance(node, Mapping):
            return _convert_scalar(node)
        mapping = LocatedDict(location)
        for key, value in node.items():
            name = to_text(key).strip()
            line = mapping.key_locations[name] = locate_child(node, key, location)
            mapping[name] = convert_node(value, line, depth + 1)
            indices = range(len(value) if isinstance(value, list) else 0)
            mapping.item_locations[name] = [locate_child(value, index, line) for index in indices]
        return mapping

    return convert_node(root, source, 0)


def _convert_scalar(node: Any) -> Any:
    if has_source_text(node):
        return node
    node = node if is_array(node) else to_built_in(node)  # an array may be one option's value
    if isinstance(node, bool | ScalarBoolean):
        return bool(node)
    is_decimal_int = type(node) is ScalarInt
    if is_decimal_int and node._underscore and node._width:
        # 000001_10 is a sample id, though YAML would read the integer 110.
        digits, suffix_length = f"{node:0{node._width}}", node._underscore[0]
        return f"{digits[:-suffix_length]}_{digits[-suffix_length:]}"
    return next((kind(node) for kind in (int, float, str) if isinstance(node, kind)), node)
