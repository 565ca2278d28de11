"""Calls the function of a dataset or model entry, and applies the entry's settings."""

from dataclasses import replace

import torch
from torch import nn

from harness.checkpoints.loading import apply_checkpoint, read_checkpoint
from harness.config.options import to_list
from harness.data.conversion import to_dataset
from harness.data.sample_digests import SampleSource
from harness.data.subset import Subset, select_subset
from harness.errors import BadInput, did_you_mean
from harness.models.feature_hooks import attach_taps
from harness.models.interface import InputConverter, OutputConverter
from harness.models.model import Model, add_normalization, to_model
from harness.models.modes import set_mode
from harness.models.traversal import move_model
from harness.models.wrappers import Picked
from harness.planning.component_spec import ComponentSpec
from harness.planning.specs import DatasetSpec
from harness.registry.loader import Loader
from harness.tracing.dependencies import Dependencies
from harness.utils.hashing import compute_digest
from harness.utils.rng import seed_globals


def load_dataset(spec: ComponentSpec, seed: int, loader: Loader) -> DatasetSpec:
    seed_globals(0)
    settings, origin = spec.settings, compute_origin(spec, seed)
    source = SampleSource(spec.list_paths(seed), spec.code.is_built_in)
    source.dependencies.update(spec.code.dependencies)
    dataset = to_dataset(source.dependencies.call(spec.bind(seed)), settings["task"])
    task = loader.load("task", dataset.task)
    source = replace(source, collate=(task_instance := task.call()).collate)
    test = select_subset(dataset.test, origin, settings["limit"], settings["sample"], seed, source)
    _ = test.key  # reads every sample, so that a bad one stops the run here
    slices = _get_slices(test, to_list(settings["slice_by"]))
    gallery = _select_gallery_samples(test, settings["pictures"], dataset.is_public)
    task_fields, size = (task_instance, task.key, task.dependencies), test.read(0).inputs.numel()
    return DatasetSpec(spec, dataset, *task_fields, test, size, slices, gallery)


def compute_origin(dataset: ComponentSpec, seed: int) -> str:
    """Hash the code and options. Paths count by name, since the samples themselves are hashed."""
    return compute_digest(dataset.code.key, repr(dataset.resolve_options(seed)))


def _get_slices(test: Subset, tags: list[str]) -> dict[str, list[str]]:
    for tag in tags:
        if tag not in test.split.tags:
            hint = did_you_mean(tag, test.split.tags)
            raise BadInput(f"there is no tag '{tag}' to slice by; {hint}")
    return {tag: test.select_values(test.split.tags[tag]) for tag in tags}


def _select_gallery_samples(
    test: Subset, requested: bool | list[str] | None, is_public: bool
) -> bool | list[int]:
    if not isinstance(requested, list):
        return is_public if requested is None else requested
    positions = {name: position for position, name in enumerate(test.ids)}
    for name in requested:
        if name not in positions:
            hint = did_you_mean(name, test.ids[:20])
            raise BadInput(f"'pictures': no test sample has the id '{name}'; {hint}")
    return [positions[name] for name in requested]


def create_model(spec: ComponentSpec, data: DatasetSpec, seed: int) -> tuple[Model, nn.Module]:
    """Return the model as its function declared it, and as a float32 module on [0, 1] pixels."""
    path = spec.resolve_setting("weights", seed)
    if (key := spec.settings["weights_key"]) and not path:
        raise BadInput("'weights_key' selects a state dict in 'weights', which is not set")
    checkpoint = read_checkpoint(path, key) if path else None
    seed_globals(seed)
    build = spec.bind(seed, dataset=data.dataset, checkpoint=checkpoint)
    with Dependencies(shares_reads=False):  # each entry may name a different weights file
        model = to_model(build())
    network = set_mode(move_model(model.network, torch.float32))
    if checkpoint is not None:
        apply_checkpoint(model, checkpoint, path)
    if taps := spec.settings["taps"] or model.taps:
        attach_taps(network, taps)
    normalize, channels = spec.settings["normalize"], data.test.read(0).inputs.shape[-3]
    if normalize and not {len(normalize.mean), len(normalize.std)} <= {1, channels}:
        raise BadInput(f"'normalize' needs a mean and std for each of {channels} channels")
    interface, output = spec.settings["interface"], spec.settings["output"]
    if interface and interface.input_range and (normalize or model.std is not None):
        raise BadInput("'interface.input_range' conflicts with the model's normalization; keep one")
    network = InputConverter(network, interface) if interface else network
    module = add_normalization(replace(model, network=network), normalize)
    module = module if output is None else Picked(module, output)
    return model, set_mode(OutputConverter(module, interface) if interface else module)
