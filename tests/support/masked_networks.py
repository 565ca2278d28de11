"""Gradient-masking variants of a small classifier, which keep almost all of its predictions.

A network is `head(relu(body(images)))`. A variant transforms the input, the
features or the logits.
"""

import copy
import io
import warnings

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F


class Network(nn.Module):
    def __init__(self, body, head, on_input=None, on_features=None, on_logits=None):
        super().__init__()
        self.body, self.head = body, head
        self.on_input, self.on_features, self.on_logits = (
            function or nn.Identity() for function in (on_input, on_features, on_logits)
        )

    def forward(self, images):
        features = self.on_features(self.body(self.on_input(images)))
        return self.on_logits(self.head(features.relu()))


def make_backward(backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.clone()

        @staticmethod
        def backward(context, gradient):
            return backward(gradient)

    return Function.apply


def round_trip_png(images):
    def encode(image):
        file = io.BytesIO()
        Image.fromarray(np.uint8(image.transpose(1, 2, 0).squeeze() * 255 + 0.5)).save(file, "png")
        return torch.tensor(np.atleast_3d(Image.open(file))).permute(2, 0, 1) / 255

    return torch.stack([encode(image) for image in images.numpy()])


def round_trip_each_image(images):
    return torch.stack([torch.from_numpy(image.numpy().round(2)) for image in images])


def negate_gradient_in_hook(values):
    values = values.clone()
    if values.requires_grad:
        values.register_hook(torch.neg)
    return values


def copy_by_row(values):
    result = torch.zeros(values.shape)
    for index, row in enumerate(values):
        result[index].add_(row.data)
    return result


def select_nearest_level(values):
    levels = torch.linspace(0, 1, 64)
    return levels[(values[..., None] - levels).abs().argmin(-1)]


def apply_steep_staircase(values):
    return (2e4 * (values[..., None] - (torch.arange(64) + 0.5) / 64)).sigmoid().mean(-1)


def add_chaotic_term(values):
    state = values.sigmoid()
    for _ in range(30):
        state = 3.99 * state * (1 - state)
    return values + 0.002 * state


def purify_by_optimization(images):
    with torch.enable_grad():
        estimate = images.clone().requires_grad_()
        optimizer = torch.optim.SGD([estimate], 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            estimate.diff().square().sum().backward()
            optimizer.step()
    return estimate.detach()


def purify_with_func_grad(images):
    return images - 0.01 * torch.func.grad(lambda x: x.diff().square().sum())(images).detach()


def prune_stochastically(features):
    return features * (torch.rand_like(features) > 0.02)


def reverse_margin_slope(logits):
    top = logits.topk(2)
    margin = top.values[:, :1] - top.values[:, 1:]
    return logits.scatter_add(1, top.indices[:, :1], 2 * margin.floor() + 1 - 2 * margin)


def detach_at_low_confidence(logits):
    return logits.where(logits.topk(2).values.diff() < -0.1, logits.detach())


def keep_top_two(logits):
    return logits.softmax(1) * (logits >= logits.topk(2).values[:, 1:])


INPUT_MASKS = {
    "png-round-trip": round_trip_png,
    "numpy-per-image": round_trip_each_image,
    "uint8-bit-shift": lambda x: (((x * 255).byte() >> 1) << 1) / 255 + 0.5 / 255,
    "lookup-table": lambda x: torch.linspace(0, 1, 128)[(x * 127 + 0.5).long()],
    "python-lists": lambda x: torch.tensor(x.tolist()),
    "nearest-level": select_nearest_level,
    "steep-staircase": apply_steep_staircase,
    "sawtooth": lambda x: x - 1.5 * (x * 997).frac() / 997,
    "inner-optimizer": purify_by_optimization,
    "func-grad": lambda x: purify_with_func_grad(x).detach(),
    "floor-division": lambda x: (x + 1 / 128) // (1 / 64) / 64,
}
FEATURE_MASKS = {
    "backward-returns-none": make_backward(lambda gradient: None),
    "random-backward": make_backward(torch.randn_like),
    "negating-hook": negate_gradient_in_hook,
    "numpy-round-trip": lambda x: torch.from_numpy(x.numpy().astype("float16")).float(),
    "numpy-relu": lambda x: torch.from_numpy(np.maximum(x.numpy(), 1e-9)),
    "copy-by-row": copy_by_row,
    "in-place-rounding": lambda x: x.mul_(32).round_().div_(32),
    "half-detached": lambda x: torch.cat([x[:, :2], x[:, 2:].detach()], 1),
    "nan-gradient": lambda x: x + (x - x).sqrt(),
    "cosine-ripple": lambda x: x + 0.004 * (9000 * x).cos(),
    "chaotic-term": add_chaotic_term,
    "stochastic-pruning": prune_stochastically,
}
LOGIT_MASKS = {
    "saturated-softmax": lambda z: (500 * z).softmax(1),
    "numpy-label": lambda z: torch.eye(z.shape[1])[z.detach().numpy().argmax(1)],
    "ranks": lambda z: z.argsort(1).argsort(1).float(),
    "logit-ripple": lambda z: z + 0.01 * (3000 * z).sin(),
    "logit-noise": lambda z: z + 0.01 * torch.randn_like(z),
    "reversed-margin-slope": reverse_margin_slope,
    "top-two-probabilities": keep_top_two,
}


class InferenceMode(Network):
    forward = torch.inference_mode()(Network.forward)


class BatchedVote(Network):
    def forward(self, images):
        repeated = images.repeat_interleave(3, 0)
        logits = super().forward(repeated + 0.003 * torch.randn_like(repeated))
        return F.one_hot(logits.argmax(1), logits.shape[1]).unflatten(0, (-1, 3)).sum(1).float()


class ConfidenceAscent(Network):
    """Moves its input at test time so as to strengthen its first prediction."""

    def forward(self, images):
        with torch.enable_grad():
            start = images.detach().requires_grad_()
            [gradient] = torch.autograd.grad(super().forward(start).amax(1).sum(), start)
        return 3 * super().forward(images + 0.3 * gradient.sign())


class LoopOverSamples(Network):
    def forward(self, images):
        rows = [Network.forward(self, round_trip_png(image[None])) for image in images]
        return (100 * torch.cat(rows)).softmax(1)


def quantize_head(body, head):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(Network(body, head), {nn.Linear})


def quantize_statically(body, head):
    quantization = torch.ao.quantization
    model = Network(body, copy.deepcopy(head)).eval()
    model.head = quantization.QuantWrapper(model.head)
    model.head.qconfig = quantization.default_qconfig
    with warnings.catch_warnings(action="ignore"):
        quantization.prepare(model, inplace=True)
        model(body.calibration_images)
        return quantization.convert(model)


def combine_masks(body, head):
    masks = round_trip_png, FEATURE_MASKS["cosine-ripple"], LOGIT_MASKS["numpy-label"]
    return InferenceMode(body, head, *masks)


MODEL_LEVEL_MASKS = {
    "inference-mode": InferenceMode,
    "batched-vote": BatchedVote,
    "confidence-ascent": ConfidenceAscent,
    "loop-over-samples": LoopOverSamples,
    "dynamic-int8": quantize_head,
    "static-int8": quantize_statically,
    "combined": combine_masks,
}
MASK_NAMES = [*INPUT_MASKS, *FEATURE_MASKS, *LOGIT_MASKS, *MODEL_LEVEL_MASKS]


def build_masked_network(name, body, head):
    if name in MODEL_LEVEL_MASKS:
        return MODEL_LEVEL_MASKS[name](body, head).eval()
    masks = (group.get(name) for group in (INPUT_MASKS, FEATURE_MASKS, LOGIT_MASKS))
    return Network(body, head, *masks).eval()
