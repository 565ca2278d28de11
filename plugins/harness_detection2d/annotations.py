"""Parses and validates a COCO annotation file."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, PositiveInt, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from harness import BadInput

Id = int | str
_Extent = Annotated[FiniteFloat, Field(ge=0)]


@dataclass(frozen=True, slots=True)
class ImageEntry:
    id: Id
    file_name: str
    height: PositiveInt | None = None
    width: PositiveInt | None = None


@dataclass(frozen=True, slots=True)
class Annotation:
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, _Extent, _Extent]  # left, top, width, height
    area: _Extent | None = None
    iscrowd: bool | None = None


@dataclass(frozen=True, slots=True)
class Category:
    id: Id
    name: str


@dataclass(frozen=True)
class AnnotationFile:
    images: list[ImageEntry]
    annotations: list[Annotation]
    categories: list[Category]


def read_annotation_file(path: Path) -> AnnotationFile:
    """Return the file with its images and categories in ascending order of id."""
    if not path.is_file():
        raise BadInput(f"the annotation file {path} does not exist")
    try:
        text = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        content = TypeAdapter(AnnotationFile).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "its content"
        raise BadInput(f"{path} is not a COCO file: {location}: {first['msg']}") from None
    _validate_ids(path, "image", content.images, (a.image_id for a in content.annotations))
    _validate_ids(
        path, "category", content.categories, (a.category_id for a in content.annotations)
    )
    for entries in content.images, content.categories:
        entries.sort(key=lambda entry: (isinstance(entry.id, str), entry.id))
    return content


def _validate_ids(path: Path, kind: str, entries: list[Any], references: Iterable[Id]) -> None:
    counts = Counter(entry.id for entry in entries)
    for key, count in counts.items():
        if count > 1:
            raise BadInput(f"{path} has the {kind} id {key!r} {count} times")
    for index, key in enumerate(references):
        if key not in counts:
            raise BadInput(f"{path}: annotation {index} has the unknown {kind}_id {key!r}")


def list_class_names(content: AnnotationFile, path: Path) -> list[str]:
    """Some exports repeat a class's name for a supercategory that has no annotations."""
    used_ids = {annotation.category_id for annotation in content.annotations}
    used_names = Counter(c.name for c in content.categories if c.id in used_ids)
    for name, count in used_names.items():
        if count > 1:
            raise BadInput(f"{path} has {count} categories named '{name}'; rename them")
    names = (c.name for c in content.categories if c.id in used_ids or c.name not in used_names)
    return list(dict.fromkeys(names))
