"""Reads a grid into entries: the components that it names, with their unvalidated options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.config.documents import GridDocument
from harness.config.options import to_list
from harness.config.scalars import to_text
from harness.config.yaml_loader import LocatedDict, add_locations, read_yaml_file
from harness.errors import BadInput

ENTRY_KINDS = ("dataset", "model", "defense", "attack", "certifier", "metric")
FILTER_KINDS = ("dataset", "model", "defense")  # the keys of `only`
GridSource = str | Path | Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Submission:
    directory: Path
    author: str
    paper: str


@dataclass(frozen=True, eq=False)
class Entry:
    kind: str
    use: Any
    options: LocatedDict
    label: str | None = None
    only: Mapping[str, list[str]] = field(default_factory=dict)
    submission: Submission | None = None

    @property
    def name(self) -> str:
        """The label, without the values of swept options."""
        return self.label or str(self.use).rpartition(":")[2].strip()

    @property
    def location(self) -> str:
        return self.options.location


@dataclass(frozen=True)
class Grid:
    name: str
    directory: Path
    seeds: list[int]
    train: LocatedDict
    entries: dict[str, list[Entry]]  # by kind
    requirements: list[tuple[Any, str]]  # each raw value, with its source location


def read_grid(source: GridSource) -> Grid:
    if isinstance(source, Mapping):
        root, stem, directory = add_locations(source, "grid"), "grid", Path.cwd()
    else:
        path = Path(source).expanduser()
        root, stem, directory = read_yaml_file(source), path.stem, path.absolute().parent
    if not isinstance(root, LocatedDict):
        raise BadInput(f"{stem}: a grid is a mapping with at least 'datasets' and 'models'")
    train = root.get("train") or LocatedDict(root.location)
    root.update(name=to_text(root.get("name") or stem), train=train)
    document = GridDocument.parse_mapping(root, "a grid")
    entries = {kind: read_entries(root, kind) for kind in ENTRY_KINDS}
    entries["defense"] = entries["defense"] or [read_entry("defense", "none", "the default")]
    requirements = _locate_items(root, "require")
    return Grid(document.name, directory, document.seeds, train, entries, requirements)


def read_entries(root: LocatedDict, kind: str) -> list[Entry]:
    return [read_entry(kind, item, location) for item, location in _locate_items(root, f"{kind}s")]


def _locate_items(root: LocatedDict, key: str) -> list[tuple[Any, str]]:
    items = to_list(root.get(key))
    locations = root.item_locations.get(key) or [root.locate_key(key)] * len(items)
    return list(zip(items, locations, strict=True))


def read_entry(kind: str, item: Any, location: str) -> Entry:
    """`item` is a name, a Python object, or a mapping with `use` and options."""
    if item is None or isinstance(item, int | float | list):
        raise BadInput(f"{location}: each {kind} is a name, or a mapping with 'use'")
    if not isinstance(item, LocatedDict):
        return Entry(kind, item, LocatedDict(location))
    if item.get("use") is None:
        raise BadInput(f"{location}: this {kind} needs 'use: NAME'; it has {', '.join(item)}")
    options = LocatedDict(item.location)
    for key in item:
        options.copy_item(item, key)
    use, label = options.pop("use"), options.pop("label", None)
    if isinstance(use, int | float | list | dict):
        raise BadInput(f"{item.locate_key('use')}: 'use' takes one name, not {use!r}")
    if not isinstance(only := options.pop("only", LocatedDict(location)), LocatedDict):
        raise BadInput(f"{item.locate_key('only')}: 'only' is a mapping, as in {{model: [mine]}}")
    only.reject_unknown_keys(set(FILTER_KINDS) - {kind}, "'only'")
    labels = {key: list(map(to_text, to_list(names))) for key, names in only.items()}
    return Entry(kind, use, options, None if label is None else to_text(label).strip(), labels)
