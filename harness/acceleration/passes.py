"""The optimization passes of each device type, and their verified application to a model."""

import logging
import os
from collections.abc import Callable

import torch
from torch import nn

from harness.acceleration.layers import convert_to_channels_last
from harness.errors import BadInput, did_you_mean

logger = logging.getLogger("harness.acceleration")

Pass = Callable[[nn.Module], bool]
"""Rewrites a model in place, and returns whether it changed any layer."""

# In order of application. The convolution passes of a CPU act on the layers of "channels-last".
_CPU_PASSES = "winograd", "small-output-conv", "strided-stem", "conv3d", "onednn-linear"
_SEARCH_PASSES = "mixed-precision", "tf32", "compile", "cuda-graphs"  # these wrap a whole model
PASS_NAMES = "fold-batch-norm", "channels-last", *_CPU_PASSES, "bfloat16-backward", *_SEARCH_PASSES


def create_layer_pass(convert_layer: Callable[[nn.Module], bool]) -> Pass:
    return lambda model: sum(map(convert_layer, model.modules())) > 0


def create_trainable_passes(device: torch.device) -> dict[str, Pass]:
    """Return the variants of `device`'s passes that consist of ordinary torch calls."""
    if device.type != "cpu":
        return {}
    from harness.acceleration.cpu import conv3d

    return {"conv3d": create_layer_pass(conv3d.convert_trainable_layer)}


def select_passes(device: torch.device, extra_passes: dict[str, Pass]) -> dict[str, Pass]:
    """Return the passes of `device` and `extra_passes`, except `HARNESS_DISABLED_PASSES`."""
    converters: dict[str, Callable[[nn.Module], bool]] = {"channels-last": convert_to_channels_last}
    if device.type == "cpu":
        from harness.acceleration.cpu import conv3d, linear, small_output_conv, stem, winograd

        modules = winograd, small_output_conv, stem, conv3d, linear
        converters |= {name: m.convert_layer for name, m in zip(_CPU_PASSES, modules, strict=True)}
    passes = {name: create_layer_pass(convert) for name, convert in converters.items()}
    passes |= extra_passes
    return {name: passes[name] for name in list_enabled_passes() if name in passes}


def list_enabled_passes() -> list[str]:
    disabled = os.environ.get("HARNESS_DISABLED_PASSES", "").replace(",", " ").split()
    for name in disabled:
        if name not in (valid_names := ("all", *PASS_NAMES)):
            hint = did_you_mean(name, valid_names)
            raise BadInput(f"HARNESS_DISABLED_PASSES: unknown pass '{name}'; {hint}")
    return [name for name in PASS_NAMES if name not in disabled and "all" not in disabled]


def try_passes(
    model: nn.Module, passes: dict[str, Pass], verify: Callable[[nn.Module], None]
) -> tuple[str, ...] | None:
    """Apply `passes` to `model` in place, and return the names of those that changed it.

    If a pass or `verify(model)` raises, log why and return None: the caller must fall back.
    """
    applied: list[str] = []
    try:
        applied.extend(name for name, apply in passes.items() if apply(model))
        verify(model)
    except Exception as error:
        logger.info("%s: rejected passes %s: %r", type(model).__name__, applied, error)
        return None
    logger.info("%s: applied passes %s", type(model).__name__, applied)
    return tuple(applied)
