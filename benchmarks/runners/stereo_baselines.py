"""Baselines for stereo attacks and SmoothStereo, in eager PyTorch without our optimizations."""

import time
from functools import partial

import pandas as pd
import torch
from core_access import load_for_attack
from entry_point import run_function
from harness_runs import time_uncached_grid
from patches import disable_optimizations, replace_linearization
from torch.autograd import forward_ad
from torchvision.ops import deform_conv2d


def time_attack_loop(grid):
    """Time a hand-written attack loop, in float32 and with torchvision's deformable convolution.

    `seconds` is the median step. `total_s` is all steps; for `bim` it includes evaluating the clean
    and the attacked EPE.
    """
    model, [(clean, ground_truth)], _ = load_for_attack(grid)
    for layer in model.modules():
        if hasattr(layer, "offset_conv"):
            layer.forward = partial(_run_torchvision_conv, layer)
    model.requires_grad_(False)
    disparity, eps, views, [entry] = ground_truth["disparity"], 2 / 255, clean, grid["attacks"]

    def compute_epe(views):
        return (model(views[:, 0], views[:, 1]) - disparity)[disparity > 0].abs().mean()

    start, is_full_run = time.perf_counter(), entry["use"] == "bim"
    errors, times = [float(compute_epe(clean))] if is_full_run else [], [time.perf_counter()]
    for _ in range(entry["steps"]):
        views = views.detach().requires_grad_()
        [gradient] = torch.autograd.grad(compute_epe(views), views)
        views = (views + eps / 5 * gradient.sign()).clamp(clean - eps, clean + eps).clamp(0, 1)
        times.append(time.perf_counter())
    errors += [float(compute_epe(views.detach()))] if is_full_run else []
    result = {"total_s": time.perf_counter() - start, "epe": errors}
    return result | {"seconds": float(pd.Series(times).diff().median())}


def _run_torchvision_conv(layer, maps):
    offsets, mask = layer.offset_conv(maps).split(36, 1)
    weight = layer.deform_conv["weight"]
    return deform_conv2d(maps, offsets, weight, None, layer.stride, 2, 2, 2 * mask.sigmoid())


class _ForwardModeJvp:
    """`Linearization` by forward-mode automatic differentiation."""

    def __init__(self, extract_features, clean):
        self.extract_features, self.inputs = extract_features, clean
        self.clean = extract_features(clean)

    def compute_jvps(self, delta):
        with forward_ad.dual_level():
            duals = self.extract_features(forward_ad.make_dual(self.inputs, delta))
            return {k: [forward_ad.unpack_dual(x).tangent for x in v] for k, v in duals.items()}


class _FunctionalJvp(_ForwardModeJvp):
    """For the outer step, since torch cannot differentiate forward mode through a softmax."""

    def compute_jvps(self, delta):
        def extract_flat_features(inputs):
            return tuple(x for role in self.extract_features(inputs).values() for x in role)

        jvp = partial(torch.autograd.functional.jvp, create_graph=True)
        jvps = iter(jvp(extract_flat_features, self.inputs, delta)[1])
        return {role: [next(jvps) for _ in values] for role, values in self.clean.items()}


def time_smoothstereo(grid):
    """Time the harness with torch's own JVPs, the unoptimized model and the default allocator."""
    with replace_linearization(_ForwardModeJvp, _FunctionalJvp), disable_optimizations():
        return time_uncached_grid(grid)


if __name__ == "__main__":
    run_function(globals())
