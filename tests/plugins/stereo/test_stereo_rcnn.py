"""Stereo R-CNN against its authors' code, and against geometry."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from harness_stereo.data.kitti_object import kitti_object
from harness_stereo.detection import objects as o
from harness_stereo.rcnn import boxes, losses
from harness_stereo.rcnn.alignment import Aligner
from harness_stereo.rcnn.component import stereo_rcnn
from harness_stereo.rcnn.pooling import pool_rois
from harness_stereo.rcnn.proposals import Regions, compute_objectness, create_anchors
from harness_stereo.rcnn.sampling import label_anchors, sample_rois
from harness_stereo.rcnn.solver import Calibration, Observation, solve_pose
from harness_stereo.rcnn.targets import Cars, create_cars, find_visible_ranges
from support.stereo import fill_weights, format_key_shapes, read_key_shapes

SIZE = 150, 497


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def golden(reference_directory):
    return dict(np.load(reference_directory / "stereo-rcnn.golden.npz"))


def get_pairs(golden, name):
    return torch.from_numpy(np.stack([golden[f"{name}_left"], golden[f"{name}_right"]], 1)).float()


def get_views(golden):
    images = torch.from_numpy(np.stack([golden["left"], golden["right"]])).permute(0, 3, 1, 2) / 255
    return stereo_rcnn(backbone="light", short_side=150).network.preprocess_images(images)[0]


def get_cars(golden):
    fields = (
        torch.from_numpy(golden[name]).float() for name in ("gt_dim_viewpoint", "gt_keypoints")
    )
    return Cars(get_pairs(golden, "gt"), *fields)


@torch.no_grad()
def test_the_network_has_the_authors_keys_outputs_and_losses(golden, reference_directory):
    net = stereo_rcnn(short_side=150).network.eval()
    state = net.state_dict()
    assert state.pop("uncert").tolist() == [-1] * 6
    assert format_key_shapes(state) == read_key_shapes(reference_directory, "stereo-rcnn")
    assert sum(p.numel() for p in net.parameters() if p.requires_grad) == 105_563_702 + 6
    fill_weights(state)

    pyramid = net.compute_pyramid(get_views(golden))
    for index, level in enumerate(pyramid, 2):
        assert_close(level[0, ::128], golden[f"p{index}_left"])
    assert_close(pyramid[2][1, ::128], golden["p4_right"])
    (logits, deltas), anchors = net.RCNN_rpn(pyramid), create_anchors(pyramid, net.design)
    assert_close(anchors[::7], golden["anchors"], 1e-2)
    assert_close(logits[0, ::7], golden["rpn_logits"])
    assert_close(deltas[0, ::7], golden["rpn_deltas"])
    assert_close(compute_objectness(logits, net.design)[0], golden["rpn_scores"])
    proposals = net.chooser(logits, deltas, anchors, SIZE).pairs[0].flatten(1)
    distances = torch.cdist(proposals, get_pairs(golden, "proposals").flatten(1), p=math.inf)
    assert (
        max(distances.amin(0).max(), distances.amin(1).max()) < 1e-2
    )  # near-equal scores may be reordered

    regions, frame = get_pairs(golden, "rois"), torch.zeros(10)
    assert_close(
        pool_rois(pyramid, regions[:, 0], frame, 14, SIZE[0])[:, ::128], golden["pooled_keypoint"]
    )
    [heads] = net.run_box_head(pyramid, regions[None], SIZE[0])
    for actual, name in zip(heads, ("class_logits", "box_deltas", "dim_viewpoint"), strict=True):
        assert_close(actual.flatten(1), golden[name])
    keypoints = net.run_keypoint_head(pyramid, regions[:, 0], frame, SIZE[0])
    assert_close(keypoints, golden["keypoint_logits"], 1e-3)
    names = "keypoint", "left_boundary", "right_boundary"
    for actual, name in zip(losses.split_keypoints(keypoints), names, strict=True):
        assert_close(actual.softmax(1), golden[f"{name}_prob"])

    cars, regions = get_cars(golden), get_pairs(golden, "train_rois")
    is_car = torch.from_numpy(golden["train_roi_labels"]) > 0
    car = boxes.compute_iou(regions[:, 0], cars.pairs[:, 0]).argmax(1).where(is_car, -1)
    targets = losses.compute_targets(regions[is_car], car[is_car], cars)
    assert_close(targets.deltas, golden["train_box_targets"][is_car])
    assert_close(targets.shapes, golden["train_dim_targets"][is_car])
    assert_close(targets.bins.clamp_min(0), golden["train_keypoint_targets"][is_car])
    assert_close(targets.bins >= 0, golden["train_keypoint_weights"][is_car])
    labels = torch.from_numpy(golden["train_anchor_labels"]).long()
    sampled, best = label_anchors(anchors, cars.pairs, SIZE, None)
    assert (sampled == 1).equal(labels == 1) and (sampled == 0).sum() == (labels == 0).sum()
    heads = net.run_box_head(pyramid, regions[None], SIZE[0])
    [head_losses] = net.compute_head_losses(
        pyramid, Regions(regions[None], car[None]), heads, [cars], SIZE[0]
    )
    rpn_losses = losses.compute_rpn_losses(logits[0], deltas[0], anchors, labels, best, cars)
    assert_close(rpn_losses + head_losses, golden["train_losses"])


def test_the_solver_finds_the_authors_poses(golden):
    calibration = Calibration.from_cameras(np.stack([golden["solver_P2"], golden["solver_P3"]]))
    for n, row in enumerate(golden["solver_inputs"]):
        car = Observation(row[:8].reshape(2, 4), row[8:11], row[11], row[12], int(row[13]))
        pose = solve_pose(car, calibration, (375, 1242)) + np.array([0, 0, 0, math.pi / 2])
        assert_close(pose[:3], golden["solver_pose"][n, :3], 0.15)
        assert_close(pose[3], golden["solver_pose"][n, 3], 0.01)
        depth = calibration.focal_length * calibration.baseline / golden["solver_disparity"][n]
        pose = solve_pose(car, calibration, (375, 1242), depth) + np.array([0, 0, 0, math.pi / 2])
        assert_close(pose, golden["solver_rectified_pose"][n], 0.01)


def test_dense_alignment_finds_the_authors_disparities(golden):
    calibration = Calibration.from_cameras(np.stack([golden["align_P2"], golden["align_P3"]]))
    aligner = Aligner(get_views(golden), 1, calibration)
    for n, row in enumerate(golden["align_poses"].astype(float)):
        pose = np.array([*row[:3], row[6] - math.pi / 2])
        car = golden["align_boxes"][n], golden["align_boundaries"][n], pose, row[3:6]
        assert len(aligner.sample_surface(*car)) == golden["align_pixel_counts"][n]
        disparity = calibration.focal_length * calibration.baseline / aligner.find_depth(*car) + 0.5
        assert_close(disparity, golden["align_disparity"][n], 1e-3)


def test_solver_recovers_real_labels_from_exact_observations(data_directory):
    frames, errors = kitti_object(root=data_directory / "kitti_object").test, []
    for views, ground_truth in map(frames.read, range(5)):
        labels, cameras = (
            o.as_objects(ground_truth["objects"]),
            ground_truth["cameras"].double().numpy(),
        )
        calibration, size = Calibration.from_cameras(cameras), views.shape[2:]
        cars = (field.double().numpy() for field in create_cars(labels, cameras, size, "cpu"))
        for pair, shape, columns in zip(*cars, strict=True):
            distances = np.abs(labels[:, [o.WIDTH, o.HEIGHT, o.LENGTH]] - shape[:3]).sum(1)
            label, corner = labels[distances.argmin()], int(columns[:4].argmax())
            is_truncated = pair[0, 0] < 20 or pair[0, 2] > size[1] - 20
            if (
                is_truncated or columns[corner] >= 0
            ):  # otherwise no corner is between the box's sides
                # A label's alpha differs by up to 0.03 from that of its pose.
                alpha = label[o.ROTATION] - math.atan2(label[o.X] + calibration.offset, label[o.Z])
                car = Observation(pair, shape[:3], alpha, columns[corner], corner)
                poses = np.array(
                    [solve_pose(car, calibration, size, depth) for depth in (None, label[o.Z])]
                )
                error = poses - label[o.X : o.SCORE] - (calibration.offset, 0, 0, 0)
                angle_error = np.abs(np.sin(error[:, 3] / 2)).max() * 2
                errors.append([is_truncated, *np.linalg.norm(error[:, :3], axis=1), angle_error])
    is_truncated, first, rectified, angle_error = np.transpose(errors)
    assert len(errors) == 11 and angle_error.max() < 0.05
    # Far off the axis, the authors' table takes the wrong corner for the box's bottom edge.
    assert first[is_truncated == 0].max() < 0.1 and first.max() < 1 and rectified.max() < 0.15


def test_pooling_has_torchvisions_values_and_second_derivatives():
    level = torch.randn(2, 2, 6, 9, dtype=torch.float64, requires_grad=True)
    regions = torch.tensor([[1.0, 2, 20, 15], [0, 0, 0, 0], [10, 5, 50, 30]])
    images = torch.tensor([1, 0, 0])

    def pool_features(features):
        return pool_rois([features] * 4, regions, images, 2, 24)

    rois = torch.cat([images[:, None], regions], 1).double()
    torch.testing.assert_close(pool_features(level), ops.roi_align(level, rois, 2, 0.25, 0))
    assert torch.autograd.gradcheck(pool_features, level)
    assert torch.autograd.gradgradcheck(lambda features: pool_features(features).sin(), level)


corner_and_size = st.tuples(*[st.floats(0, 200)] * 2, *[st.floats(1, 100)] * 2)


@given(corner_and_size, corner_and_size, st.floats(0, 20))
def test_decoding_inverts_encoding_up_to_one_pixel(box, reference, disparity):
    def create_pair(x, y, width, height):
        lefts = x + disparity, x
        return torch.tensor([[left, y, left + width, y + height] for left in lefts]).double()

    decoded = boxes.decode_pairs(
        boxes.encode_pairs(create_pair(*box), create_pair(*reference)),
        create_pair(*reference),
        (500, 500),
    )
    torch.testing.assert_close(decoded, create_pair(*box) + torch.tensor([0, 0, 1, 1]))


def test_nearer_boxes_occlude_the_columns_of_farther_ones():
    rectangles = np.array([[10, 0, 50, 0], [30, 0, 90, 0], [35, 0, 45, 0], [0, 0, 20, 0]], float)
    ranges, is_visible = find_visible_ranges(rectangles, np.array([5, 20, 40, 30]), 100)
    assert ranges.tolist() == [[10, 50], [50, 90], [35, 35], [0, 9]]
    assert is_visible.tolist() == [True, True, False, True]


@pytest.mark.parametrize("cars", [0, 2])
def test_a_quarter_of_the_sampled_regions_at_most_are_cars(cars):
    ground_truth = torch.tensor([[0.0, 0, 40, 30], [100, 0, 150, 30]])[:cars, None].repeat(1, 2, 1)
    proposals = torch.cat(
        [ground_truth.repeat(9, 1, 1) + 1, torch.rand(9, 2, 4) + 70, torch.zeros(5, 2, 4)]
    )
    pairs, car = sample_rois(proposals, ground_truth, 16, None)
    assert (car >= 0).sum() == (4 if cars else 0) and pairs.flatten(1).any(1).all()
    assert (pairs[car >= 0] - ground_truth[car[car >= 0]]).abs().le(1).all()
