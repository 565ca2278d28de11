"""The option `classes`: a list of names or numbers, a class count, or a file."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from harness import BadInput
from harness_classification.datasets.labels import MAX_CLASSES

type Classes = Sequence[str] | Annotated[int, Field(gt=0, le=MAX_CLASSES)] | Path


def read_class_names(classes: Classes) -> list[str]:
    if isinstance(classes, int):
        return [str(label) for label in range(classes)]
    if not isinstance(classes, Path):
        return list(classes)
    text = read_text(classes)
    if classes.suffix.lower() == ".json":
        names = _parse_json(text, classes)
    else:
        names = [line.strip() for line in text.strip().splitlines()]
    if not names or "" in names:
        raise BadInput(f"{classes} is empty or has a blank line; expected one class per line")
    return names


def read_text(path: Path) -> str:
    if not path.is_file():
        raise BadInput(f"no such file: {path}")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text: {error}") from error


def _parse_json(text: str, path: Path) -> list[str]:
    """A list of names, {index: name}, {index: [id, name]} or {name: index}."""
    try:
        value: Any = json.loads(text)
        if isinstance(value, dict):
            if all(isinstance(index, int) for index in value.values()):
                value = {index: name for name, index in value.items()}
            by_index = {int(index): name for index, name in value.items()}
            value = [by_index[index] for index in range(len(by_index))]
        if isinstance(value, list):
            return [" ".join(name) if isinstance(name, list) else str(name) for name in value]
    except (ValueError, KeyError, TypeError):
        pass
    raise BadInput(f"{path} is not a JSON list of classes, or a mapping with the indices 0 to N-1")


class ClassIndex:
    """Finds a class by its name, by its number ("07" is "7"), or by the first word of its name, as
    in "n01440764 tench". A name that several classes share is not found."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._indices: dict[str, int] = {}
        first_words = [next(iter(name.split()), name) for name in classes]
        for names in (first_words, list(map(_strip_zeros, classes)), classes):
            counts = Counter(names)
            self._indices |= {name: n for n, name in enumerate(names) if counts[name] == 1}

    def find(self, name: str) -> int | None:
        return self._indices.get(name, self._indices.get(_strip_zeros(name)))


def _strip_zeros(name: str) -> str:
    return str(int(name)) if name.isdecimal() else name
