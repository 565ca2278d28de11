"""Reads the labels of images that are not sorted into class directories."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from harness import BadInput
from harness_classification.datasets.class_names import read_text

_LABEL_COLUMNS = ("label", "class", "target", "category")


def read_label_file(path: Path, image_ids: Sequence[str]) -> list[str]:
    """Return the label of each of `image_ids`, which are sorted relative paths.

    A line is "FILE LABEL", or only a label if there is one line per image.
    """
    if "ilsvrc2012_validation_ground_truth" in path.name.lower():
        raise BadInput(
            f"{path} has ILSVRC ids, which are not the class indices of models; "
            "use a list of WordNet ids, such as LOC_val_solution.csv"
        )
    rows = _read_rows(path)
    if all(len(row) == 1 for row in rows):
        return _match_by_order([row[0] for row in rows], image_ids, path)
    ids_by_name = defaultdict(set)
    for image_id in image_ids:
        file = PurePosixPath(image_id)
        for name in (image_id, image_id.removesuffix(file.suffix), file.name, file.stem):
            ids_by_name[name].add(image_id)

    def find_images(name: str) -> set[str]:
        parts = PurePosixPath(name.replace("\\", "/")).parts
        names = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((ids_by_name[name] for name in names if name in ids_by_name), set())

    file_column = next((n for n, field in enumerate(rows[-1]) if find_images(field)), 0)
    rows = [[*row[file_column:][:1], *row[:file_column], *row[file_column + 1 :]] for row in rows]
    column, takes_first_word = 1, False
    if not find_images(rows[0][0]):
        header = [name.lower() for name in rows.pop(0)]
        named = [n for n, name in enumerate(header) if name in _LABEL_COLUMNS]
        if len(header) > 2 and len(named) != 1:
            raise BadInput(f"{path}: expected one column named 'label' among {', '.join(header)}")
        column = named[0] if named else 1
        takes_first_word = "predictionstring" in header  # ImageNet's: an id, then its box
    labels: dict[str, str] = {}
    for row in rows:
        if len(matches := find_images(row[0])) != 1:
            raise BadInput(f"{path}: '{row[0]}' matches {len(matches)} images, expected 1")
        if len(row) <= column or not row[column]:
            raise BadInput(f"{path}: '{row[0]}' has no label")
        label = row[column].split()[0] if takes_first_word else row[column]
        if labels.setdefault(min(matches), label) != label:
            raise BadInput(f"{path}: '{row[0]}' has two different labels")
    if missing := [image_id for image_id in image_ids if image_id not in labels]:
        raise BadInput(f"{path} has no label for {len(missing)} images, such as {missing[0]}")
    return [labels[image_id] for image_id in image_ids]


def _read_rows(path: Path) -> list[list[str]]:
    lines = [line.lstrip(" ") for line in read_text(path).splitlines(True) if line.strip()]
    if not lines:
        raise BadInput(f"{path} is empty")
    delimiter = next((char for char in "\t,;" if char in lines[0].strip()), " ")
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    stripped = [[field.strip() for field in row if field or delimiter != " "] for row in rows]
    if delimiter == " ":  # "a.png sea lion" has one label, but numbers after it are a box
        return [[row[0], " ".join(row[1:])] if _has_words(row[2:]) else row for row in stripped]
    return [row for row in stripped if any(row)]


def _has_words(fields: list[str]) -> bool:
    return any(char.isalpha() for field in fields for char in field)


def _match_by_order(labels: list[str], image_ids: Sequence[str], path: Path) -> list[str]:
    if len(labels) != len(image_ids):
        raise BadInput(f"{path} has {len(labels)} labels, but there are {len(image_ids)} images")
    if len(set(map(len, image_ids))) > 1:  # 10.png sorts before 2.png
        raise BadInput(
            f"{path} has no file names, and those of the images differ in length, so their order "
            "is ambiguous; write 'FILE LABEL' on each line"
        )
    return labels
