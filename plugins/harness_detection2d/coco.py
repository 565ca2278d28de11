"""The `coco` dataset: an annotation file in COCO's format, and a directory of images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from PIL import ExifTags, ImageOps
from pydantic import BeforeValidator

from harness import BadInput, Dataset, Sample, Split, did_you_mean, one_or_more, read_image
from harness_detection2d.annotations import (
    Annotation,
    AnnotationFile,
    Id,
    ImageEntry,
    list_class_names,
    read_annotation_file,
)
from harness_detection2d.task import TASK

Exif = Literal["auto", "apply", "ignore"]
_ROTATED_OR_MIRRORED, _TRANSPOSED = range(2, 9), range(5, 9)  # EXIF orientations


def coco(
    *,
    root: Path | None = None,
    split: str = "val2017",
    train_split: str = "train2017",
    annotations: Path | None = None,
    images: Path | None = None,
    train_annotations: Path | None = None,
    train_images: Path | None = None,
    classes: Annotated[Sequence[str], BeforeValidator(one_or_more)] = (),
    exif: Exif = "auto",
) -> Dataset:
    """COCO in `root`, with annotations/instances_SPLIT.json and SPLIT/, or your own export.

    For an export, set the file `annotations`, and `images` unless they are in its directory.
    Labels are indices into the categories in order of id, or into `classes`, which selects some by
    name. `exif` says whether boxes refer to the image after its EXIF rotation; `auto` decides by
    the annotated size, and rejects an image whose size cannot tell.
    """
    if root and not annotations:
        annotations, images = _get_annotation_path(root, split), images or root / split
    if not annotations:
        raise BadInput("set 'root' to COCO's directory, or 'annotations' to a COCO JSON file")
    if root and not train_annotations and _get_annotation_path(root, train_split).is_file():
        train_annotations = _get_annotation_path(root, train_split)
        train_images = train_images or root / train_split
    content = read_annotation_file(annotations)
    valid_names = list_class_names(content, annotations)
    for name in classes:
        if name not in valid_names:
            raise BadInput(f"'classes': no category '{name}'; {did_you_mean(name, valid_names)}")
    names = list(dict.fromkeys(classes)) or valid_names

    def create_train_split() -> Split:
        assert train_annotations
        train = read_annotation_file(train_annotations)
        if missing := sorted(set(names) - set(list_class_names(train, train_annotations))):
            raise BadInput(f"{train_annotations} has no category '{missing[0]}'; set 'classes'")
        return _create_split(train, train_annotations, train_images, names, exif)

    test = _create_split(content, annotations, images, names, exif)
    return Dataset(TASK, test, create_train_split if train_annotations else None, names)


def _get_annotation_path(root: Path, split: str) -> Path:
    return root / "annotations" / f"instances_{split}.json"


def _create_split(
    content: AnnotationFile, path: Path, directory: Path | None, names: list[str], exif: Exif
) -> Split:
    if not (directory := directory or path.parent).is_dir():
        raise BadInput(f"the image directory {directory} does not exist")
    labels = {c.id: names.index(c.name) for c in content.categories if c.name in names}
    by_image: dict[Id, list[Annotation]] = defaultdict(list)
    for annotation in content.annotations:
        if annotation.category_id in labels:
            by_image[annotation.image_id].append(annotation)
    entries = content.images
    paths = [directory / entry.file_name.replace("\\", "/") for entry in entries]

    def read_sample(index: int) -> Sample:
        rows = by_image.get(entries[index].id, [])
        boxes = np.array([row.bbox for row in rows], float).reshape(-1, 4)
        areas = [row.bbox[2] * row.bbox[3] if row.area is None else row.area for row in rows]
        boxes[:, 2:] += boxes[:, :2]
        objects = {
            "boxes": boxes,
            "labels": np.array([labels[row.category_id] for row in rows], np.int64),
            "names": [names[labels[row.category_id]] for row in rows],
            "iscrowd": np.array([bool(row.iscrowd) for row in rows], bool),
            "area": np.array(areas, float),
            "image_id": index,  # it has the order of the file's ids, which may be strings
        }
        return Sample(_read_pixels(paths[index], entries[index], exif), objects)

    shapes = [(entry.height or 0, entry.width or 0) for entry in entries]
    ids = [str(entry.id) for entry in entries]
    return Split(ids, read_sample, [path, *paths], is_thread_safe=True, shapes=shapes)


def _read_pixels(path: Path, entry: ImageEntry, exif: Exif) -> Any:
    if not path.is_file():
        raise BadInput(f"{path} does not exist; set 'images' to the directory of its 'file_name'")
    image = read_image(path, "RGB")
    size = (entry.width, entry.height) if entry.width and entry.height else None
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in _ROTATED_OR_MIRRORED and exif != "ignore":
        if exif == "auto" and not (size and size[0] != size[1] and orientation in _TRANSPOSED):
            raise BadInput(
                f"{path} has the EXIF orientation {orientation}; set 'exif' to 'apply' if its "
                "boxes were drawn on the rotated image, and otherwise to 'ignore'"
            )
        if exif == "apply" or image.size != size:
            image = ImageOps.exif_transpose(image)
    if size and image.size != size:
        raise BadInput(
            f"{path} is {image.width} x {image.height} pixels, but is annotated as "
            f"{size[0]} x {size[1]}, so its boxes would be misplaced"
        )
    return np.asarray(image).transpose(2, 0, 1)
