"""The `coco` dataset, on exports that users have."""

import json

import numpy as np
import pytest
from PIL import Image

from harness import BadInput
from harness_detection2d.coco import coco
from support.coco import write_coco

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 6)
IMAGE = {"id": "a", "file_name": "a.png", "height": 4, "width": 6}
ANNOTATION = {"image_id": "a", "category_id": 1000, "bbox": [1, 0.5, 3, 2]}
CATEGORIES = [{"id": 1000, "name": "dog"}, {"id": 0, "name": "dog"}, {"id": 5, "name": "cat"}]


@pytest.fixture
def write_export(tmp_path):
    def write_files(orientation=1, **changes):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
        content = {"images": [IMAGE], "annotations": [ANNOTATION], "categories": CATEGORIES}
        (path := tmp_path / "export.json").write_text(json.dumps(content | changes))
        return path

    return write_files


def test_an_export_with_sparse_ids_a_crowd_and_an_empty_grayscale_image(write_export):
    crowd = ANNOTATION | {"category_id": 5, "iscrowd": 1, "area": 2.5}
    path = write_export(images=[IMAGE | {"id": "b"}, IMAGE], annotations=[ANNOTATION, crowd])
    dataset = coco(annotations=path)
    (pixels, objects), (_, empty) = map(dataset.test.read, range(2))
    assert (dataset.classes, dataset.test.ids, dataset.train) == (["cat", "dog"], ["a", "b"], None)
    assert pixels.shape == (3, 4, 6) and (pixels == PIXELS).all() and empty["boxes"].shape == (0, 4)
    actual = [objects[key].tolist() for key in ("boxes", "labels", "iscrowd", "area")]
    assert actual == [[[1, 0.5, 4, 2.5]] * 2, [1, 0], [False, True], [6, 2.5]]
    assert coco(annotations=path, classes=["dog"]).test.read(0).truth["labels"].tolist() == [0]


def test_the_train_split_is_mapped_by_name(tmp_path):
    write_coco(tmp_path)
    expected = coco(root=tmp_path).train().read(0).truth["labels"].tolist()
    path = tmp_path / "annotations/instances_train2017.json"
    path.write_text(path.read_text().replace('id": 90', 'id": 1'))
    assert (
        2 in expected and coco(root=tmp_path).train().read(0).truth["labels"].tolist() == expected
    )


@pytest.mark.parametrize(
    ("orientation", "size", "exif", "turns"),
    [
        (6, (6, 4), "auto", -1),
        (6, (4, 6), "auto", 0),
        (3, (4, 6), "apply", 2),
        (3, (4, 6), "ignore", 0),
    ],
)
def test_exif_rotation_follows_the_annotation(write_export, orientation, size, exif, turns):
    path = write_export(orientation, images=[IMAGE | {"height": size[0], "width": size[1]}])
    pixels = coco(annotations=path, exif=exif).test.read(0).inputs
    assert np.array_equal(pixels[0], np.rot90(PIXELS, turns))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"orientation": 3}, "EXIF orientation 3; set 'exif'"),
        ({"images": [IMAGE | {"width": 12}]}, "is 6 x 4 pixels, but is annotated as 12 x 4"),
        ({"images": [IMAGE | {"file_name": "b.png"}]}, "b.png does not exist"),
        ({"images": [IMAGE, IMAGE]}, "image id 'a' 2 times"),
        ({"categories": None}, "not a COCO file: categories"),
        ({"annotations": [ANNOTATION | {"bbox": [0, 0, -1, 1]}]}, r"annotations\.0\.bbox\.2"),
        ({"annotations": [ANNOTATION | {"category_id": 6}]}, "unknown category_id 6"),
        ({"annotations": [ANNOTATION | {"image_id": 6}]}, "unknown image_id 6"),
        (
            {"annotations": [ANNOTATION, ANNOTATION | {"category_id": 0}]},
            "2 categories named 'dog'",
        ),
    ],
)
def test_a_bad_export_is_rejected_with_its_cause(write_export, changes, message):
    with pytest.raises(BadInput, match=message):
        coco(annotations=write_export(**changes)).test.read(0)


def test_bad_options_are_rejected(write_export, tmp_path):
    for options, message in [
        ({}, "set 'root'"),
        ({"root": tmp_path}, "instances_val2017.json does not exist"),
        ({"annotations": write_export(), "images": tmp_path / "x"}, "image directory"),
        ({"annotations": write_export(), "classes": ["dogs"]}, "did you mean 'dog'"),
    ]:
        with pytest.raises(BadInput, match=message):
            coco(**options)


def test_real_coco_has_its_published_classes(data_directory):
    dataset = coco(root=data_directory / "coco")
    assert len(dataset.classes) == 80 and dataset.classes[11] == "stop sign"
    assert sum(len(dataset.test.read(index).truth["labels"]) for index in range(20)) == 140
