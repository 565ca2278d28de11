"""The `train:` mapping of a grid."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

from harness.config.options import one_or_more

_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Name = Annotated[str, _ANY_CASE]
_FIRST_EPS_SCALE = 0.1


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    epochs: PositiveInt = 10
    batch_size: PositiveInt = 128
    optimizer: Annotated[Literal["adam", "adamw", "sgd"], _ANY_CASE] = "adam"
    lr: PositiveFloat = 1e-3
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9  # sgd only
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    schedule: Annotated[Literal["constant", "cosine", "triangular"], _ANY_CASE] = "constant"
    eps_ramp: Annotated[float, Field(ge=0, lt=1)] = 0  # the fraction of updates before full eps
    precision: Annotated[Literal["auto", "float32", "bfloat16"], _ANY_CASE] = "auto"
    freeze_batch_norm: bool = False  # its running statistics; the affine parameters still train
    augment: Annotated[tuple[_Name, ...], BeforeValidator(one_or_more)] = ()  # task augmentations
    dataset: str | None = None  # a dataset's label; default: the one being tested
    limit: PositiveInt | None = None  # train on the first N samples only
    validation: Annotated[float, Field(ge=0)] = 0  # a fraction if below 1, or else a count

    def compute_lr(self, progress: float) -> float:
        """Return the learning rate after the fraction `progress` of the updates."""
        if self.schedule == "triangular":
            return self.lr * (1 - abs(2 * progress - 1))
        return self.lr * (
            (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1
        )

    def compute_eps_scale(self, progress: float) -> float:
        """Return the factor on a training attack's eps; it starts at `_FIRST_EPS_SCALE`."""
        if progress >= self.eps_ramp:
            return 1
        return _FIRST_EPS_SCALE + (1 - _FIRST_EPS_SCALE) * progress / self.eps_ramp

    def get_key_fields(self) -> dict[str, Any]:
        """Return the fields that determine the weights. No ramp has the key of store format 1."""
        return self.model_dump(exclude={"dataset"} if self.eps_ramp else {"dataset", "eps_ramp"})

    def merge_overrides(self, overrides: "Recipe | None") -> "Recipe":
        update = overrides.model_dump(exclude_unset=True) if overrides else None
        return self.model_copy(update=update) if update else self
