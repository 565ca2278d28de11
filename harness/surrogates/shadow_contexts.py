"""The autograd, compiler, random generator and error contexts of a model's shadow passes."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from harness.utils.device import is_out_of_memory
from harness.utils.rng import preserve_global_rng, seed_globals, use_streams


@contextmanager
def record_gradients() -> Iterator[None]:
    """Saved tensors are copied: code written for inference may overwrite them later."""

    def pack(tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        return tensor if is_weight else tensor.detach().clone()

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def disable_compilation() -> AbstractContextManager[Any]:
    """`torch.compile` would try to compile the mode. Importing its compiler takes seconds."""
    is_imported = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_imported else nullcontext()


def get_rng_state(device: torch.device) -> Tensor:
    return (torch if device.type == "cpu" else torch.get_device_module(device)).get_rng_state()


@contextmanager
def replay_rng(device: torch.device, state: Tensor) -> Iterator[None]:
    """A random call, such as dropout, must draw the same values for the shadow."""
    module = torch if device.type == "cpu" else torch.get_device_module(device)
    current_state = module.get_rng_state()
    module.set_rng_state(state)
    try:
        yield
    finally:
        module.set_rng_state(current_state)


@contextmanager
def repeat_random_values(inputs: Tensor) -> Iterator[None]:
    streams = [f"surrogate probe/{row}" for row in range(len(inputs))]
    fork = torch.random.fork_rng([inputs.device] if inputs.is_cuda else [])
    with preserve_global_rng(), fork, use_streams(lambda: streams):
        seed_globals(0)
        yield


@contextmanager
def suppress_model_errors() -> Iterator[None]:
    """Suppress every exception but out-of-memory, which a smaller batch size can resolve."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
