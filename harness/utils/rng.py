"""Per-sample random streams, which are independent of batch composition."""

import hashlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from harness.utils.counter_rng import sample_counters
from harness.utils.pytree import send_tensor

Distribution = Literal["uniform", "normal"]
_ActiveStreams = tuple[Callable[[], list[str]], Iterator[int]]  # stream names and a call counter
_active_streams: ContextVar[_ActiveStreams | None] = ContextVar("streams", default=None)
_isolated_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


def derive_seed(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def sample_streams(streams: Sequence[str], like: Tensor, distribution: Distribution) -> Tensor:
    """Return a row of values for each stream name, with the row shape, dtype and device of `like`.

    A CPU seeds torch's generator for each row. An accelerator computes all rows at once.
    """
    shape = like.shape[1:]
    if not like.is_cpu:
        keys = send_tensor(
            torch.tensor([*map(derive_seed, streams)], dtype=torch.long), like.device
        )
        values = sample_counters(keys, shape.numel(), distribution == "normal")
        return values.view(len(streams), *shape).to(like)
    names = {name: index for index, name in enumerate(dict.fromkeys(streams))}
    values, generator = torch.empty(len(names), *shape), torch.Generator()
    fill = Tensor.uniform_ if distribution == "uniform" else Tensor.normal_
    for name, row in zip(names, values, strict=True):
        fill(row, generator=generator.manual_seed(derive_seed(name)))
    if len(names) < len(streams):
        values = values[[names[name] for name in streams]]
    return values.to(like)


def random_like(like: Tensor, distribution: Distribution = "uniform") -> Tensor:
    """Return noise with the shape, dtype and device of `like`, for a randomized defense.

    `distribution` is uniform on [0, 1), or standard normal. Each call gives new values. During
    evaluation, each row has a per-sample seed; otherwise torch's global generator is used.
    """
    active = _active_streams.get()
    if active is None or len(streams := active[0]()) != len(like):
        return torch.rand_like(like) if distribution == "uniform" else torch.randn_like(like)
    call_index = next(active[1])
    names = [f"{name}/{call_index}" for name in streams]
    return sample_streams(names, like, distribution)


@contextmanager
def use_streams(streams: Callable[[], list[str]]) -> Iterator[None]:
    """Set the per-row stream names of one model pass. `random_like` calls `streams` lazily."""
    token = _active_streams.set((streams, itertools.count()))
    try:
        yield
    finally:
        _active_streams.reset(token)


def seed_globals(seed: int) -> None:
    """Seed the global generators, which initializers, dropout and other libraries use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # `torch.manual_seed` is slow: it formats a stack trace for each device type that is not in use.
    if (device := _isolated_device.get()) is None and torch.accelerator.is_available():
        torch.manual_seed(seed)
        return
    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def isolate_global_rng(device: torch.device) -> Iterator[None]:
    """As `preserve_global_rng`, also for `device`. In the block, no other device is seeded."""
    token = _isolated_device.set(device)
    try:
        with preserve_global_rng(), ExitStack() as stack:
            if device.type != "cpu":
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            yield
    finally:
        _isolated_device.reset(token)


def get_global_rng_state(device: torch.device) -> tuple[Any, ...]:
    """Return a value that changes with each use of a global generator, on the CPU or `device`."""
    arrays = [*np.random.get_state()[1:], torch.get_rng_state()]
    if device.type != "cpu":
        arrays.append(torch.get_device_module(device).get_rng_state(device))
    return random.getstate(), *(np.asarray(array).tobytes() for array in arrays)
