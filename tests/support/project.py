"""A user's project directory, and the locations of the repository and the real data."""

import os
import textwrap
from pathlib import Path

import numpy as np
import torch
from typer.testing import CliRunner

import harness
from harness.cli.app import app

ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = Path(os.environ.get("HARNESS_DATA", ROOT.parent / "shared" / "data"))
MODEL_SOURCE = """
import torch
from torch import nn

def linear(gain: float = 1.0):
    net = nn.Sequential(nn.Flatten(), nn.Linear(48, 3))
    generator = torch.Generator().manual_seed(0)
    net[1].weight.data = gain * torch.randn(3, 48, generator=generator)
    net[1].bias.data = -0.5 * net[1].weight.data.sum(1)
    return net
"""


class Project:
    """A user's directory: 40 random 4x4 images, and a linear model with 90% accuracy on them."""

    def __init__(self, directory):
        self.directory = directory
        self.output_directory = directory / "out"
        self.write("nets.py", MODEL_SOURCE)
        scope = {}
        exec(MODEL_SOURCE, scope)
        self.model = scope["linear"]().requires_grad_(False)
        self.images = np.random.default_rng(0).integers(64, 192, (40, 4, 4, 3), dtype=np.uint8)
        self.inputs = torch.from_numpy(self.images).permute(0, 3, 1, 2).contiguous() / 255
        self.labels = self.model(self.inputs).argmax(1).numpy()
        self.labels[::10] = (self.labels[::10] + 1) % 3
        self.save_data()

    def save_data(self, name="data.npz", **overrides):
        np.savez(
            self.directory / name, **{"images": self.images, "labels": self.labels} | overrides
        )

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def create_grid(self, **sections):
        defaults = {
            "datasets": [{"use": "arrays", "path": "data.npz"}],
            "models": ["nets.py:linear"],
        }
        return defaults | sections

    def run(self, *, dry_run=False, batch_size=None, plugins=(), out=None, **sections):
        options = {"dry_run": dry_run, "batch_size": batch_size, "plugins": plugins}
        return harness.run(
            self.create_grid(**sections), out=out or self.output_directory, quiet=True, **options
        )

    def run_cli(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)))

    def compute_exact_accuracy(self, norm, eps):
        """The exact robust accuracy. At the tests' eps, no pixel is clipped to 0 or 1."""
        weight, logits = self.model[1].weight, self.model(self.inputs)
        labels = torch.from_numpy(self.labels)
        differences = weight[None] - weight[labels][:, None]
        dual_norms = differences.norm(1 if norm == "linf" else 2, dim=2)
        margins = logits - logits.gather(1, labels[:, None]) + eps * dual_norms
        return float((margins.scatter(1, labels[:, None], -1).amax(1) < 0).double().mean())
