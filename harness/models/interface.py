"""Converts between a task's calling convention and that of a user's network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
)
from torch import Tensor, nn
from torch.nn import functional as F

from harness.config.options import one_or_more
from harness.errors import Unsuitable
from harness.models.wrappers import Wrapper

_Keys = Annotated[list[str], BeforeValidator(one_or_more), Field(min_length=1)]


class Interface(BaseModel):
    """A model entry's `interface`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    input_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The network's values for black and white."""
    pad_multiple: PositiveInt = 1
    pad_sides: Literal["bottom-right", "top-right", "all"] = "bottom-right"
    pad_mode: Literal["replicate", "zeros"] = "replicate"
    input_keys: _Keys | None = None
    """The network takes one mapping, which has each view under these keys."""
    keywords: dict[str, Any] = {}
    output_channel: NonNegativeInt | None = None
    output_scale: float = 1

    @field_validator("input_range")
    @classmethod
    def _validate_range(cls, bounds: list[float] | None) -> list[float] | None:
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError("the minimum must be less than the maximum")
        return bounds

    @field_validator("input_keys")
    @classmethod
    def _validate_keys(cls, keys: list[str] | None) -> list[str] | None:
        if keys and len(set(keys)) < len(keys):
            raise ValueError("each view needs a different key")
        return keys

    @field_validator("output_scale")
    @classmethod
    def _validate_scale(cls, scale: float) -> float:
        if scale == 0:
            raise ValueError("it must not be zero")
        return scale

    def compute_padding(self, size: Sequence[int]) -> tuple[int, int, int, int]:
        """Return the left, right, top and bottom padding for images of `size`, (H, W)."""
        rows, columns = (-side % self.pad_multiple for side in size)
        left = columns // 2 if self.pad_sides == "all" else 0
        top = {"bottom-right": 0, "top-right": rows, "all": rows // 2}[self.pad_sides]
        return left, columns - left, top, rows - top


class _InterfaceWrapper(Wrapper):
    def __init__(self, model: nn.Module, interface: Interface) -> None:
        super().__init__(model)
        self.interface = interface
        self.description = repr(interface)  # a str attribute, so that the model's digest covers it


class InputConverter(_InterfaceWrapper):
    """Directly wraps the network, so that the padding follows any normalization."""

    def forward(self, *views: Tensor, **keywords: Any) -> Any:
        inputs: list[Any] = list(map(self._convert_view, views))
        if (keys := self.interface.input_keys) is not None:
            if len(keys) != len(views):
                counts = f"{len(keys)} keys, but the task has {len(views)} views"
                raise Unsuitable(f"'interface.input_keys' has {counts}")
            inputs = [dict(zip(keys, inputs, strict=True))]
        return self.model(*inputs, **self.interface.keywords, **keywords)

    def _convert_view(self, view: Tensor) -> Tensor:
        if bounds := self.interface.input_range:
            view = bounds[0] + (bounds[1] - bounds[0]) * view
        if any(padding := self.interface.compute_padding(view.shape[-2:])):
            view = F.pad(view, padding, self.interface.pad_mode.replace("zeros", "constant"))
        return view


class OutputConverter(_InterfaceWrapper):
    """Selects a channel of the output, removes the padding from it, and scales it."""

    def forward(self, *views: Tensor, **keywords: Any) -> Any:
        height, width = views[0].shape[-2:]
        left, right, top, bottom = self.interface.compute_padding((height, width))
        channel, scale = self.interface.output_channel, self.interface.output_scale

        def convert_output(output: Tensor) -> Tensor:
            if channel is not None:
                if output.dim() != 4 or channel >= output.shape[1]:
                    raise Unsuitable(
                        f"'interface.output_channel' is {channel}, but the output's shape is "
                        f"{tuple(output.shape)}, not (N, C, H, W) with C > {channel}"
                    )
                output = output[:, channel]
            if output.shape[-2:] == (top + height + bottom, left + width + right):
                output = output[..., top : top + height, left : left + width]
            return output if scale == 1 else scale * output

        return _map_tensors(convert_output, self.model(*views, **keywords))


def _map_tensors(function: Callable[[Tensor], Tensor], node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _map_tensors(function, item) for key, item in node.items()}
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(_map_tensors(function, item) for item in node)
    return function(node) if isinstance(node, Tensor) else node
