"""`harness export`: copies a grid's trained weights and defense artifacts out of the cache."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from harness.checkpoints.recorded_defenses import record_defenses
from harness.cli.export_verification import ExportMismatchError, verify_export
from harness.errors import BadInput
from harness.evaluation.model_builder import build_model
from harness.models.wrappers import Normalized, Wrapper
from harness.planning.instantiation import create_model
from harness.planning.planner import Plan
from harness.planning.specs import ModelVariant
from harness.storage.output_files import OutputFiles
from harness.training.api import WEIGHTS_NAME
from harness.training.artifact_cache import BuildContext, NotTrainedError
from harness.training.loop import copy_state_dict
from harness.utils.files import cache_folder
from harness.utils.hashing import compute_digest


def export_weights(plan: Plan, directory: Path) -> Iterator[Path]:
    """Yield each file once it is written. Untrained or rejected models raise `BadInput` last."""
    variants = [variant for variant in plan.variants if variant.training_specs]
    if not variants:
        raise BadInput("nothing in this grid is trained, so there is nothing to export")
    # The ledger stays out of a directory of weights, which is often published as it is.
    ledger = cache if os.access(cache := cache_folder("exports"), os.W_OK) else None
    output_files = OutputFiles(directory, compute_digest(str(directory)), ledger_directory=ledger)
    untrained, problems = [], []
    for variant, stem in zip(variants, _create_file_stems(variants), strict=True):
        build_context, contents = BuildContext(torch.device("cpu"), None), {}
        try:
            model = build_model(variant, build_context)
            with tempfile.TemporaryDirectory() as temporary_directory:
                _write_weights(variant, model, path := Path(temporary_directory, WEIGHTS_NAME))
                contents["safetensors"] = path.read_bytes()
        except NotTrainedError:
            untrained.append(variant.title)
            continue
        except ExportMismatchError as error:
            cached = [path for _, path in build_context.artifacts if path.name == WEIGHTS_NAME]
            location = f" (its trained state dict is cached at {cached[-1]})" if cached else ""
            problems.append(f"cannot export {variant.title}: {error}{location}")
        paths = [item.path for item in build_context.artifacts if item.path.name != WEIGHTS_NAME]
        for suffix, content in [*contents.items(), *((p.name, p.read_bytes()) for p in paths)]:
            output_files.write({f"{stem}.{suffix}": content})
            yield directory / f"{stem}.{suffix}"
    if untrained:
        problems.append(f"not trained yet; run the grid first: {'; '.join(untrained)}")
    if problems:
        raise BadInput("\n".join(problems))


def _create_file_stems(variants: list[ModelVariant]) -> Iterator[str]:
    used_stems: set[str] = set()
    for variant in variants:
        labels = "{dataset}_{model}_{defense}_seed{seed}".format(**variant.labels)
        stem = re.sub(r"[^\w=+-]+", "-", labels).replace("-_", "_")[:200]
        if stem.lower() in used_stems:  # labels that differ only in case or punctuation
            stem += f"-{len(used_stems)}"
        used_stems.add(stem.lower())
        yield stem


def _write_weights(variant: ModelVariant, model: nn.Module, path: Path) -> None:
    """Write the network without the wrappers, so that the file loads as the entry's `weights:`."""
    declared, _ = create_model(variant.base_model.spec, variant.dataset_spec, variant.seed)
    # Wrappers that the model function itself returns are part of its network.
    layers = _list_layers(model)
    layers = layers[: max(1, len(layers) - len(_list_layers(declared.network)) + 1)]
    metadata = record_defenses(layers[::-1])
    safetensors.torch.save_file(copy_state_dict(layers[-1]), path, metadata or None)
    verify_export(variant, model, layers[-1], path)


def _list_layers(model: nn.Module) -> list[nn.Module]:
    """Return the wrappers, outermost first, followed by the innermost module."""
    layers = [model]
    while isinstance(model, Wrapper | Normalized):
        model = model.model if isinstance(model, Wrapper) else model.network
        layers.append(model)
    return layers
