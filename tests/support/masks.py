"""A non-robust model with each classic kind of gradient masking, and hand-adapted attacks.

Nothing here uses the harness, so the results are an independent reference for `auto`.
"""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

MASKS = ["rounding", "logit-scale", "softmax", "saturation", "jpeg", "noise"]


class MaskedModel(nn.Module):
    def __init__(self, layers, mask=None, adapted=False):
        super().__init__()
        self.layers, self.mask, self.adapted = layers, mask, adapted

    def forward(self, images):
        body, head = self.layers
        hidden = body(self.apply_bpda(INPUT_MASKS.get(self.mask, lambda x: x)(images), images))
        gain = 1000 if self.mask == "saturation" else 1
        logits = head(self.apply_bpda((gain * hidden).tanh(), hidden.tanh()))
        if self.adapted or self.mask not in ("logit-scale", "softmax"):
            return logits
        return 1e5 * logits if self.mask == "logit-scale" else (1000 * logits).softmax(1)

    def apply_bpda(self, value, surrogate):
        return value.detach() + (surrogate - surrogate.detach()) if self.adapted else value


def compress_jpeg(images):
    """A gray 8x8 digit is one JPEG block, so stacked digits are encoded independently."""
    assert images.shape[1:] == (1, 8, 8)
    file, column = io.BytesIO(), (images.detach() * 255).round().byte().reshape(-1, 8)
    Image.fromarray(column.numpy()).save(file, "jpeg", quality=75)
    return torch.from_numpy(np.array(Image.open(file))).view(images.shape) / 255


INPUT_MASKS = {
    "rounding": lambda images: (images * 15).round() / 15,
    "jpeg": compress_jpeg,
    "noise": lambda images: (images + 0.05 * torch.randn_like(images)).clamp(0, 1),
}


def train_layers(images, labels, epochs):
    torch.manual_seed(0)
    channels, size = images.shape[1:3]
    convs = nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    body = nn.Sequential(*convs, nn.Flatten(), nn.Linear(2 * size**2, 100))
    model = MaskedModel(nn.ModuleList([body, nn.Linear(100, 10)]))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.layers.requires_grad_(False)


def compute_adaptive_accuracy(layers, mask, images, labels, eps, steps=100):
    """L-infinity PGD on the margin, with BPDA, the true logits or EOT as `mask` requires."""
    model, surrogate = MaskedModel(layers, mask), MaskedModel(layers, mask, adapted=True)
    sample_count, label_index = 10 if mask == "noise" else 1, labels[:, None]

    def compute_margin(logits):
        return (
            logits.scatter(1, label_index, -torch.inf).amax(1) - logits.gather(1, label_index)[:, 0]
        )

    perturbed, is_correct = images.clone(), compute_margin(model(images)) < 0
    for step in range(steps):
        perturbed.requires_grad_()
        total = sum(compute_margin(surrogate(perturbed)).sum() for _ in range(sample_count))
        step_size = eps / 2 * (1 - step / steps)
        perturbed = perturbed.detach() + step_size * torch.autograd.grad(total, perturbed)[0].sign()
        perturbed = perturbed.clamp(images - eps, images + eps).clamp(0, 1)
        is_correct &= compute_margin(model(perturbed)) < 0
    if mask == "noise":
        is_correct = torch.stack([compute_margin(model(perturbed)) < 0 for _ in range(50)])
    return float(is_correct.float().mean())
