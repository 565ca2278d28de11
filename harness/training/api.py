"""The training API of defenses: batches, the training loop and cached artifacts."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from harness.attacks.target import Target
from harness.data.batching import Batch, rebatch_chunks
from harness.data.dataset import Sample
from harness.data.subset import Subset
from harness.errors import BadInput
from harness.fingerprints.behavior_probe import Probe, probe_model
from harness.models.modes import as_deployed
from harness.models.wrappers import InputCopyingWrapper, get_search_model
from harness.tasks.task import Task
from harness.tracing.dependencies import Dependencies
from harness.training.artifact_cache import (
    CHECKPOINTS_NAME,
    Artifact,
    BuildContext,
    CacheEntry,
    NotTrainedError,
)
from harness.training.attack_pass import TrainingAttackPass
from harness.training.loop import Loss, TrainingLoop, copy_state_dict
from harness.training.recipe import Recipe
from harness.utils.caching import ByteLimitedCache
from harness.utils.device import get_hardware_name
from harness.utils.hashing import compute_digest
from harness.utils.rng import seed_globals

VERSION = 2  # increment it when the same recipe would train different weights
WEIGHTS_NAME = "weights.safetensors"
_PRELOAD_BYTES = 2**30
# Small batches are transformed several at a time, since most of the cost is per call.
_CHUNK_BATCHES, _CHUNK_VALUES = 16, 2**23

Transform = Callable[[Batch], Tensor]


@dataclass(eq=False)
class Training:
    """Training data, loop and cache, injected into a defense that has a `training` parameter."""

    task: Task
    recipe: Recipe
    seed: int
    _samples: Subset
    _key: str  # digest of the code and options of the component that trains
    _stage: str
    _title: str
    _build_context: BuildContext
    _dependencies: Dependencies  # what building the model has used so far
    _probe_upstreams: Callable[[int], dict[str, Probe]]
    _is_built_in: bool  # whether only built-in components train, whose keys cover all they use
    _on_epoch_end: Callable[[], None] = lambda: None
    _eps_scale: float = 1
    _call_counter: Iterator[int] = field(default_factory=itertools.count)
    _attack_pass: TrainingAttackPass | None = None

    @property
    def device(self) -> torch.device:
        return self._build_context.device

    def fit(
        self, model: nn.Module, *, transform: Transform | None = None, loss: Loss | None = None
    ) -> nn.Module:
        """Train `model` in place, or load its cached weights, and return it in eval mode.

        transform: batch -> the inputs to train on. It runs ahead of the optimizer, on several
            batches at once, so put anything that depends on the model in `loss`.
        loss: (model, batch) -> (N,) losses. Default: `task_loss`.
        """
        compute_loss, batches = loss or self.task_loss, partial(self.batches, transform=transform)

        def train(directory: Path) -> dict[str, Any]:
            progress = self._build_context.progress
            assert progress
            count, title = len(self._positions["train"]), f"training {self._title}"
            probe = next(self._read_batches(self._positions["train"], 2))
            with progress.track_step(title, self.recipe.epochs * count) as advance:
                setup = model, self.task, self.recipe, self.seed, compute_loss
                callbacks = advance, partial(setattr, self, "_eps_scale")
                loop = TrainingLoop(*setup, batches, self.validation_batches, count, *callbacks)
                self._attack_pass = TrainingAttackPass(model, self.task, self.recipe, probe, count)
                try:
                    return loop.run(probe, directory / "epoch.pt")
                finally:
                    self._attack_pass = None

        def trace_step() -> bool:
            initial_state = copy_state_dict(model)
            try:
                with as_deployed(model):
                    compute_loss(model, next(batches(0)))
            finally:
                model.load_state_dict(initial_state)
            return True

        return self._train_or_load(model, train, trace_step)

    def cached(self, model: nn.Module, train: Callable[[Path], Any]) -> nn.Module:
        """Cache a custom training loop: `train(checkpoint_directory)` updates `model` in place.

        It is called only on a cache miss. The directory persists if the process is killed. For
        the report, `train` may return {"epochs": [{"loss": ..., "seconds": ...}, ...]}.
        """
        return self._train_or_load(model, train, lambda: False)

    def _train_or_load(
        self, model: nn.Module, train: Callable[[Path], Any], trace_step: Callable[[], bool]
    ) -> nn.Module:
        def write_weights(path: Path) -> Any:
            (directory := path.with_name(CHECKPOINTS_NAME)).mkdir(exist_ok=True)
            history = train(directory)
            safetensors.torch.save_file(copy_state_dict(model), path)
            return history

        def probe_models(variant: int) -> dict[str, Probe]:
            probe = probe_model(self.task, model, self._samples, self.device, variant)
            return {"initial model": probe} | self._probe_upstreams(variant)

        recipe, call_index = self.recipe.get_key_fields(), next(self._call_counter)
        key = compute_digest(self._key, call_index, model, recipe, self._samples.key, self.seed)
        entry = CacheEntry(key, WEIGHTS_NAME, self._dependencies, probe_models, trace_step)
        path = self._find_or_create(self._stage, entry, write_weights)
        model.load_state_dict(safetensors.torch.load_file(path))
        model.zero_grad()
        return model.eval()

    def file(self, name: str, key: str, make: Callable[[Path], Any]) -> Path:
        """Return a cached file, which `make(path)` writes once per `key` for all grids and models.

        Its time counts as training cost, and `harness export` copies it under `name`.
        """
        entry = CacheEntry(compute_digest(name, key), name, Dependencies(), self._probe_upstreams)
        return self._find_or_create(Path(name).stem, entry, make)

    def _find_or_create(self, stage: str, entry: CacheEntry, write: Callable[[Path], Any]) -> Path:
        context, store = self._build_context, self._build_context.artifact_store
        entry = replace(entry, key=compute_digest(VERSION, entry.key), force=context.force)
        if self._is_built_in:
            entry.trace_step = lambda: True
        path = entry.find_artifact()
        if store and not path:
            store.download(entry.key, entry.select_path().parent)
            path = entry.find_artifact()
        if not path:
            if context.progress is None:
                raise NotTrainedError(next(iter(entry.rejections), ""))
            with entry.create_lock():
                if not (path := entry.find_artifact()):  # a concurrent run may have created it
                    for reason in list(entry.rejections)[-1:]:
                        context.progress.log(f"{self._title}: recomputing {stage}, since {reason}")
                    path = entry.create(partial(self._write_artifact, entry, write))
        if store:
            store.upload(entry.key, path)
        context.artifacts.append(Artifact(stage, path))
        seed_globals(self.seed)  # later random values must not depend on a cache hit
        return path

    def _write_artifact(self, entry: CacheEntry, write: Callable[[Path], Any], path: Path) -> Any:
        """Call `write(path)`, and return its history with the duration and the hardware."""
        seed_globals(self.seed)
        start_time, outer_callback = time.perf_counter(), self._on_epoch_end
        self._on_epoch_end = entry.save_progress
        try:
            history = result if isinstance(result := write(path), dict) else {}
        finally:
            self._on_epoch_end = outer_callback
        seconds = time.perf_counter() - start_time
        return {"seconds": seconds, **history, "hardware": get_hardware_name(self.device)}

    def task_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the task's (N,) losses of `model` on `batch`."""
        return self.task.loss(self.task.output(model, batch.inputs, batch.truth), batch.truth)

    def target(self, model: nn.Module, batch: Batch) -> Target:
        """Return a `Target` for attacking `model` on `batch`, with a new random seed.

        An `Attack` on it follows the recipe's `eps_ramp`.
        """
        search: dict[str, Any] = {
            "seed": int(torch.randint(2**62, ())),
            "eps_scale": self._eps_scale,
        }
        if self._attack_pass:
            search_pass = self._attack_pass.select_pass(model)
            search["get_search_pass"] = lambda is_exact: search_pass
        model = InputCopyingWrapper(get_search_model(model))
        return Target.of(self.task, model, batch.truth, batch.ids, **search)

    def batches(
        self, epoch: int, transform: Transform | None = None, size: int | None = None
    ) -> Iterator[Batch]:
        """Yield the shuffled, augmented training batches of `epoch`, without validation samples.

        size: the batch size, by default the recipe's.
        """
        size = size or self.recipe.batch_size
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self._positions["train"])
        if self._samples.split.shapes is not None:
            groups = self._samples.group_by_shape(order.tolist(), size)
            order = np.concatenate([groups[index] for index in rng.permutation(len(groups))])
        elif len(order) % size == 1 and len(order) > 1:
            order = order[:-1]  # batch norm cannot train on one sample
        batch_count = _CHUNK_VALUES // (size * self._samples.read(0).inputs.numel())
        chunks = self._read_batches(order.tolist(), size * max(1, min(batch_count, _CHUNK_BATCHES)))
        # Frames of different sizes are in separate chunks, but form full batches after cropping.
        yield from rebatch_chunks((self._augment_chunk(chunk, transform) for chunk in chunks), size)
        self._on_epoch_end()

    def _augment_chunk(self, chunk: Batch, transform: Transform | None) -> Batch:
        for name in self.recipe.augment:
            chunk = self.task.augmentations[name](chunk)
        return replace(chunk, inputs=transform(chunk)) if transform else chunk

    def validation_batches(self) -> Iterator[Batch]:
        """Yield the samples that the recipe's `validation` holds out, without augmentation."""
        return self._read_batches(self._positions["validation"], self.recipe.batch_size)

    def _read_batches(self, positions: list[int], size: int) -> Iterator[Batch]:
        samples = self._samples.read_all(positions)
        if cache := self._preloaded:
            samples = ((n, cache.get(n) or self._samples.read(n)) for n in positions)
        return self._samples.collate_batches(samples, size, self.device)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        count, requested = len(self._samples), self.recipe.validation
        holdout_count = math.ceil(requested * count if requested < 1 else requested)
        if holdout_count >= count:
            raise BadInput(f"'validation' holds out {holdout_count} of {count} training samples")
        order = np.random.default_rng(0).permutation(count).tolist()
        return {"train": sorted(order[holdout_count:]), "validation": sorted(order[:holdout_count])}

    @cached_property
    def _preloaded(self) -> ByteLimitedCache[int, Sample] | None:
        """The samples, read once in their stored order, unless they exceed `_PRELOAD_BYTES`."""
        if self._samples.read(0).inputs.nbytes * len(self._samples) > _PRELOAD_BYTES:
            return None
        cache = ByteLimitedCache[int, Sample](_PRELOAD_BYTES)
        for position, sample in self._samples.read_all(range(len(self._samples))):
            cache.put(position, sample, sample.inputs.nbytes)
        return cache
