"""The samples that a grid selects from a split: validation, hashing and batched reading."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from harness.data.batching import Batch
from harness.data.dataset import Sample, Split
from harness.data.sample_digests import SampleSource, load_or_compute_digests
from harness.errors import BadInput, add_error_context
from harness.utils.caching import ByteLimitedCache
from harness.utils.hashing import compute_digest
from harness.utils.pytree import move_to_device, send_tensor

_CACHE_BYTES = 64 * 2**20  # enough for CIFAR's test split
_SAMPLE_OVERHEAD_BYTES = 1000
RANGE_TOLERANCE = 1e-3  # outside [0, 1]: the spacing of float16, a quarter of a gray level
_MIN_THREADED_BYTES = 2**15  # for a smaller sample, threads mostly wait for the GIL
_PREFETCH_PER_THREAD, _PREFETCH_BYTES = 16, 16 * 2**20
# Every attack reads the same samples again. Only the most recently read subset has a cache.
_caches: WeakKeyDictionary["Subset", ByteLimitedCache[int, Sample]] = WeakKeyDictionary()
_cache_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Subset:
    """A position is an index into `indices`, which holds indices into `split`."""

    split: Split
    indices: Sequence[int]
    origin: str  # digest of the code and options that created the split
    source: SampleSource = field(default_factory=SampleSource)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def ids(self) -> list[str]:
        return self.select_values(self.split.ids)

    def select_values(self, per_sample: Sequence[Any]) -> list[str]:
        return [str(per_sample[index]) for index in self.indices]

    def group_by_shape(self, positions: Iterable[int], size: int) -> list[list[int]]:
        """Split `positions` into batches of at most `size` with equal `Split.shapes`."""
        assert self.split.shapes is not None
        groups: dict[tuple[int, ...], list[int]] = {}
        for position in positions:
            groups.setdefault(tuple(self.split.shapes[self.indices[position]]), []).append(position)
        return [list(batch) for group in groups.values() for batch in batched(group, size)]

    def read(self, position: int) -> Sample:
        if (cache := _caches.get(self)) and (sample := cache.get(position)):
            return sample
        try:
            inputs, truth = self.source.dependencies.call(self.split.read, self.indices[position])
            sample = Sample(_validate_pixels(inputs), truth)
        except (Exception, SystemExit):
            # Around every read, this context manager would add 10% for small samples.
            with add_error_context(f"sample {self.ids[position]}"):
                raise
        with _cache_lock:
            if (cache := _caches.get(self)) is None:
                _caches.clear()
                cache = _caches[self] = ByteLimitedCache(_CACHE_BYTES)
            cache.put(position, sample, sample.inputs.nbytes + _SAMPLE_OVERHEAD_BYTES)
        return sample

    def read_all(self, positions: Iterable[int]) -> Iterator[tuple[int, Sample]]:
        """Yield in order. No reader thread runs during a yield, where it would slow a CPU model."""
        pending, thread_count = iter(positions), torch.get_num_threads()
        for position in pending:
            yield position, (sample := self.read(position))
            byte_count = sample.inputs.nbytes
            if self.split.is_thread_safe and thread_count > 1 and byte_count > _MIN_THREADED_BYTES:
                count = min(_PREFETCH_PER_THREAD * thread_count, _PREFETCH_BYTES // byte_count)
                for chunk in batched(pending, max(thread_count, count)):
                    with ThreadPoolExecutor(thread_count) as pool:
                        samples = list(pool.map(self.read, chunk))
                    yield from zip(chunk, samples, strict=True)

    @property
    def key(self) -> str:
        """Digest of the samples' content. Computing it also validates every sample."""
        return self._digests[0]

    @property
    def fingerprints(self) -> list[str]:
        """A short digest of each sample's pixels at 8 bits, independent of their dtype."""
        return self._digests[1].split()

    @cached_property
    def _digests(self) -> list[str]:
        split = self.origin, self.source, self.ids, self.split.files
        return load_or_compute_digests(
            *split, lambda position: compute_digest(self.read(position)), self._hash_samples
        )

    def _hash_samples(self) -> list[str]:
        key, fingerprints = compute_digest(self.ids), []
        for _, (inputs, truth) in self.read_all(range(len(self))):
            key = compute_digest(key, pixel_digest := compute_digest(inputs), truth)
            if inputs.dtype != torch.uint8:
                pixel_digest = compute_digest((inputs * 255).round().to(torch.uint8))
            fingerprints.append(pixel_digest[:12])
        return [key, " ".join(fingerprints)]

    def read_batches(
        self, size: int, device: torch.device, positions: Iterable[int] | None = None
    ) -> Iterator[Batch]:
        samples = self.read_all(range(len(self)) if positions is None else positions)
        return self.collate_batches(samples, size, device)

    def collate_batches(
        self, samples: Iterable[tuple[int, Sample]], size: int, device: torch.device
    ) -> Iterator[Batch]:
        """Stack at most `size` consecutive samples of one shape and dtype, without padding."""
        stacks = _stack_samples(samples, size, self.source.collate)
        if device.type != "cpu" and self.split.is_thread_safe:
            stacks = _prefetch(stacks)
        for positions, pixels, truth in stacks:
            inputs = send_tensor(pixels, device).contiguous()
            inputs = inputs.float().div_(255) if inputs.dtype == torch.uint8 else inputs
            ids = [self.ids[position] for position in positions]
            yield Batch(positions, ids, inputs, move_to_device(truth, device))


def _stack_samples(
    samples: Iterable[tuple[int, Sample]], size: int, collate: Callable[[Sequence[Any]], Any]
) -> Iterator[tuple[list[int], Tensor, Any]]:
    for _, group in groupby(samples, lambda item: (item[1].inputs.shape, item[1].inputs.dtype)):
        for items in batched(group, size):
            inputs, truths = zip(*(sample for _, sample in items), strict=True)
            yield [position for position, _ in items], torch.stack(inputs), collate(truths)


def _prefetch[T](items: Iterator[T]) -> Iterator[T]:
    """Compute each next item in a thread, while the caller works on the current one."""
    with ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            future = pool.submit(lambda: next(items, None))
            yield item
            item = future.result()


def select_subset(
    split: Split,
    origin: str,
    limit: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    source: SampleSource | None = None,
) -> Subset:
    count = len(split.ids)
    if not count:
        raise BadInput("there are no samples")
    if len(set(split.ids)) < count:
        raise BadInput("two samples have the same id")
    if split.shapes is not None and len(split.shapes) != count:
        raise BadInput(f"'shapes' has {len(split.shapes)} items, but there are {count} samples")
    if limit and sample:
        raise BadInput("give 'limit' or 'sample', not both")
    order: Any = range(count) if split.order is None else split.order
    if sample:
        order = np.random.default_rng(seed).permutation(count)
    # Results do not depend on order, and files are read fastest sequentially.
    indices = sorted(map(int, order[: limit or sample]))
    if (shapes := split.shapes) is not None:
        # The largest come first, since the batch size is estimated on the first sample.
        indices.sort(key=lambda index: (-math.prod(shapes[index]), tuple(shapes[index])))
    return Subset(split, indices, origin, source or SampleSource())


def _validate_pixels(inputs: Any) -> Tensor:
    if isinstance(inputs, np.ndarray):
        pixels = torch.from_numpy(np.array(inputs, order="C"))
    elif isinstance(inputs, Tensor):
        pixels = inputs.detach()
    else:
        raise BadInput(f"an image must be a tensor or an array, not {type(inputs).__name__}")
    if pixels.dim() not in (3, 4):
        raise BadInput(f"an image must be (C, H, W), not {tuple(pixels.shape)}")
    if pixels.dtype == torch.uint8:
        return pixels
    low, high = map(float, pixels.float().aminmax())
    if not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
        raise BadInput(
            f"pixels must be uint8, or floats in [0, 1], but these span [{low:g}, {high:g}]; "
            "scale them, and leave mean and std to the model's 'normalize:'"
        )
    return pixels.float() if 0 <= low <= high <= 1 else pixels.float().clamp(0, 1)
