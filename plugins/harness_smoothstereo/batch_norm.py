"""Estimates batch norm statistics again, after the activations that feed them have changed."""

from itertools import chain, count, islice

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from harness import Training

_SAMPLE_COUNT, _BATCH_SIZE = 128, 16


@torch.no_grad()
def estimate_statistics(training: Training, model: nn.Module) -> None:
    """Set the running statistics to their means over augmented training samples.

    Samples are pooled into larger batches than the recipe's, since one of a single crop lacks the
    variance between scenes.
    """
    model.eval()
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    momenta = {layer: layer.momentum for layer in layers if layer.track_running_stats}
    batches = chain.from_iterable(training.batches(epoch, size=_BATCH_SIZE) for epoch in count())
    try:
        for layer in momenta:
            layer.train().momentum = None  # a cumulative average, which starts with the next batch
            layer.get_buffer("num_batches_tracked").zero_()
        for batch in islice(batches, _SAMPLE_COUNT // _BATCH_SIZE if momenta else 0):
            training.task.output(model, batch.inputs, batch.truth)
    finally:
        for layer, momentum in momenta.items():
            layer.eval().momentum = momentum
