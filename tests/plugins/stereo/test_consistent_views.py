"""Changes that appear in both views as a change of the scene would, against known geometry."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import harness
from harness import Windows, magnitude
from harness.utils.pytree import collate
from harness_stereo.consistent_views import render_patch, shift_perturbation
from harness_stereo.data.synthetic_street import street
from harness_stereo.detection import geometry
from harness_stereo.detection import objects as o
from harness_stereo.detection.task import detection3d
from harness_stereo.scene_depth import compute_view_depths, compute_view_disparities

SIZE = torch.Size([40, 96])


class Difference(nn.Module):
    def forward(self, left, right):
        return 8 + (left - right.roll(2, 3)).square().sum(1)


def run_attack(name, eps, norm, **options):
    clean, truth = 0.3 + 0.4 * torch.rand(2, 2, 3, *SIZE), torch.full((2, *SIZE), 7.0)
    return clean, harness.run_attack(Difference(), clean, truth, name, eps, norm, **options).inputs


def test_corresponding_pixels_change_alike():
    clean, perturbed = run_attack("bim", 0.1, "linf", views="consistent", steps=2)
    left, right = (perturbed - clean).unbind(1)
    assert left.abs().max() > 0.09
    torch.testing.assert_close(right, F.pad(left[..., 7:], (0, 7)))


def test_an_occluded_change_is_not_in_the_right_view():
    disparity = torch.tensor([[[1.0, 1, 1, 1, 3, 3, 1, 1]]])
    clean = torch.zeros(1, 2, 1, 1, 8)
    right = shift_perturbation(torch.arange(1, 9).view(1, 1, 1, 1, 8) / 10, clean, disparity)[0, 1]
    assert (10 * right).round().flatten().tolist() == [2, 5, 6, 0, 0, 7, 8, 0]


@given(st.integers(0, 2**31), st.sampled_from(["linf", "l2", "l1", "l0"]))
def test_the_right_view_stays_within_the_budget(seed, norm):
    torch.manual_seed(seed)
    clean = torch.rand(2, 2, 3, 4, 16)
    left = torch.rand(2, 1, 3, 4, 16).where(torch.rand(4, 16) < 0.3, clean[:, :1])
    sizes = magnitude(shift_perturbation(left, clean, 12 * torch.randn(2, 4, 16)) - clean, norm)
    assert (sizes[:, 1] <= sizes[:, 0] + 1e-5).all()


@pytest.mark.parametrize(("norm", "views"), [("linf", "consistent"), ("patch", "both")])
def test_an_attack_cannot_return_its_own_right_view(norm, views):
    function = harness.attack(norms=["*"])(lambda target, left, eps: torch.cat([left, left], 1))
    with pytest.raises(harness.Violation, match="the shape"):
        run_attack(function, 0.1, norm, views=views)


@pytest.mark.parametrize("seed", range(4))
def test_both_views_show_one_patch_at_the_disparity_of_the_surface(seed):
    torch.manual_seed(seed)
    rows, columns = torch.meshgrid(*map(torch.arange, SIZE), indexing="ij")
    disparity = (10 + 0.3 * rows + 0.1 * columns)[None]
    clean, left = torch.zeros(1, 2, 3, *SIZE), torch.zeros(1, 1, 3, *SIZE)
    left[..., 10:30, 60:80] = 0.2 + F.interpolate(torch.rand(1, 3, 3, 3) / 2, 20, mode="bilinear")
    left, right = render_patch(left, clean, disparity)[0]
    grid = torch.stack([(columns - disparity[0]) / (SIZE[1] - 1), rows / (SIZE[0] - 1)], 2)
    warped = F.grid_sample(right[None], 2 * grid[None] - 1, align_corners=True)[0]
    torch.testing.assert_close(warped[:, 14:26, 64:76], left[:, 14:26, 64:76], atol=0.01, rtol=0)
    assert left[:, 14:26, 64:76].min() > 0.05
    assert 0.75 * 400 < left.any(0).sum() < 22**2


def test_the_pose_and_lighting_depend_on_the_seed_but_not_on_the_batch():
    @harness.attack(norms=["patch"])
    def paste(target, left, eps):
        left[..., 10:20, 40:50] = 0.5
        return left

    def render(seed, batch_size):
        torch.manual_seed(0)
        clean, result = run_attack(paste, 0.05, "patch", seed=seed, batch_size=batch_size)
        offsets = Windows.enclose_changes(result - clean).left.flatten(1).diff()
        assert ((offsets + 7).abs() <= 1).all()
        return result

    assert render(0, 1).equal(render(0, 2))
    assert not render(0, 2).equal(render(1, 2))


def test_a_patch_raises_the_error_more_than_a_random_one():
    errors = []
    for name, options in (("uniform-noise", {}), ("patch", {"locations": 2, "steps": 8})):
        torch.manual_seed(0)
        _, views = run_attack(name, 0.1, "patch", seed=0, **options)
        errors.append((Difference()(*views.unbind(1)) - 7).abs().mean())
    assert errors[1] > 1.05 * errors[0]


def test_the_depth_of_boxes_and_of_sparse_disparities_match_the_rendered_scene():
    (views, boxes), (_, maps) = (
        street(task=t, scale=0.25).test.read(1) for t in ("detection3d", "disparity")
    )
    size, expected = views.shape[-2:], maps["disparity"]
    is_near = expected > 4
    sparse = maps | {"disparity": expected * (torch.rand(size) < 0.3)}
    for truth, limit in ((boxes, 0.5), (sparse, 0.2)):
        actual = compute_view_disparities(collate([truth]), size)[0, 0]
        assert (actual - expected)[is_near].abs().median() < limit
    depths = compute_view_depths(collate([maps]), size)[0, 0]
    torch.testing.assert_close(depths[is_near], maps["camera"][0] / expected[is_near])


def test_the_goals_of_detection_edit_only_what_they_name():
    dataset, task = street(task="detection3d"), detection3d()
    views, truth = dataset.test.read(1)
    batch, camera = collate([truth]), truth["cameras"][0].numpy()
    assert task.goal("hide", dataset).relabel(batch)["objects"] == [[]]
    old, new = (
        o.as_objects(t["objects"][0]) for t in (batch, task.goal("farther", dataset).relabel(batch))
    )
    assert (new[:, o.Z] > 1.1 * old[:, o.Z]).all()
    pixels = [
        geometry.project_points(geometry.compute_corners(rows), camera) for rows in (old, new)
    ]
    np.testing.assert_allclose(*pixels, atol=0.01)
    rows, columns = task.patch_sites(batch, views.shape[-2:])[0].nonzero().T[..., None].numpy()
    left, top, right, bottom = old[:, o.BOX].T + np.array([[-1], [-1], [1], [1]])
    assert len(rows)
    assert ((left < columns) & (columns < right) & (top < rows) & (rows < bottom)).any(1).all()
