"""Certified training with interval bounds."""

import copy
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Batch, Training, defense
from harness_bounds.propagation import IntervalBounds, create_margins
from harness_bounds.regions import Region
from harness_bounds.tracing import ExportedClassifier

_DEFAULT_EPS_RAMP = 0.5


@defense(needs=["logits"])
def ibp_training(
    model: nn.Module,
    training: Training,
    *,
    eps: Annotated[float, Field(gt=0, le=1)] = 2 / 255,
    clean_weight: Annotated[float, Field(ge=0, lt=1)] = 0.5,
) -> nn.Module:
    """Minimize the loss of the worst logits that intervals allow in L-infinity (Gowal et al. 2019).

    Over the recipe's `eps_ramp`, by default half of the updates, eps grows to its value and the
    weight of the clean loss falls from 1 to `clean_weight`.
    """
    if "eps_ramp" not in training.recipe.model_fields_set:
        training.recipe = training.recipe.model_copy(update={"eps_ramp": _DEFAULT_EPS_RAMP})
    # The loop replaces layers with faster ones, whose graphs are slower. This copy keeps the
    # original layers in eval mode, and shares their tensors.
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    original = copy.deepcopy(model, shared).eval()
    exports: dict[torch.Size, ExportedClassifier] = {}

    def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
        inputs, labels = batch.inputs, batch.truth.long()
        clean_loss = training.task_loss(model, batch)  # it also updates batch norm's statistics
        scale = training.target(model, batch).eps_scale
        with torch.autocast(inputs.device.type, enabled=False):
            if inputs.shape[1:] not in exports:
                exports[inputs.shape[1:]] = ExportedClassifier(training.task, original, inputs[:1])
            graph = exports[inputs.shape[1:]].build_graph()
            bounds = IntervalBounds(graph, Region.from_ball(inputs, scale * eps, "linf"))
            margins = bounds.bound_output(create_margins(labels, graph.output.size))
        robust_loss = F.cross_entropy(-margins, labels, reduction="none")
        return torch.lerp(clean_loss.float(), robust_loss, scale * (1 - clean_weight))

    return training.fit(model, loss=compute_loss)
