"""Networks with random weights, for timing: the published checkpoints are not on a hub."""

from dataclasses import replace

import torch

from harness_stereo.disparity import models


def aanet():
    return _initialize_weights(models.aanet(None))


def psmnet():
    return _initialize_weights(models.psmnet())


def _initialize_weights(model):
    """Keep the activations in a trained network's range, and make the offsets nonzero."""
    for name, weight in model.network.named_parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        elif name.endswith(("bn3.weight", "bn2.weight", "conv2.1.weight")):
            torch.nn.init.constant_(weight, 0.5)
    return replace(model, trained=True)
