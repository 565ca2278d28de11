"""The disparity task from end to end, on a linear model whose worst case is known."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from harness import BadInput, Batch, Dataset, Sample, Split
from harness_stereo.disparity.task import disparity
from support.helpers import get_value, select_rows
from support.skip_policy import SLOW


class Linear(nn.Module):
    """Predicts 21 on gray views, and has a sensitivity of 30 (left view) and 10 (right)."""

    def __init__(self, wrap=lambda output: output):
        super().__init__()
        self.wrap = wrap

    def forward(self, left, right):
        return self.wrap(11 + (30 * left - 10 * right).mean(1))


def create_dataset_entry(*ground_truths):
    def read_sample(index):
        expected = (
            ground_truths[index]["disparity"]
            if isinstance(ground_truths[index], dict)
            else ground_truths[index]
        )
        return Sample(torch.full((2, 3, *expected.shape), 0.5), ground_truths[index])

    dataset = Dataset("disparity", Split([str(n) for n in range(len(ground_truths))], read_sample))
    return {"use": lambda: dataset, "label": "frames"}


def create_sparse_disparity(width):
    values = torch.full((4, width), 20.0)
    values[0, :3] = torch.tensor([0, torch.inf, torch.nan])
    return values


TWO_SIZES = create_dataset_entry(create_sparse_disparity(4), create_sparse_disparity(6))


@pytest.mark.parametrize(("views", "sensitivity"), [("both", 40), ("left", 30), ("Right", 10)])
def test_attacks_reach_the_optimum_on_the_selected_views(project, views, sensitivity):
    attacks = [{"use": name} for name in ("fgsm", "bim", "auto")] + [
        {"use": "bim", "momentum": 1, "label": "momentum"},
        {"use": "bim", "transfer": "undefended", "label": "transfer"},
        {"use": "bim", "goal": "nearer", "label": "nearer"},
    ]
    inexact = [{"use": "pgd"}, {"use": "apgd", "steps": 10}, {"use": "uniform-noise"}]
    attacks = [entry | {"eps": 0.02, "views": views} for entry in attacks + inexact]
    rows = project.run(datasets=[TWO_SIZES], models=[Linear()], attacks=attacks)
    errors = select_rows(rows, metric="epe").set_index("attack")["value"]
    assert errors.pop("none") == pytest.approx(1)
    assert errors.pop("uniform-noise") == pytest.approx(1, abs=0.1)
    assert 1 + 0.015 * sensitivity < errors.pop("pgd") < 1.0001 + 0.02 * sensitivity
    assert errors.to_dict() == pytest.approx(
        dict.fromkeys(errors.index, 1 + 0.02 * sensitivity), 1e-4
    )
    threat = "" if views == "both" else f"{views.lower()} view"
    assert set(rows.loc[rows["attack"] != "none", "threat"]) == {threat}


def test_each_view_selection_has_its_own_8_bit_worst_case(project):
    attack = {"use": "bim", "eps": 0.02, "views": ["left", "both"], "eight_bit": True}
    model = Linear(lambda output: output - 20 * (128 / 255 - 0.5))
    views, expected = torch.full((1, 2, 3, 4, 4), 128, dtype=torch.uint8), torch.full((1, 4, 4), 20)
    dataset = {"use": (views, expected), "task": "disparity"}
    rows = project.run(datasets=[dataset], models=[model], attacks=[attack])
    for threat, sensitivity in (("left view 8-bit", 30), ("8-bit", 40)):
        output = get_value(rows, "epe", attack="worst-case", threat=threat)
        assert output == pytest.approx(1 + sensitivity * 5 / 255, 1e-4)


def test_a_goal_decides_the_sign_of_the_error(project):
    attack = {"use": "bim", "eps": 0.1, "goal": ["nearer", "farther"]}
    rows = project.run(
        datasets=[TWO_SIZES], models=[Linear()], attacks=[attack], metrics=["disparity-bias"]
    )
    assert rows["value"].tolist() == pytest.approx([1, 5, -3], 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"views": "lfet"}, "did you mean 'left'"), ({"goal": "near"}, "did you mean 'nearer'")],
)
def test_unknown_view_or_goal_is_rejected(project, options, message):
    with pytest.raises(BadInput, match=message):
        attacks = [{"use": "pgd", "eps": 0.1} | options]
        project.run(datasets=[TWO_SIZES], models=[Linear()], attacks=attacks)


def test_a_classifier_has_no_views(project):
    with pytest.raises(BadInput, match="has no views"):
        project.run(attacks=[{"use": "pgd", "eps": 0.1, "views": "left"}])


def create_ground_truth(disparities, foreground):
    row = {"disparity": [disparities], "foreground": [foreground], "camera": [420.0, 0]}
    return {name: torch.tensor(values) for name, values in row.items()}


# The model predicts a disparity of 21 everywhere, which is a depth of 20 m.
SCORED = create_dataset_entry(
    create_ground_truth([21.0, 20, 19.5, 18, 14, 0], [False] * 4 + [True] * 2),
    create_ground_truth([84.0, 17], [False] * 2),
)
METRICS = ["epe", "d1", "bad-1", "bad-2", "bad-3", "depth-error"]


def test_metrics_match_hand_computed_values(project):
    rows = project.run(datasets=[SCORED], models=[Linear()], metrics=METRICS)
    depths = np.abs(420 / np.array([21, 20, 19.5, 18, 14, 17, 84]) - 20)
    assert dict(zip(rows["metric"], rows["value"], strict=True)) == pytest.approx(
        {
            "epe": (12.5 / 5 + 67 / 2) / 2,
            "d1": 3 / 7,
            "d1-fg": 1,
            "d1-bg": 2 / 6,
            "bad-1": (3 / 5 + 1) / 2,
            "bad-2": (2 / 5 + 1) / 2,
            "bad-3": (1 / 5 + 1) / 2,
            "depth-error": depths.mean(),
            "depth-error-0-10m": 15,
            "depth-error-10-20m": 0,
            "depth-error-20-40m": depths[1:6].mean(),
            "depth-error-40-80m": np.nan,
        },
        rel=1e-5,
        nan_ok=True,
    )
    samples = pd.read_csv(project.output_directory / "samples.csv").query("metric == 'd1'")
    assert samples["value"].tolist() == pytest.approx([1 / 5, 1])


def test_d1_tolerates_five_percent_and_bad_3_does_not(project):
    dataset, model = (
        create_dataset_entry(torch.full((1, 1), 100.0)),
        Linear(lambda output: output + 83),
    )
    rows = project.run(datasets=[dataset], models=[model], metrics=["d1", "bad-3"])
    assert rows["value"].tolist() == [0, 1]


def test_nan_output_counts_all_pixels_of_the_frame_as_wrong(project):
    def return_nan_if_wide(output):
        return output.where((output < 21.5) | (output.shape[-1] < 6), torch.nan)

    attacks = [{"use": "fgsm", "eps": 0.02}]
    rows = project.run(datasets=[TWO_SIZES], models=[Linear(return_nan_if_wide)], attacks=attacks)
    assert get_value(rows, "d1", attack="fgsm") == pytest.approx(21 / (21 + 13))
    assert get_value(rows, "epe", attack="worst-case") == np.inf


def test_depth_error_requires_a_calibration(project):
    with pytest.raises(BadInput, match="calibration"):
        project.run(datasets=[TWO_SIZES], models=[Linear()], metrics=["epe", "depth-error"])


Named = namedtuple("Named", ["coarse", "fine"])


@pytest.mark.parametrize(
    ("wrap", "output", "invalid"),
    [
        (lambda maps: [maps + 5, maps[:, None]], -1, 2),
        (lambda maps: {"coarse": maps + 5, "fine": maps}, "fine", "fien"),
        (lambda maps: Named(maps + 5, maps), "fine", "fien"),
    ],
)
def test_multiple_outputs_are_rejected_unless_one_is_selected(project, wrap, output, invalid):
    def run_grid(**options):
        return project.run(datasets=[TWO_SIZES], models=[{"use": Linear(wrap)} | options])

    with pytest.raises(BadInput, match="returns 2 outputs; select the disparity with"):
        run_grid()
    with pytest.raises(BadInput, match=f"has no output '{invalid}'"):
        run_grid(output=invalid)
    assert get_value(run_grid(output=output), "epe") == pytest.approx(1)


def test_output_of_the_wrong_size_is_rejected(project):
    with pytest.raises(BadInput, match=r"must return \(1, 4, 4\) disparities, not \(1, 2, 4\)"):
        project.run(datasets=[TWO_SIZES], models=[Linear(lambda output: output[:, ::2])])


def test_auto_overcomes_gradient_masking_by_rounding(project):
    model = Linear(lambda output: (4 * output).round() / 4)
    attacks = [{"use": name, "eps": 0.05} for name in ("bim", "auto")]
    rows = select_rows(
        project.run(datasets=[TWO_SIZES], models=[model], attacks=attacks), metric="epe"
    )
    assert get_value(rows, "epe", attack="bim") == pytest.approx(1)
    assert "dead-gradients" in select_rows(rows, attack="bim")["flags"].item()
    assert get_value(rows, "epe", attack="auto") == pytest.approx(3)


@pytest.mark.parametrize(("step_size", "is_flagged"), [(0.01, True), (0.2, False)])
def test_one_step_wins_flag_uses_the_disparity_error(project, step_size, is_flagged):
    attacks = [
        {"use": "fgsm", "eps": 0.05},
        {"use": "bim", "eps": 0.05, "relative_step_size": step_size},
    ]
    rows = project.run(
        datasets=[create_dataset_entry(*[create_sparse_disparity(4)] * 6)],
        models=[Linear()],
        attacks=attacks,
    )
    assert (
        "one-step-wins" in select_rows(rows, attack="bim", metric="epe")["flags"].item()
    ) == is_flagged


def test_cropped_frames_of_several_sizes_train_in_full_batches(project):
    def read_sample(index):
        size = 256, 512 + index % 3
        return Sample(torch.zeros(2, 1, *size), {"disparity": torch.full(size, 1.0 + index)})

    def record_batches(model, training):
        batches.extend(batch.truth["disparity"][:, 0, 0].tolist() for batch in training.batches(0))
        return model

    batches, split = [], Split(list("abcdefghij"), read_sample)
    project.run(
        datasets=[lambda: Dataset("disparity", split, lambda: split)],
        models=[Linear()],
        defenses=[{"use": record_batches, "train": {"batch_size": 4, "augment": "crop"}}],
    )
    assert list(map(len, batches)) == [4, 4, 2]
    assert sorted(np.concatenate(batches)) == list(range(1, 11))


@pytest.mark.parametrize("name", ["crop", "flip"])
def test_augmentations_transform_the_ground_truth_with_both_views(name):
    original = torch.rand(8, 260, 520)
    ground_truth = {"disparity": original, "foreground": original > 0.5, "camera": torch.ones(8, 2)}
    batch = Batch(
        [], list("abcdefgh"), original[:, None, None].expand(-1, 2, 1, -1, -1), ground_truth
    )
    augmented = disparity().augmentations[name](batch)
    actual = augmented.truth["disparity"]
    assert not torch.equal(actual, original[:, : actual.shape[1], : actual.shape[2]])
    assert torch.equal(augmented.inputs[:, :, 0], torch.stack([actual, actual], 1))
    assert torch.equal(augmented.truth["foreground"], actual > 0.5)


@pytest.mark.parametrize("model", ["anynet", pytest.param("aanet", marks=SLOW)])
def test_published_networks_train_adversarially_and_export(project, model):
    grid = f"""
        datasets: [{{use: street-scenes, scale: 0.06, test: 1, train: 2}}]
        models: [{{use: {model}, max_disparity: 48}}]
        train: {{epochs: 2, augment: [crop, flip]}}
        defenses: [{{use: adversarial-training, attack: fgsm, eps: 2/255, label: at}}]
    """
    assert project.run_cli("run", project.write("g.yaml", grid), "--out", "out").exit_code == 0
    trained = pd.read_csv(project.output_directory / "results.csv")
    first, last = pd.read_csv(project.output_directory / "training.csv")["loss"]
    assert last < first
    weights = project.run_cli("export", "g.yaml", "--out", "files").output.strip()
    rows = project.run(
        datasets=[{"use": "street-scenes", "scale": 0.06, "test": 1}],
        models=[{"use": model, "max_disparity": 48, "weights": weights}],
    )
    assert get_value(rows, "epe") == pytest.approx(get_value(trained, "epe"))


def run_anynet_on_kitti(project, data, scenes, **sections):
    return project.run(
        datasets=[{"use": "kitti2015", "root": str(data / "kitti2015"), "test_scenes": scenes}],
        models=[{"use": "anynet", "weights": str(data / "weights" / "anynet_kitti2012.tar")}],
        **sections,
    )


@SLOW
def test_anynet_has_its_authors_error_on_kitti(project, data_directory):
    assert get_value(run_anynet_on_kitti(project, data_directory, None), "epe") == pytest.approx(
        1.463, abs=5e-4
    )
    samples = pd.read_csv(project.output_directory / "samples.csv").groupby("metric")["value"]
    assert samples.mean()["d1"] == pytest.approx(0.08079, abs=5e-5)
    assert samples.nth(2).tolist() == pytest.approx([2.9221, 0.15838], abs=1e-4)


def test_anynet_has_the_attacked_error_of_its_authors_model(project, data_directory):
    attacks = [{"use": "fgsm"}, {"use": "bim", "relative_step_size": 0.25}]
    rows = run_anynet_on_kitti(
        project, data_directory, 13, attacks=[a | {"eps": "2/255"} for a in attacks]
    )
    assert get_value(rows, "epe", attack="none") == pytest.approx(1.12, abs=0.005)
    assert get_value(rows, "epe", attack="fgsm") == pytest.approx(3.83, abs=0.03)
    # The authors' model gives 7.11; a rounding error in the input changes that by up to 0.6.
    assert get_value(rows, "epe", attack="bim") > 6.8
    assert not "".join(rows.query("attack != 'worst-case'")["flags"])
