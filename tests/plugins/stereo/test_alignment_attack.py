"""Attacks on Stereo R-CNN's dense alignment."""

import numpy as np
import torch

from harness import Batch, attack
from harness.utils.pytree import collate
from harness_stereo.data.synthetic_street import street
from harness_stereo.detection import objects as o
from harness_stereo.detection.task import detection3d
from harness_stereo.rcnn.alignment import Aligner
from harness_stereo.rcnn.component import stereo_rcnn
from harness_stereo.rcnn.solver import Calibration
from harness_stereo.rcnn.targets import select_cars

TASK = detection3d()


def load_frame():
    views, ground_truth = street(task="detection3d", scale=0.3).test.read(0)
    views = views / 255 if views.dtype == torch.uint8 else views
    return Batch([0], ["0"], views[None], collate([ground_truth]))


def create_network():
    return stereo_rcnn(backbone="light", short_side=112).network.eval().requires_grad_(False)


def measure_depth_error(views, ground_truth):
    """Use the inference-time alignment, on boxes offset from those that the loss uses."""
    cameras = ground_truth["cameras"][0].double().numpy()
    cars, _ = select_cars(o.as_objects(ground_truth["objects"][0]), cameras, views.shape[-2:])
    aligner, errors = Aligner(views[0], 1, Calibration.from_cameras(cameras)), []
    for car in cars[cars[:, o.OCCLUSION] == 0]:
        pose, size = car[o.X : o.SCORE], car[[o.WIDTH, o.HEIGHT, o.LENGTH]]
        depth = aligner.find_depth(car[o.BOX] + 0.7, car[[o.LEFT, o.RIGHT]] + 0.7, pose, size)
        errors.append(abs(depth - car[o.Z]))
    return np.mean(errors)


def test_only_the_end_to_end_loss_moves_the_aligned_depth():
    batch, network, errors = load_frame(), create_network(), []
    for forward in (TASK.forward, TASK.end_to_end_forward):
        views = batch.inputs
        for _ in range(4):
            views = views.detach().requires_grad_()
            [gradient] = torch.autograd.grad(forward(network, views, batch.truth).sum(), views)
            views = (views.detach() + 3 / 255 * gradient.sign()).clamp(0, 1)
        errors.append(measure_depth_error(views, batch.truth))
    assert errors[1] > errors[0] + 0.3


def test_a_frame_without_cars_has_no_alignment_loss():
    batch, network = load_frame(), create_network()
    batch.truth["objects"][0] = []
    expected = TASK.forward(network, batch.inputs, batch.truth)
    assert TASK.end_to_end_forward(network, batch.inputs, batch.truth).equal(expected)


def test_the_alignment_loss_applies_in_cells_on_request_and_never_in_training(project):
    has_extra_loss = []

    def create_entry(end_to_end):
        @attack(end_to_end=end_to_end)
        def compare_losses(target, inputs, eps, *, norm):
            with torch.no_grad():
                training_loss = TASK.forward(target.real_model, inputs, target.truth)
                has_extra_loss.append(bool((target.loss(inputs) > training_loss + 1).all()))
            return inputs

        return {"use": compare_losses, "label": str(end_to_end), "eps": 0.01}

    scenes = {"use": "street-scenes", "task": "detection3d", "scale": 0.2, "test": 1, "train": 1}
    project.run(
        datasets=[scenes],
        models=[{"use": "stereo-rcnn", "backbone": "light", "short_side": 75}],
        train={"epochs": 1},
        defenses=[{"use": "adversarial-training", "attack": create_entry(True)}],
        attacks=[create_entry(False), create_entry(True)],
        metrics=["missed-cars"],
    )
    assert has_extra_loss == [False, False, True]
