"""The readers of CIFAR-10-C and ImageNet-C, on small files in the released layouts."""

import numpy as np
import pytest
import torch
from PIL import Image

from harness import BadInput
from harness_corruptions import released
from support.corruptions import call_corruption
from support.helpers import select_rows

ENTRY = {"use": "cifar10-c", "root": "c", "name": "fog"}
FILE_NAME = "ILSVRC2012_val_00000007.JPEG"


@pytest.fixture
def arrays(project):
    """Severity 2 has the clean images, and the others have random ones."""
    images = np.random.default_rng(1).integers(256, size=(5, 40, 4, 4, 3), dtype=np.uint8)
    images[1] = project.images
    (project.directory / "c").mkdir()
    np.save("c/fog.npy", images.reshape(200, 4, 4, 3))
    np.save("c/labels.npy", np.tile(project.labels, 5).astype(np.uint8))
    return images


def test_sampled_ids_select_their_rows_and_a_changed_file_is_read_again(project, arrays):
    sections = {"attacks": [ENTRY | {"eps": [2, 5]}]}
    sections["datasets"] = [{"use": "arrays", "path": "data.npz", "sample": 15}]
    rows = select_rows(project.run(**sections), attack="fog", metric="accuracy")
    lines = (project.output_directory / "samples.csv").read_text().splitlines()[1:16]
    ids = [int(line.split(",")[9]) for line in lines]
    inputs = torch.from_numpy(arrays[[1, 4]][:, ids]).permute(0, 1, 4, 2, 3) / 255
    expected = [np.mean(project.model(x).argmax(1).numpy() == project.labels[ids]) for x in inputs]
    assert sorted(ids) != list(range(15)) and rows["value"][:2].tolist() == pytest.approx(expected)
    assert set(rows["norm"]) == {"released-corruption"}
    assert "released layout of CIFAR-10-C" in (project.output_directory / "report.md").read_text()
    np.save("c/snow.npy", arrays)
    assert set(project.run(dry_run=True, **sections)["status"]) == {"done"}
    np.save("c/fog.npy", arrays[::-1].reshape(200, 4, 4, 3))
    assert "done" not in project.run(dry_run=True, **sections)["status"][1:].tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("fog", None, r"fog\.npy is missing"),
        ("fog", np.array([{}]), r"not a \.npy file of numbers"),
        ("fog", np.zeros((200, 4, 4, 3)), "expected uint8"),
        ("labels", np.zeros(199, np.uint8), r"expected \(5 \* N,\)"),
    ],
)
def test_bad_arrays_stop_the_plan(project, arrays, name, content, message):
    (path := project.directory / f"c/{name}.npy").unlink()
    if content is not None:
        np.save(path, content)
    with pytest.raises(BadInput, match=message):
        project.run(attacks=[ENTRY], dry_run=True)


@pytest.mark.parametrize(
    ("sample_id", "label_offset", "size", "message"),
    [("0", 1, 4, "has the label"), ("40", 0, 4, "not an index below 40"), ("0", 0, 8, "shape")],
)
def test_another_dataset_is_rejected(project, arrays, sample_id, label_offset, size, message):
    inputs, truth = torch.zeros(1, 3, size, size), torch.tensor(project.labels[:1] + label_offset)
    options = {"root": project.directory / "c", "name": "fog"}
    with pytest.raises(BadInput, match=message):
        call_corruption(released.cifar10_c, inputs, 1, truth, [sample_id], **options)


@pytest.mark.parametrize("parent", ["", "weather"])
def test_imagenet_files_are_found_by_name_and_class(tmp_path, parent):
    def read_sample(sample_id, label, name="fog"):
        arguments = torch.zeros(1, 3, 8, 8), 3, torch.tensor([label]), [sample_id]
        return call_corruption(released.imagenet_c, *arguments, root=tmp_path, name=name)

    def compute_key():
        return released.imagenet_c.harness_traits.checked("", {"root": tmp_path, "name": "fog"})

    for severity in 2, 3:
        (directory := tmp_path / parent / f"fog/{severity}/n01443537").mkdir(parents=True)
        Image.new("L", (8, 8), 10 * severity).save(directory / FILE_NAME)
    with pytest.raises(BadInput, match="1 class directories; expected 1000"):
        read_sample(FILE_NAME, 1)
    for number in 1440764, *range(2_000_000, 2_000_998):
        directory.with_name(f"n{number:08}").mkdir()
    for sample_id in FILE_NAME, f"n01443537/{FILE_NAME}":
        assert read_sample(sample_id, 1).equal(torch.full((1, 3, 8, 8), 30) / 255)
    with pytest.raises(BadInput, match=r"label 0, but 1 \(n01443537\)"):
        read_sample(FILE_NAME, 0)
    with pytest.raises(BadInput, match=r"has no other\.JPEG"):
        read_sample("other.png", 1)
    with pytest.raises(BadInput, match="0 directories named snow"):
        read_sample(FILE_NAME, 1, "snow")
    key = compute_key()
    Image.new("RGB", (8, 8)).save(directory / FILE_NAME)
    assert compute_key() != key
