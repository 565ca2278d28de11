"""The `detection3d` task, end to end."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness import BadInput, Dataset, Sample, Split, features_of, holding, random_like
from harness.data.subset import select_subset
from harness.models.feature_hooks import attach_taps
from harness.models.model import Model
from harness_stereo.data.kitti_object import kitti_object
from harness_stereo.data.synthetic_street import street
from harness_stereo.detection import objects as o
from harness_stereo.detection.cli import score_directories
from harness_stereo.detection.task import detection3d
from harness_stereo.rcnn.alignment import Aligner
from harness_stereo.rcnn.component import stereo_rcnn
from harness_stereo.rcnn.solver import Calibration
from harness_stereo.rcnn.targets import create_cars
from support.helpers import get_value, select_rows
from support.skip_policy import SLOW

TASK = detection3d()
TINY = {"use": "street-scenes", "task": "detection3d", "scale": 0.2, "test": 2, "train": 2}
LIGHT = {"use": "stereo-rcnn", "backbone": "light", "short_side": 75}


def render_batch(count, scale=0.2):
    return next(
        select_subset(street(task="detection3d", scale=scale).test, "").read_batches(
            count, torch.device("cpu")
        )
    )


def create_light_network():
    model = stereo_rcnn(backbone="light", short_side=75)
    attach_taps(model.network, model.taps)
    return model.network.eval()


def test_rendered_labels_and_views_agree_with_dense_alignment():
    batch, errors = render_batch(3, 0.5), []
    for views, rows, cameras in zip(batch.inputs, *list(batch.truth.values())[:2], strict=True):
        aligner = Aligner(views, 1, Calibration.from_cameras(cameras.numpy()))
        for car in o.as_objects(rows):
            if car[o.OCCLUSION] == car[o.TRUNCATION] == 0:
                pose, size = car[o.X : o.SCORE], car[[o.WIDTH, o.HEIGHT, o.LENGTH]]
                depth = aligner.find_depth(car[o.BOX], car[[o.LEFT, o.RIGHT]], pose, size)
                errors.append(abs(depth / car[o.Z] - 1))
    assert len(errors) > 3 and max(errors) < 0.03


def test_flip_mirrors_the_boxes_and_swaps_the_views(monkeypatch):
    batch = render_batch(1, 0.5)
    monkeypatch.setattr(torch, "rand", torch.zeros)
    flipped = TASK.augmentations["flip"](batch)
    assert flipped.inputs[0, 0].equal(batch.inputs[0, 1].flip(-1))
    before, after = (
        create_cars(
            o.as_objects(b.truth["objects"]), b.truth["cameras"][0].numpy(), (188, 621), "cpu"
        )
        for b in (batch, flipped)
    )
    expected = before.pairs.flip(1)[..., [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
    assert len(expected) > 2
    torch.testing.assert_close(after.pairs, expected + torch.tensor([620, 0, 620, 0]))
    torch.testing.assert_close(after.shapes, before.shapes * torch.tensor([1, 1, 1, 1, -1]))


def test_loss_is_deterministic_per_frame_and_keeps_batch_norm_statistics():
    batch, net = render_batch(3), create_light_network()
    batch.truth["objects"][2] = []
    state = copy.deepcopy(net.state_dict())
    batched = TASK.output(net, batch.inputs, batch.truth)
    assert batched.equal(TASK.output(net, batch.inputs, batch.truth))
    frames = [batch.take(slice(n, n + 1)) for n in range(3)]
    torch.testing.assert_close(
        torch.cat([TASK.output(net, frame.inputs, frame.truth) for frame in frames]), batched
    )
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)


def test_the_authors_batch_norm_stays_frozen_in_training():
    with torch.device("meta"):
        net = stereo_rcnn().network.train()
    assert not any(m.training for m in net.modules() if isinstance(m, nn.BatchNorm2d))


def test_holding_reuses_the_regions_of_the_first_pass():
    batch, net, outputs = render_batch(1), create_light_network(), []
    net.RCNN_top.register_forward_hook(lambda *call: outputs.append(call[2]))

    def run_network(inputs):
        features_of(net, lambda: TASK.output(net, inputs, batch.truth))

    perturbed = batch.inputs + 0.02 * torch.randn_like(batch.inputs)
    with holding(net):
        run_network(batch.inputs), run_network(perturbed)
    run_network(perturbed)
    assert (outputs[1] - outputs[0]).norm() < 0.5 * (outputs[2] - outputs[0]).norm()


def test_resizing_samples_the_same_positions_as_opencv():
    ramp = torch.arange(1224.0).expand(1, 3, 370, -1) / 255
    views, scale = stereo_rcnn(backbone="light", short_side=600).network.preprocess_images(ramp)
    assert views.shape[2:] == (600, 1985)
    expected = ((torch.arange(1985) + 0.5) / scale - 0.5).clamp(0, 1223) - 102.9801
    torch.testing.assert_close(views[0, 0, 0], expected)


def test_the_authors_checkpoint_layout_loads_with_its_loss_weights(project):
    state, loss_weights = create_light_network().state_dict(), []
    state.pop("uncert")
    saved = {"epoch": 13, "model": state, "optimizer": {"param_groups": []}}
    torch.save(saved | {"uncert": torch.arange(6.0)}, "authors.pth")
    torch.save(state, "bare.pth")

    def record_weights(model):
        loss_weights.append(model.uncert.tolist())
        return model

    models = [LIGHT | {"weights": ["authors.pth", "bare.pth"]}]
    project.run(datasets=[TINY], models=models, defenses=[record_weights], dry_run=True)
    assert loss_weights == [[0, 1, 2, 3, 4, 5], [-1] * 6]


@pytest.mark.parametrize(
    "defense",
    [
        {
            "use": "smoothstereo-v2",
            "activation": "gelu",
            "attack": {"use": "smoothstereo", "steps": 1},
        },
        pytest.param("bit-depth", marks=SLOW),
        pytest.param({"use": "adversarial-training", "attack": "fgsm", "eps": 0.01}, marks=SLOW),
    ],
)
def test_generic_attacks_and_defenses_work_on_a_detector(project, defense):
    attacks = [
        {"use": "pgd", "eps": 0.01, "steps": 1, "views": "left"},
        {"use": "smoothstereo", "eps": 0.01, "steps": 1},
    ]
    recipe = {"epochs": 1, "batch_size": 2, "augment": "flip"}
    rows = project.run(
        datasets=[TINY | {"test": 1, "pictures": False}],
        models=[LIGHT | {"train": recipe}],
        train=recipe,
        defenses=[defense],
        attacks=attacks,
        metrics=["missed-cars", "perturbation-size", {"use": "latency", "repeats": 1, "warmup": 0}],
    )
    assert set(rows["error"]) == {""}
    sizes = select_rows(rows, metric="perturbation-size").query("attack != 'none'")["value"]
    assert list(sizes) == pytest.approx([0.01] * 2, rel=1e-3)


def test_it_runs_clean_and_attacked_on_real_frames(project, data_directory):
    rows = project.run(
        datasets=[
            {"use": "kitti-object", "root": data_directory / "kitti_object", "pictures": False}
        ],
        models=[lambda: Model(create_light_network())],
        attacks=[{"use": "fgsm", "eps": "2/255"}],
        metrics=[{"use": "ap-3d", "difficulty": "moderate", "points": 40}, "missed-cars"],
    )
    assert set(rows["status"]) == {"ok"} and set(rows["n"]) == {5}
    assert "too few objects for AP (10)" in (project.output_directory / "report.md").read_text()


def test_error_names_a_frames_missing_file(data_directory, tmp_path):
    shutil.copytree(data_directory / "kitti_object", tmp_path / "k", copy_function=shutil.copyfile)
    (tmp_path / "k/training/image_3").chmod(0o755)
    (tmp_path / "k/training/image_3/000050.png").unlink()
    with pytest.raises(BadInput, match=r"image_3.000050\.png is missing"):
        kitti_object(root=tmp_path / "k")
    assert kitti_object(root=tmp_path / "k", test_scenes=[0, 1]).test.ids == ["000000", "000001"]


class Oracle(nn.Module):
    """Returns the labels of the frame index in pixel 0, plus noise scaled by pixel 1."""

    def __init__(self, labels, is_random=False):
        super().__init__()
        self.labels, self.is_random = labels, is_random

    def forward(self, left, right, *, cameras, objects=None):
        noise_scales = left[:, 0, 0, 1]
        if objects is not None:
            return noise_scales
        noise_scales = noise_scales + (1e-6 * random_like(noise_scales) if self.is_random else 0)
        frames = (left[:, 0, 0, 0] * 255).round().int().remainder(30).tolist()
        return [
            self.detect_objects(*frame) for frame in zip(frames, noise_scales.tolist(), strict=True)
        ]

    def detect_objects(self, frame, noise_scale):
        rows = torch.tensor(self.labels[frame], dtype=torch.float32)
        noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(frame))
        rows = rows + noise_scale * noise * torch.tensor([0] * 4 + [30] * 4 + [0] * 3 + [1] * 5)
        fields = rows[:, o.BOX], rows[:, o.SIZE], rows[:, o.LOCATION], *rows[:, o.ROTATION :].T
        names = "boxes", "dimensions", "locations", "rotations", "scores"
        return dict(zip(names, fields, strict=True))


@pytest.fixture(scope="module")
def labeled_scenes():
    ground_truths = [street(task="detection3d", scale=0.2).test.read(n).truth for n in range(30)]
    for ground_truth in ground_truths:  # rescale the boxes to KITTI's resolution
        rows = o.as_objects(ground_truth["objects"])
        rows[:, o.BOX] *= 5
        ground_truth |= {"objects": rows.tolist(), "scale": 1.0}

    def read_sample(n):
        return Sample(np.tile(np.uint8([n, 25]), (2, 3, 1, 1)), ground_truths[n])

    dataset = Dataset("detection3d", Split([f"{n:06}" for n in range(30)], read_sample))
    return dataset, [ground_truth["objects"] for ground_truth in ground_truths]


def increase_noise(target, inputs, eps):
    return inputs + eps * torch.tensor([0, 1])


def test_metrics_equal_the_scorer_on_the_exported_files(project, labeled_scenes):
    dataset, labels = labeled_scenes
    moderate = {"difficulty": "moderate"}
    rows = project.run(
        datasets=[{"use": dataset, "label": "d"}],
        models=[Oracle(labels)],
        attacks=[{"use": increase_noise, "label": "up", "eps": 0.1}],
        metrics=[
            *({"use": name} | moderate for name in ("ap-2d", "aos", "ap-bv", "ap-3d")),
            *("kitti-results", {"use": "missed-cars", "score": -9, "iou": 0.01}),
            *({"use": name, "score": -9} for name in ("car-depth-error", "phantom-cars")),
        ],
        batch_size=7,
    )
    for frame, objects in enumerate(labels):
        lines = [" ".join(["Car", *map(str, row[1:15])]) for row in objects]
        project.write(f"labels/{frame:06}.txt", "\n".join(lines))
    exported = project.output_directory / "kitti-results/d/Oracle/none/seed0"
    for attack, directory in (
        ("none", "clean"),
        ("up", "up_linf_0.1"),
        ("worst-case", "up_linf_0.1"),
    ):
        scores = score_directories(project.directory / "labels", exported / directory)["Car"]
        for name, measure in {"ap-2d": "2d", "aos": "aos", "ap-bv": "bev", "ap-3d": "3d"}.items():
            for points in (11, 40):
                [row] = select_rows(
                    rows, metric=f"{name}-moderate-r{points}", attack=attack
                ).itertuples()
                assert row.value == pytest.approx(scores[measure]["moderate"][f"R{points}"])
                assert 0 <= row.ci_low < row.value <= row.ci_high <= 100 and not row.caveat
    assert get_value(rows, "missed-cars", attack="none") < 0.1
    assert get_value(rows, "phantom-cars", attack="up") > get_value(
        rows, "phantom-cars", attack="none"
    )
    mean_of_normal = 25 / 255 * (2 / np.pi) ** 0.5
    assert get_value(rows, "car-depth-error", attack="none") == pytest.approx(
        mean_of_normal, rel=0.25
    )


def test_monte_carlo_samples_of_a_random_detector_are_pooled(project, labeled_scenes):
    dataset, labels = labeled_scenes
    rows = project.run(
        datasets=[{"use": dataset}],
        models=[
            {"use": Oracle(labels, is_random), "label": str(is_random)}
            for is_random in (False, True)
        ],
        metrics=[{"use": "ap-2d", "difficulty": "hard", "points": 40}],
    )
    assert rows["value"][1] == pytest.approx(rows["value"][0], abs=2.5)


def test_error_names_a_missing_output_field(project):
    class Incomplete(nn.Module):
        def forward(self, left, right, cameras):
            return [{"boxes": torch.zeros(0, 4)}]

    with pytest.raises(harness.BadInput, match="are missing 'dimensions'"):
        project.run(datasets=[TINY], models=[Incomplete()])
