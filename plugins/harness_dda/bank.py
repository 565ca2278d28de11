"""A bank of perturbations, and its safetensors file."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from harness import BadInput, Norm, magnitude

_FORMAT = "1"
_NORM_TOLERANCE = 1.001  # for the rounding error of `adversarial - clean`


@dataclass(frozen=True)
class Bank:
    """`perturbations`, (N, C, H, W) in [0, 1] pixel units, each at most `eps` in `norm`."""

    perturbations: Tensor
    norm: Norm
    eps: float

    def __post_init__(self) -> None:
        shape = tuple(self.perturbations.shape)
        if len(shape) != 4 or 0 in shape:
            raise BadInput(f"a bank's perturbations must be (N, C, H, W), not {shape}")
        if self.norm not in ("linf", "l2"):
            raise BadInput(f"a bank's norm is linf or l2, not '{self.norm}'")
        size = float(magnitude(self.perturbations, self.norm).max())
        if not size <= self.eps * _NORM_TOLERANCE + 1e-5:
            raise BadInput(f"a perturbation has norm {size:g}, but eps={self.eps:g}")
        if not size:
            raise BadInput("each perturbation in the bank is zero; is its model's gradient zero?")

    @classmethod
    def from_batches(cls, batches: Iterable[Tensor], norm: Norm, eps: float) -> "Bank":
        """Concatenate `batches`, one perturbation per view, cropped to the smallest size."""
        tensors = [batch.detach().flatten(0, -4).cpu() for batch in batches]
        height, width = (min(tensor.shape[axis] for tensor in tensors) for axis in (2, 3))
        return cls(torch.cat([tensor[..., :height, :width] for tensor in tensors]), norm, eps)

    def save(self, path: str | Path) -> None:
        metadata = {"dda_bank": _FORMAT, "norm": self.norm, "eps": repr(float(self.eps))}
        save_file({"perturbations": self.perturbations.contiguous()}, path, metadata)

    @classmethod
    def load(cls, path: str | Path) -> "Bank":
        if not Path(path).is_file():
            raise BadInput(f"no such bank file: {path}")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("dda_bank") != _FORMAT:
                    raise BadInput(f"{path} is not a DDA bank, or is from a newer release")
                perturbations = file.get_tensor("perturbations").float()
            return cls(perturbations, metadata["norm"], float(metadata["eps"]))
        except (SafetensorError, KeyError, ValueError) as error:
            raise BadInput(f"{path} is truncated, damaged or not a safetensors file") from error
