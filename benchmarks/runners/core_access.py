"""The runners' only calls into the core's planning, model building and execution."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from patches import disable_runtime_tuning

from harness.config.grid import read_grid
from harness.data.subset import select_subset
from harness.evaluation import model_builder
from harness.evaluation.base_model_builder import build_base_model
from harness.evaluation.context import create_context
from harness.execution.run_context import RunOptions, create_run_context
from harness.planning.sweeps import expand_entry
from harness.registry.discovery import Registry
from harness.registry.loader import Loader
from harness.training.artifact_cache import BuildContext

CPU = torch.device("cpu")
BASELINE_BATCH_SIZE = 512


@contextmanager
def open_run(grid, output_directory):
    """Plan `grid`, and yield its model variants and a function that runs them."""
    with create_run_context(read_grid(grid), output_directory, "cpu") as run:
        yield run.plan.variants, lambda: run.run(RunOptions(quiet=True, debug=True))


@contextmanager
def open_variant(grid):
    """Yield the only model variant of `grid`."""
    with tempfile.TemporaryDirectory() as directory, open_run(grid, directory) as ([variant], _):
        yield variant


def build_model(variant):
    return model_builder.build_model(variant, BuildContext(CPU, None))


def read_test_batches(variant, batch_size=BASELINE_BATCH_SIZE):
    return list(variant.dataset_spec.test.read_batches(batch_size, CPU))


@contextmanager
def open_target(grid):
    """Yield the variant, its probe batch's inputs, and a function that creates their `Target`."""
    with open_variant(grid) as variant:
        context = create_context(variant, build_model(variant), CPU, None)
        batch = context.probe
        yield variant, batch.inputs, lambda: context.create_target(batch.truth, batch.ids)


def load_for_attack(grid):
    """Return a baseline's unoptimized model, its (inputs, labels) batches and the attack specs."""
    with disable_runtime_tuning(), open_variant(grid) as variant:
        model = build_model(variant).requires_grad_(True)
        batches = [(batch.inputs, batch.truth) for batch in read_test_batches(variant)]
        return model, batches, variant.attack_specs


def load_for_training(grid):
    """Return a baseline's base model, recipe, training samples and test batches."""
    with disable_runtime_tuning(), open_variant(grid) as variant:
        model = build_base_model(variant.base_model, BuildContext(CPU, None))
        [spec] = variant.training_specs
        samples = [spec.samples.read(index) for index in range(len(spec.samples))]
        return model, spec.recipe, samples, read_test_batches(variant)


def resolve_dataset(grid):
    """Return a function that opens the only dataset of `grid`."""
    [entry] = read_grid(grid | {"models": ["small-cnn"]}).entries["dataset"]
    [spec] = expand_entry(entry, Loader(Registry(), Path()))
    return lambda: spec.bind(0)()


def iterate_batches(split, batch_size):
    return select_subset(split, "").read_batches(batch_size, CPU)
