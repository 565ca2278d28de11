"""Captures the outputs of named modules with forward hooks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict
from torch import Tensor, nn

from harness.config.options import one_or_more
from harness.errors import BadInput, Unsuitable, did_you_mean
from harness.utils.pytree import list_tensors

Features = dict[str, list[Tensor]]
"""Feature maps of shape (N, ...), by role: "left", "right" or "fused"."""
_Names = Annotated[list[str], BeforeValidator(lambda value: list(map(str, one_or_more(value))))]


class Taps(BaseModel):
    """Feature hooks: the modules whose outputs are features, by name in `named_modules()`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    shared: _Names = []
    """Modules that are called on the left view and then the right, or once on both stacked."""
    left: _Names = []
    right: _Names = []
    fused: _Names = []
    """Modules that come after the two views are combined."""
    held: _Names = []
    """Modules with discrete outputs, such as region proposals, which `holding` caches."""


def attach_taps(network: nn.Module, taps: Taps) -> None:
    """Store `taps` as an attribute, which copies of `network` keep and its digest covers."""
    pairs = [(role, name) for role, names in taps for name in names]
    modules = dict(network.named_modules())
    if all(role == "held" for role, _ in pairs):
        raise BadInput("'taps' names no module")
    for _, name in pairs:
        if name not in modules:
            hint = did_you_mean(name, modules)
            raise BadInput(f"'taps': the model has no module '{name}'; {hint}")
    vars(network)["harness_taps"] = pairs


def has_taps(model: nn.Module) -> bool:
    return any("harness_taps" in vars(module) for module in model.modules())


def tapped_network(model: nn.Module) -> nn.Module:
    """Return the network inside the wrappers of `model`, whose modules `Taps` names."""
    if not has_taps(model):
        raise BadInput("the model's entry needs 'taps', the names of its feature modules")
    return next(module for module in model.modules() if "harness_taps" in vars(module))


def features_of(model: nn.Module, forward: Callable[[], Any]) -> Features:
    """Return the features from `forward()`, which calls `model` and is aborted after the last."""
    with tapping(model, stop_early=True) as features, suppress(_CaptureComplete):
        forward()
    return features


@contextmanager
def tapping(model: nn.Module, stop_early: bool = False) -> Iterator[Features]:
    """Capture the features of one pass of `model`. The yielded dict is filled on exit.

    stop_early: abort the pass with an exception after the last feature, as `features_of` does.
    """
    network, row_count = tapped_network(model), 0
    taps = [tap for tap in vars(network)["harness_taps"] if tap[0] != "held"]  # (role, name)
    captures: dict[tuple[str, str], list[list[Tensor]]] = {tap: [] for tap in taps}  # per view

    def count_rows(_: nn.Module, inputs: Any) -> None:
        nonlocal row_count
        row_count = len(list_tensors(inputs)[0])

    def is_complete(tap: tuple[str, str]) -> bool:
        return len(captures[tap]) >= (2 if tap[0] == "shared" else 1)

    def capture_output(tap: tuple[str, str], _: nn.Module, __: Any, output: Any) -> None:
        if not is_complete(tap):
            captures[tap] += _split_views(*tap, output, row_count)
            if stop_early and all(map(is_complete, captures)):
                raise _CaptureComplete

    features: Features = {}
    with ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(count_rows))
        for tap in captures:
            module = network.get_submodule(tap[1])
            hooks.enter_context(module.register_forward_hook(partial(capture_output, tap)))
        yield features
    for (role, name), views in captures.items():
        if not is_complete((role, name)):
            detail = "only once; name it under 'left' or 'fused'" if views else "never"
            raise Unsuitable(f"the tapped module '{name}' is called {detail}")
        roles = ("left", "right") if role == "shared" else (role,)
        for view_role, tensors in zip(roles, views, strict=False):
            features.setdefault(view_role, []).extend(tensors)


@contextmanager
def holding(model: nn.Module) -> Iterator[None]:
    """Cache the first output of each `held` module in the block, and return it in later passes.

    Features are then compared under the same discrete choices. Each must run once per pass.
    """
    network = tapped_network(model)
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as hooks:
        for role, name in vars(network)["harness_taps"]:
            if role == "held":
                register = network.get_submodule(name).register_forward_hook
                hooks.enter_context(register(lambda key, _, value: outputs.setdefault(key, value)))
        yield


def capture_features_if_tapped(model: nn.Module) -> AbstractContextManager[Features]:
    return tapping(model) if has_taps(model) else nullcontext({})


class _CaptureComplete(BaseException):
    """Not an `Exception`, which the model might catch."""


def _split_views(role: str, name: str, output: Any, row_count: int) -> list[list[Tensor]]:
    """Return the float tensors of each view, as copies, since the next layer may be in-place."""
    tensors = [tensor.clone() for tensor in list_tensors(output) if tensor.is_floating_point()]
    row_counts = {len(tensor) if tensor.dim() > 1 else 0 for tensor in tensors}
    if row_counts == {row_count}:
        return [tensors]
    if row_counts == {2 * row_count} and role == "shared":
        return list(map(list, zip(*(tensor.chunk(2) for tensor in tensors), strict=True)))
    raise Unsuitable(f"the tapped module '{name}' must return tensors with a row per sample")
