"""Verifies that code from other directories does not change a model.

Import scopes separate modules, but not a library's global state: a model registry, an environment
variable or a patched class. So each directory's models are also built in a process of their own,
and must behave the same there. Run as a module, this file is that process.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from harness.config.grid import Entry
from harness.errors import BadInput
from harness.fingerprints import behavior_probe
from harness.fingerprints.behavior_probe import Probe, probe_model
from harness.models.modes import freeze_model
from harness.models.traversal import move_model
from harness.planning.component_spec import ComponentSpec
from harness.planning.instantiation import create_model, load_dataset
from harness.planning.specs import BaseModelSpec, DatasetSpec, ModelVariant
from harness.planning.sweeps import expand_entry
from harness.registry.discovery import Registry
from harness.registry.import_scopes import restore_caller_scope
from harness.registry.loader import Loader
from harness.utils.files import cache_folder, read_json, write_json
from harness.utils.hashing import compute_digest
from harness.utils.precision import use_default_numerics

_ModelRequest = tuple[tuple[Entry, str], tuple[Entry, str], int]
"""The entry and label of a dataset, those of a model, and the seed."""


def check_isolation(variants: Sequence[ModelVariant], grid_directory: Path, plugins: Any) -> None:
    """Raise `BadInput` if a model of `variants` differs from the same model built alone."""
    defenses = [spec for variant in variants for spec in variant.defense.walk_specs()]
    codes = [spec.code for spec in [*(v.base_model.spec for v in variants), *defenses]]
    directories = {code.directory for code in codes} - {None}
    if len(directories) < 2 and not any(code.is_submitted for code in codes):
        return
    bases: dict[Path | None, dict[ComponentSpec, BaseModelSpec]] = {}
    for base in (variant.base_model for variant in variants):
        is_alone = directories == {base.spec.code.directory}
        if not is_alone and isinstance(base.spec.entry.use, str):
            bases.setdefault(base.spec.code.directory, {}).setdefault(base.spec, base)
    code_keys = sorted({code.key for code in codes})
    pending = []
    for group in (list(by_spec.values()) for by_spec in bases.values()):
        probes = [_probe_stable_behavior(base) for base in group]
        key = compute_digest(code_keys, [base.key for base in group], probes)
        if not read_json(marker := cache_folder("isolation") / key):
            pending.append((group, probes, marker))

    restore_caller_scope()  # subprocesses inherit the search path and working directory

    def probe_isolated(group: list[BaseModelSpec]) -> list[Probe]:
        return _probe_in_subprocess(list(map(_create_request, group)), grid_directory, plugins)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        results = list(threads.map(probe_isolated, [group for group, *_ in pending]))
    for (group, probes, marker), isolated_probes in zip(pending, results, strict=True):
        for base, shared, isolated in zip(group, probes, isolated_probes, strict=False):
            if sketch := behavior_probe.find_probe_difference(shared, isolated):
                raise BadInput(
                    f"{base.spec.location} has another {sketch} in this run than when it is loaded "
                    "alone, so code from another directory changes it through shared state, such "
                    "as a library's model registry, an environment variable or a patched class; "
                    "give each directory a run of its own, and merge them with 'harness report'"
                )
        with suppress(OSError):
            write_json(marker, bool(isolated_probes))


def _create_request(base: BaseModelSpec) -> _ModelRequest:
    dataset, model = base.dataset_spec.spec, base.spec
    return (dataset.entry, dataset.label), (model.entry, model.label), base.seed


def _probe_spec(spec: ComponentSpec, data: DatasetSpec, seed: int, probe_variant: int = 0) -> Probe:
    with use_default_numerics():
        model = move_model(freeze_model(create_model(spec, data, seed)[1]), torch.device("cpu"))
        return probe_model(data.task, model, data.test, torch.device("cpu"), probe_variant)


def _probe_stable_behavior(base: BaseModelSpec) -> Probe:
    """Without what differs between two constructions in one process."""
    probes = (_probe_spec(base.spec, base.dataset_spec, base.seed, index) for index in (0, 1))
    return behavior_probe.remove_unstable_sketches(*probes)


def _probe_in_subprocess(
    requests: list[_ModelRequest], grid_directory: Path, plugins: Any
) -> list[Probe]:
    """Empty if the models cannot be built there, as when they need the caller's state."""
    with tempfile.TemporaryDirectory() as directory, suppress(Exception):
        path = Path(directory, "probes.json")
        search_path = [entry for entry in sys.path if entry]
        arguments = cloudpickle.dumps((requests, grid_directory, plugins))
        message = pickle.dumps((search_path, torch.get_num_threads(), arguments))
        command = [sys.executable, "-P", "-m", __name__, str(path)]
        subprocess.run(command, input=message, capture_output=True, check=True)
        return read_json(path) or []
    return []


def _probe_requests(result_path: Path) -> None:
    sys.path[:], thread_count, arguments = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(thread_count)
    requests, grid_directory, plugins = pickle.loads(arguments)
    with closing(Loader(Registry(plugins), grid_directory)) as loader:

        def find_spec(entry: Entry, label: str) -> ComponentSpec:
            return next(spec for spec in expand_entry(entry, loader) if spec.label == label)

        probes = []
        for dataset, model, seed in requests:
            data = load_dataset(find_spec(*dataset), seed, loader)
            probes.append(_probe_spec(find_spec(*model), data, seed))
    write_json(result_path, probes)


if __name__ == "__main__":
    _probe_requests(Path(sys.argv[1]))
