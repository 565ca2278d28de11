"""Folds each batch norm into the convolution before it, if that has no other consumer."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from harness.acceleration.layers import is_unhooked
from harness.models.crops import Forward
from harness.models.wrappers import InputCopyingWrapper
from harness.utils.pytree import list_tensors

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def fold_batch_norms(model: nn.Module, forward: Forward, probe: Tensor) -> bool:
    pairs = _find_foldable_pairs(model, forward, probe)
    for conv, norm in pairs:
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps,
            norm.weight, norm.bias, conv.transposed,
        )  # fmt: skip
        conv.requires_grad_(False)
        norm.__class__ = nn.Identity
    return bool(pairs)


def _find_foldable_pairs(model: nn.Module, forward: Forward, probe: Tensor) -> list[Any]:
    """Read the autograd graph of one pass, which unlike tracing supports any control flow."""
    producers: dict[Any, Any] = {}
    input_nodes: dict[Any, list[Any]] = defaultdict(list)

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, _CONVS):
            producers[output.grad_fn] = module
        else:
            input_nodes[module].append(inputs[0].grad_fn)

    with ExitStack() as hooks, torch.enable_grad():
        for module in model.modules():
            if type(module) in _CONVS + _NORMS and is_unhooked(module):
                hooks.enter_context(module.register_forward_hook(record_call))
        output = forward(InputCopyingWrapper(model), probe.clone().requires_grad_())
    consumer_counts, call_counts = _count_consumers(output), Counter(producers.values())
    return [
        (conv, norm)
        for norm, nodes in input_nodes.items()
        if (conv := producers.get(nodes[0])) is not None
        and norm.running_mean is not None
        and not norm.training
        and not (conv.transposed and conv.groups > 1)
        and call_counts[conv] == len(nodes)
        and all(producers.get(node) is conv and consumer_counts[node] == 1 for node in nodes)
    ]


def _count_consumers(output: Any) -> Counter[Any]:
    counts: Counter[Any] = Counter()
    pending: list[Any] = [tensor.grad_fn for tensor in list_tensors(output)]
    while pending:
        if (node := pending.pop()) is not None:
            counts[node] += 1
            if counts[node] == 1:
                pending += [source for source, _ in node.next_functions]
    return counts
