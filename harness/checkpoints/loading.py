"""Reads the state dict of a checkpoint file, and loads it into a network."""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoints.formats import read_checkpoint_file
from harness.checkpoints.key_matching import (
    find_complete_prefixes,
    list_key_mappings,
    remove_wrappers,
)
from harness.checkpoints.pickle_constructors import validate_element_count
from harness.checkpoints.pickle_parser import FormatError
from harness.checkpoints.recorded_defenses import METADATA_KEY, restore_defenses
from harness.checkpoints.state_dicts import (
    TOP_LEVEL,
    format_ambiguity,
    format_names,
    is_extra_state,
    select_state_dict,
)
from harness.errors import BadInput, add_error_context, format_error
from harness.models.model import Model

_WRAPPER_PREFIX = re.compile(r"^(?:module\.|_orig_mod\.)+")  # DataParallel and torch.compile
# Of profilers, weight averaging and batch norm. Inference reads none of them.
_COUNTERS = ("total_ops", "total_params", "n_averaged", "num_batches_tracked")


class Checkpoint(dict[str, Any]):
    """A state dict, and the tensors and metadata that its file stores outside of it."""

    extras: dict[str, Tensor]
    metadata: Mapping[str, str] = {}
    versions: Mapping[str, int] = {}  # by module name; load hooks convert older versions
    is_selected = False  # by the entry's `weights_key`


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """key: the dotted name of a state dict in the file, or of a prefix of its keys."""
    saved, metadata = read_checkpoint_file(path)
    try:
        state, prefix = select_state_dict(saved, key)
    except BadInput as error:
        raise BadInput(f"{path} {error}") from None

    def select_items(mapping: Mapping[Any, Any]) -> dict[str, Any]:
        items = ((f"{name}.", value) for name, value in mapping.items())
        return {
            _WRAPPER_PREFIX.sub("", name.removeprefix(prefix))[:-1]: value
            for name, value in items
            if name.startswith(prefix)
        }

    weights = {k: v for k, v in state.items() if isinstance(v, Tensor) or is_extra_state(k)}
    checkpoint = Checkpoint(select_items(weights))
    if not prefix and len(checkpoint) < len(weights):  # the keys differ only by a wrapper's name
        checkpoint = Checkpoint({str(name): value for name, value in weights.items()})
    with suppress(AttributeError, KeyError, TypeError):  # only `torch.save` stores them
        modules = select_items(vars(state)["_metadata"])
        checkpoint.versions = {name: v["version"] for name, v in modules.items() if "version" in v}
    top_level = saved.items() if isinstance(saved, Mapping) else ()
    checkpoint.extras = {name: value for name, value in top_level if isinstance(value, Tensor)}
    checkpoint.metadata, checkpoint.is_selected = metadata, key is not None
    for name, tensor in checkpoint.items():
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            storage_length = tensor.untyped_storage().nbytes() // tensor.element_size()
            try:
                validate_element_count(tensor.shape, 0 if tensor.is_meta else storage_length)
            except FormatError as error:
                raise BadInput(f"{path}: tensor {name!r}: {error}") from error
    return checkpoint


def apply_checkpoint(model: Model, checkpoint: Checkpoint, path: Path) -> None:
    """Load `checkpoint`, which was read from `path`, into `model.network`.

    The defenses that the file records are applied to the network in place.
    """
    network, problems = model.network, []
    expected = network.state_dict()
    defaults = {key: checkpoint.extras.get(key, expected[key]) for key in model.optional_keys}
    required = [key for key in expected if key not in defaults]
    prefixes = find_complete_prefixes(_list_weights(checkpoint), _list_weights(required))
    # The unprefixed weights were selected, so those of the same network under a prefix were not.
    skipped = tuple(f"{p}." for p in prefixes if p and checkpoint.is_selected and "" in prefixes)
    weights = {key: value for key, value in checkpoint.items() if not key.startswith(skipped)}
    mappings = list_key_mappings(weights, required, dict(network.named_modules()))
    renames: Iterable[Callable[[str], str]] = (mapping.rename for mapping in mappings)
    for rename in [str] if weights.keys() == expected.keys() else renames:
        state: Any = OrderedDict((rename(key), value) for key, value in weights.items())
        if len(state) < len(weights):
            continue  # one tensor would replace another
        state = defaults | state
        for key in list(state):
            if key.startswith(model.unused_keys) or (_is_counter(key) and key not in expected):
                del state[key]
        versions = checkpoint.versions.items()
        state._metadata = {rename(name): {"version": version} for name, version in versions}
        if not (problem := _load_state(network, state)):
            break
        problems.append(problem)
    else:
        raise BadInput(f"{path} {_explain_mismatch(prefixes, problems)}")
    with add_error_context(f"{path}: metadata '{METADATA_KEY}'"):
        restore_defenses(network, checkpoint.metadata.get(METADATA_KEY, "[]"))


def _is_counter(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTERS


def _list_weights(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if not _is_counter(key)]


def _load_state(network: nn.Module, state: dict[str, Any]) -> str:
    """Load `state` through the network's own hooks. Return what does not match, or ""."""
    try:
        missing, unexpected = _call_load_state_dict(network, state)
    except Exception as error:
        mismatched = [
            f"{key} is {tuple(state[key].shape)}, not {tuple(value.shape)}"
            for key, value in network.state_dict().items()
            if key in state and _is_initialized(value) and state[key].shape != value.shape
        ]
        return f"wrong shapes: {format_names(mismatched)}" if mismatched else format_error(error)
    # safetensors stores tied weights under only one of their keys.
    tensors = network.state_dict(keep_vars=True)
    loaded = {id(tensor) for key, tensor in tensors.items() if key not in missing}
    missing = [k for k in missing if not _is_counter(k) and id(tensors.get(k)) not in loaded]
    errors = {"missing keys": missing, "unexpected keys": unexpected}
    return "; ".join(f"{name}: {format_names(keys)}" for name, keys in errors.items() if keys)


def _is_initialized(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _call_load_state_dict(network: nn.Module, state: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the missing and the unexpected keys."""
    if type(network).load_state_dict is nn.Module.load_state_dict:
        return network.load_state_dict(state, strict=False)
    # An override may convert keys, and need not report what it skipped. Its inner calls do.
    results = []
    with network.register_load_state_dict_post_hook(lambda _, result: results.append(result)):
        with suppress(Exception):
            network.load_state_dict(copy.copy(state))
        if not results or any(results[-1]):
            return nn.Module.load_state_dict(network, state, strict=False)
    return [], []


def _explain_mismatch(prefixes: list[str], problems: list[str]) -> str:
    if len(prefixes) > 1:
        return format_ambiguity([prefix or TOP_LEVEL for prefix in prefixes], max(prefixes))
    message = f"does not match the model; {next(iter(problems), 'its keys are ambiguous')}"
    if any(map(remove_wrappers, prefixes)):
        message += f"; to load only the keys below '{prefixes[0]}', set weights_key: {prefixes[0]}"
    return message
