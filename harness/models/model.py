"""The contract of a model, and its input normalization."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Annotated, Any

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat
from torch import nn

from harness.config.options import one_or_more
from harness.errors import BadInput
from harness.models.feature_hooks import Taps
from harness.models.wrappers import FunctionModule, Normalized

_PER_CHANNEL = BeforeValidator(one_or_more)


class Normalization(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    mean: Annotated[list[float], _PER_CHANNEL, Field(min_length=1)]
    std: Annotated[list[PositiveFloat], _PER_CHANNEL, Field(min_length=1)]


@dataclass(frozen=True)
class Model:
    """A network and its metadata. A model function may return this in place of an `nn.Module`."""

    network: nn.Module
    """`weights:` is loaded into this."""
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    """Per-channel input normalization, with `mean`. An entry's `normalize:` overrides both."""
    trained: bool = True
    """If False, and the entry has no `weights:`, the model is evaluated only after training."""
    task: str | None = None
    unused_keys: tuple[str, ...] = ()
    """Prefixes of checkpoint keys to ignore, for submodules that this network omits."""
    taps: Taps | None = None
    """The modules whose outputs are its features. An entry's `taps:` overrides it."""
    optional_keys: tuple[str, ...] = ()
    """Keys of the network that a checkpoint may store outside its state dict, or omit."""


def to_model(value: Any) -> Model:
    if isinstance(value, torch.export.ExportedProgram):
        value = value.module()
    elif isinstance(value, FunctionType | MethodType | partial):
        value = FunctionModule(value)
    if not isinstance(value, Model | nn.Module):
        raise BadInput(f"expected an nn.Module, but the function returned {type(value).__name__}")
    return value if isinstance(value, Model) else Model(value)


def add_normalization(model: Model, normalize: Normalization | None) -> nn.Module:
    mean, std = (normalize.mean, normalize.std) if normalize else (model.mean, model.std)
    if mean is None or std is None:
        return model.network
    if min(std) > 1 and max(mean) > 1:
        raise BadInput(f"'normalize' is in [0, 1] pixel units; did you mean {mean[0]:g}/255?")
    return Normalized(model.network, mean, std)
